"""The command line's parsing, help and exit statuses, and the package's public names."""

import ast
import errno
import logging
import os
import shlex
import signal
import subprocess
import sys

import pytest
import typer

import plumeforge
from plumeforge.cli import main
from plumeforge.cli.app import app
from plumeforge.pipelines.outputs import OutputDirectory
from plumeforge.pipelines.recipes.loading import load_recipe
from tests.support import ROOT, build_environment, run_command

COMMANDS = typer.main.get_command(app).commands
DOCUMENTED_FLAGS = {
    "demo": "--out --cache",
    "run": "--out --cache --dry-run",
    "sweep": "--out --cache",
    "generate": "--out --cache --count --seed --format",
    "inspect": "--smoke-class --json --sheet",
    "convert": "--out --smoke-class --format",
    "decks": "--out --recipe",
    "masks": "--out --azimuth --elevation --size --soft --fade --keep --add --source",
    "predict": "--out --draw --camera --ray --no-ray",
    "evaluate": "--smoke-class --json --false-alarms",
    "export": "--out --format --int8",
    "watch": "--out --confirm --ignore --webhook --every --dead-after --once",
    "ui": "--port",
    "benchmark": "--out --source",
    "plumes": "--out --cache",
    "cache": "--prune --json",
    "doctor": "--cache",
    "fetch": "",
}


@pytest.fixture(autouse=True)
def restore_process_state(monkeypatch):
    """Undo the logging and signal setup of `main`."""
    logger = logging.getLogger("plumeforge")
    for attribute, value in {"handlers": [], "propagate": logger.propagate}.items():
        monkeypatch.setattr(logger, attribute, value)
    level = logger.level
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    yield
    logger.setLevel(level)
    signal.signal(signal.SIGTERM, sigterm_handler)


def run_script(script):
    return subprocess.run([sys.executable, "-c", script], env=build_environment(), capture_output=True, text=True)


def parse_arguments(name, command_line):
    return COMMANDS[name].make_context(name, shlex.split(command_line)).params


@pytest.mark.parametrize(("name", "flags"), DOCUMENTED_FLAGS.items())
def test_documented_flags_exist(name, flags):
    actual_flags = {flag for option in COMMANDS[name].params for flag in (*option.opts, *option.secondary_opts)}
    assert set(flags.split()) <= actual_flags


@pytest.mark.parametrize("name", COMMANDS)
def test_help_describes_every_option_and_has_examples_that_parse(name, capsys):
    assert main([name, "-h"]) == 0
    assert [option.name for option in COMMANDS[name].params if not option.help] == []
    examples = capsys.readouterr().out.partition("Examples:")[2].strip().splitlines()
    assert examples
    for example in examples:
        parse_arguments(name, example.strip().removeprefix(f"plumeforge {name}").partition(" > ")[0])


def test_overrides_may_precede_and_follow_options():
    parameters = parse_arguments("run", "cameras seed=1 --out here seeds=2 --dry-run arms=[mixed]")
    assert list(parameters["overrides"]) == ["seed=1", "seeds=2", "arms=[mixed]"]


def test_unambiguous_prefix_selects_an_option():
    parameters = parse_arguments("run", "cameras --o=here --dry")
    assert (parameters["out"], parameters["dry_run"]) == ("here", True)


def test_version_is_printed(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"{plumeforge.__version__}\n"


def test_missing_command_lists_the_commands(capsys):
    assert main([]) == 2
    assert "generate" in capsys.readouterr().err


def test_recipe_command_prints_a_loadable_recipe_in_any_encoding(tmp_path):
    overrides = ["seeds=3", "name=Forêt"]
    completed = run_command("recipe", "demo", *overrides, PYTHONIOENCODING="ascii")
    (tmp_path / "printed.yaml").write_text(completed.stdout)
    assert load_recipe(tmp_path / "printed.yaml") == load_recipe("demo", overrides)


@pytest.mark.parametrize(
    ("command_line", "file_name"),
    [("demo --out", ".plumeforge"), ("demo detector.trunk=test_resnet --out", "results.json"), ("ui", ".plumeforge")],
)
def test_run_of_a_later_format_is_rejected(command_line, file_name, tmp_path, capsys):
    OutputDirectory(tmp_path, "run").create_marker()
    (tmp_path / file_name).write_text('{"format": 99}')
    assert main([*command_line.split(), str(tmp_path)]) == 2
    assert "format 99" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("genrate", "Did you mean 'generate'?"),
        ("run cameras", "--out"),
        ("run cameras --out here --fast", "--fast"),
        ("generate frames --out here --c 3", "--c"),
        ("generate frames --out here --count 0", "--count"),
        ("convert frames --out here", "--format"),
        ("recipe nonexistent", "no such file"),
    ],
)
def test_invalid_arguments_give_one_line_and_status_2(command_line, message, capsys):
    assert main(command_line.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("plumeforge: ")
    assert message in line


@pytest.mark.parametrize(
    ("error", "exit_status", "message"),
    [
        (plumeforge.InputError("invalid frame"), 2, "invalid frame"),
        (plumeforge.ProcessingError("renderer crashed"), 1, "renderer crashed"),
        (OSError(errno.ENOSPC, "No space left"), 1, "the same command resumes"),
        (MemoryError(), 1, "out of memory"),
    ],
)
def test_error_sets_the_exit_status(error, exit_status, message, monkeypatch, capsys):
    def raise_error(*arguments, **options):
        raise error

    monkeypatch.setitem(vars(plumeforge), "run", raise_error)
    assert main(["demo", "--out", "unused"]) == exit_status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_sigterm_stops_a_command_like_sigint(monkeypatch, capsys):
    monkeypatch.setitem(vars(plumeforge), "run", lambda *arguments, **options: os.kill(os.getpid(), signal.SIGTERM))
    assert main(["demo", "--out", "unused"]) == 130
    assert "stopped" in capsys.readouterr().err


def test_missing_library_is_reported_in_one_line(tmp_path):
    completed = run_script(f"""
import sys
sys.modules.update(torch=None, ray=None, mlflow=None)
from plumeforge.cli import main
sys.exit(main(["demo", "--out", {str(tmp_path)!r}]))
""")
    assert completed.returncode == 1
    (line,) = completed.stderr.splitlines()
    assert "is not installed" in line


def test_help_imports_nothing_heavy():
    completed = run_script("""
import sys
from plumeforge.cli import main
main(["--help"])
main(["run", "--help"])
sys.exit(", ".join({"torch", "ray", "mlflow", "numpy", "pyarrow", "cv2"} & set(sys.modules)) or 0)
""")
    assert (completed.returncode, completed.stderr) == (0, "")


def test_shell_completes_commands():
    completed = run_command(_PLUMEFORGE_COMPLETE="complete_bash", COMP_WORDS="plumeforge gen", COMP_CWORD=1)
    assert completed.stdout.split() == ["generate"]


def test_public_names_are_visible_to_dir_and_type_checkers():
    stub = ast.parse((ROOT / "plumeforge/__init__.pyi").read_text())
    stub_modules = {node.names[0].name: node.module for node in stub.body if isinstance(node, ast.ImportFrom)}
    assert stub_modules == {name: getattr(plumeforge, name).__module__ for name in plumeforge.__all__}
    assert set(plumeforge.__all__) <= set(dir(plumeforge))
