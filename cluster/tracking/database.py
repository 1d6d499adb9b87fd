"""The SQLite database and the artifact directory that MLflow uses inside a run's output directory."""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from plumeforge.errors import InputError

DATABASE_FILE = "mlflow.db"
EXPERIMENT_ID = 1
"""The first experiment after MLflow's default one."""
ARTIFACT_DIRECTORY = "mlartifacts"
ARTIFACT_COLUMNS_BY_TABLE = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
}


def get_sqlite_uri(directory: Path) -> str:
    """Return the MLflow tracking URI of the database in the absolute path `directory`."""
    return f"sqlite:///{quote(str(directory / DATABASE_FILE), safe='/ ')}"


def get_artifact_uri(directory: Path) -> str:
    """Return the URI of the artifact directory in the absolute path `directory`."""
    return (directory / ARTIFACT_DIRECTORY).as_uri()


def relocate_artifacts(directory: Path) -> None:
    """Point the database's artifact URIs at `directory`. They are absolute, so moving a run invalidates them."""
    new_uri = get_artifact_uri(directory)
    with closing(sqlite3.connect(directory / DATABASE_FILE)) as database, database:
        for (old_uri,) in database.execute("SELECT artifact_location FROM experiments").fetchall():
            if old_uri.endswith(f"/{ARTIFACT_DIRECTORY}") and old_uri != new_uri:
                for table, column in ARTIFACT_COLUMNS_BY_TABLE.items():
                    database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old_uri, new_uri))


def list_metric_names(directory: Path) -> set[str]:
    """Return the names of all metrics in the database in `directory`."""
    with closing(sqlite3.connect(directory / DATABASE_FILE)) as database:
        return {name for (name,) in database.execute("SELECT DISTINCT key FROM latest_metrics")}


def set_experiment_tag(directory: Path, key: str, value: str) -> None:
    """Set a tag of the experiment `EXPERIMENT_ID`, without the seconds that importing MLflow takes."""
    with closing(sqlite3.connect(directory / DATABASE_FILE)) as database, database:
        statement = "INSERT OR REPLACE INTO experiment_tags (key, value, experiment_id) VALUES (?, ?, ?)"
        database.execute(statement, (key, value, EXPERIMENT_ID))


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def merge_database(source_directory: Path, target_directory: Path) -> None:
    """Add the source's runs to the target's database. Experiments with the same ID become one."""
    with closing(sqlite3.connect(target_directory / DATABASE_FILE)) as database, database:
        database.execute("ATTACH ? AS source", (str(source_directory / DATABASE_FILE),))
        if database.execute("SELECT * FROM source.alembic_version EXCEPT SELECT * FROM alembic_version").fetchall():
            raise InputError(f"{source_directory}: another MLflow version wrote its database, so open it separately")
        for (table,) in database.execute("SELECT name FROM main.sqlite_master WHERE type = 'table'").fetchall():
            # Unlike `*`, this leaves out generated columns.
            column_rows = database.execute("SELECT name FROM pragma_table_info(?)", (table,)).fetchall()
            columns = ", ".join(_quote_name(name) for (name,) in column_rows)
            name = _quote_name(table)
            database.execute(f"INSERT OR IGNORE INTO main.{name} ({columns}) SELECT {columns} FROM source.{name}")
