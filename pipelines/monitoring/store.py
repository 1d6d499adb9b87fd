"""Durable state in SQLite, as collections of key-value records.

A write that fails, as on a full disk, stays in memory and is retried. Reads include it, so `watch` goes on working.
"""

import logging
import os
import sqlite3
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from plumeforge.cluster.storage import check_format_version
from plumeforge.errors import InputError, ProcessingError

logger = logging.getLogger(__name__)

STORE_FILE = "state.db"
STORE_FORMAT = 1


class Change(NamedTuple):
    collection: str
    key: str
    value: bytes | None
    """None deletes the record."""


class StateStore:
    """Safe to share between threads. One process at a time can open it."""

    def __init__(self, output_directory: Path) -> None:
        self.error: str | None = None
        """Why the last commit failed, until one succeeds."""
        self._lock = threading.Lock()
        self._pending: dict[str, dict[str, bytes | None]] = {}
        path = output_directory / STORE_FILE
        try:
            self._connection = _open_database(path)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InputError(f"{output_directory}: in use by another `watch`; choose another --out") from error
            raise ProcessingError(f"{path}: {error}") from error
        except sqlite3.DatabaseError as error:
            damaged_path = path.replace(path.with_suffix(".damaged"))
            logger.warning("%s: %s. Moved it to %s; starting without stored state.", path, error, damaged_path.name)
            self._connection = _open_database(path)

    def read_record(self, collection: str, key: str) -> bytes | None:
        """Return the value of one record, or None."""
        with self._lock:
            if key in self._pending.get(collection, {}):
                return self._pending[collection][key]
            query = "SELECT value FROM records WHERE collection = ? AND key = ?"
            row = self._connection.execute(query, (os.fsencode(collection), os.fsencode(key))).fetchone()
        return row[0] if row else None

    def read_collection(self, collection: str) -> dict[str, bytes]:
        """Return all records of `collection` by key."""
        with self._lock:
            query = "SELECT key, value FROM records WHERE collection = ?"
            rows = self._connection.execute(query, (os.fsencode(collection),)).fetchall()
            records = {os.fsdecode(key): value for key, value in rows} | self._pending.get(collection, {})
        return {key: value for key, value in records.items() if value is not None}

    def list_collections(self, prefix: str) -> list[str]:
        """Return the names of the committed collections that start with `prefix`."""
        start = os.fsencode(prefix)
        with self._lock:
            query = "SELECT DISTINCT collection FROM records WHERE collection >= ? AND collection < ?"
            rows = self._connection.execute(query, (start, start + b"\xff\xff")).fetchall()
        return [os.fsdecode(name) for (name,) in rows]

    def write_changes(self, changes: Iterable[Change], *, sync: bool = False) -> None:
        """Commit `changes` in one transaction. It survives SIGKILL, and with `sync` a power failure too."""
        with self._lock:
            for change in changes:
                self._pending.setdefault(change.collection, {})[change.key] = change.value
            if self.error is None:
                self._commit_pending(sync)

    def retry_commit(self) -> None:
        """Try again to commit the changes that are held in memory."""
        with self._lock:
            self._commit_pending(sync=True)

    def close(self) -> None:
        self.retry_commit()
        with self._lock:
            self._connection.close()

    def _commit_pending(self, sync: bool) -> None:
        if not self._pending:
            return
        try:
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            with self._connection:
                for collection, records in self._pending.items():
                    for key, value in records.items():
                        self._execute_change(os.fsencode(collection), os.fsencode(key), value)
        except sqlite3.Error as error:
            self.error = str(error)
        else:
            self.error = None
            self._pending.clear()

    def _execute_change(self, collection: bytes, key: bytes, value: bytes | None) -> None:
        if value is None:
            self._connection.execute("DELETE FROM records WHERE collection = ? AND key = ?", (collection, key))
        else:
            self._connection.execute("REPLACE INTO records VALUES (?, ?, ?)", (collection, key, value))


def _open_database(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
    try:
        # The exclusive lock keeps a second process out. It also spares WAL its shared-memory file, which could not
        # be created on a full disk or shared over NFS.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        connection.execute("PRAGMA journal_mode = WAL")
        (stored_format,) = connection.execute("PRAGMA user_version").fetchone()
        if stored_format:
            check_format_version(stored_format, STORE_FORMAT, path)
        else:
            # Names are BLOBs, because a file name need not be UTF-8.
            connection.execute(
                "CREATE TABLE IF NOT EXISTS records"
                " (collection BLOB, key BLOB, value BLOB, PRIMARY KEY (collection, key))"
            )
            connection.execute(f"PRAGMA user_version = {STORE_FORMAT}")
    except BaseException:
        connection.close()
        raise
    return connection
