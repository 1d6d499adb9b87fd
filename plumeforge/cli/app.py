"""The Typer application, the option types that commands share, and the mapping from errors to exit statuses."""

import errno
import io
import json
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import typer
import yaml
from typer.core import TyperCommand

import plumeforge
from plumeforge.errors import InputError, PlumeforgeError, ProcessingError

INTERRUPTED_EXIT_STATUS = 128 + signal.SIGINT
REPORT_WIDTH = 120

LabelFormat = Literal["yolo", "voc", "coco"]
OutputDirectoryOption = Annotated[
    str, typer.Option("--out", metavar="DIR", description="Output directory: new, empty, or this command's own.")
]
CacheOption = Annotated[
    str | None,
    typer.Option("--cache", metavar="PATH", description="Stage cache: a directory or s3:// URI. Default: DIR/cache."),
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="key=value", description="Recipe values to override; `plumeforge recipe` lists the keys."),
]
SmokeClassesOption = Annotated[
    list[str] | None,
    typer.Option("--smoke-class", metavar="NAME", description="Another class name that means smoke. Repeatable."),
]
JsonOption = Annotated[bool, typer.Option("--json", description="Print JSON instead of YAML.")]

app = typer.Typer(
    description=plumeforge.__doc__,
    epilog="Start with `plumeforge demo --out runs/demo`. `plumeforge COMMAND --help` shows examples.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": REPORT_WIDTH},
    subcommand_metavar="COMMAND [ARGS]...",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


class _Command(TyperCommand):
    """A command that accepts an unambiguous prefix of a long option, as getopt_long does, and logs to stderr."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        flags = [flag for option in self.get_params(context) for flag in (*option.opts, *option.secondary_opts)]
        option_count = arguments.index("--") if "--" in arguments else len(arguments)
        expanded = [_expand_flag(argument, flags) for argument in arguments[:option_count]]
        return super().parse_args(context, expanded + arguments[option_count:])

    def invoke(self, context: Any) -> Any:
        from plumeforge.cluster.console import attach_terminal  # --help does not need it.

        attach_terminal()
        return super().invoke(context)


def _expand_flag(argument: str, flags: Sequence[str]) -> str:
    prefix, separator, value = argument.partition("=")
    matches = [flag for flag in flags if flag.startswith(prefix)]
    if prefix.startswith("--") and len(matches) == 1:
        return matches[0] + separator + value
    return argument


def register_command[Function: Callable[..., None]](name: str, *examples: str) -> Callable[[Function], Function]:
    """Return a decorator that adds `plumeforge <name>`. The function's docstring is the command's help.

    Each of `examples` is the text that follows `plumeforge <name>` on an example command line.
    """
    example_lines = [f"  plumeforge {name} {example}".rstrip() for example in examples]
    # A paragraph that starts with \b is not rewrapped.
    return app.command(name, cls=_Command, epilog="\n".join(["\b", "Examples:", *example_lines]))


def print_report(report: Mapping[str, Any], as_json: bool) -> None:
    """Print a command's result on stdout, as JSON or YAML."""
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        text = yaml.safe_dump(report, sort_keys=False, allow_unicode=True, default_flow_style=None, width=REPORT_WIDTH)
        print(text, end="")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(plumeforge.__version__)
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _parse_global_options(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, description="Show the version and exit."),
    ] = False,
) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(InputError.exit_status)


def _report_error(message: str, exit_status: int = ProcessingError.exit_status) -> int:
    print(f"plumeforge: {message}", file=sys.stderr)
    return exit_status


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`) and return its exit status.

    The status is 0 for success, 1 for a failure, 2 for invalid input, and 130 after SIGINT or SIGTERM.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # YAML and JSON are UTF-8 in any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        exit_status = app(argv, prog_name="plumeforge", standalone_mode=False) or 0
    except typer.TyperException as error:
        message = " ".join(error.format_message().split())
        return _report_error(f"{message} (see --help)", error.exit_code)
    except PlumeforgeError as error:
        return _report_error(str(error), error.exit_status)
    except ModuleNotFoundError as error:
        return _report_error(f"this command requires the Python module {error.name!r}, which is not installed")
    except MemoryError:
        return _report_error("out of memory")
    except OSError as error:
        advice = "; free some space, and the same command resumes" if error.errno == errno.ENOSPC else ""
        return _report_error(f"{error}{advice}")
    if exit_status == INTERRUPTED_EXIT_STATUS:  # Typer converts KeyboardInterrupt to this status.
        return _report_error("stopped; the same command resumes", exit_status)
    return exit_status
