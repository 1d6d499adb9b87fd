"""Terminal output of the command line: log records and progress bars on stderr, library output in a log file.

Until `attach_terminal` is called, this module only emits log records, so the Python API leaves its caller's
streams alone.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

logger = logging.getLogger(__name__)

PROGRESS_LOG_INTERVAL_S = 20
STDOUT_FD = 1
STDERR_FD = 2

ProgressCallback = Callable[[str, int, int], None]
"""Called with a task's title, its completed count and its total count."""

_package_logger = logging.getLogger("plumeforge")
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _TerminalHandler(logging.Handler):
    """Prints through the rich console, which keeps each record above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            _console.print(self.format(record))
        except Exception:  # As in the standard handlers, a failed write mustn't raise in the code that logged.
            self.handleError(record)


_terminal_handler = _TerminalHandler(logging.INFO)


def attach_terminal() -> None:
    """Print log records on stderr, and enable progress bars and `redirect_output`. Only the command line calls this."""
    _package_logger.addHandler(_terminal_handler)
    _package_logger.setLevel(logging.DEBUG)  # DEBUG records go only to the log file.
    _package_logger.propagate = False


def is_terminal_attached() -> bool:
    """Return True if `attach_terminal` has been called in this process."""
    return _terminal_handler in _package_logger.handlers


@contextmanager
def redirect_output(log_path: Path) -> Iterator[None]:
    """Append stdout and stderr to `log_path`, including the output of C libraries and child processes.

    Plumeforge's log records go to both the terminal and the file. Does nothing unless a terminal is attached.
    """
    if not is_terminal_attached():
        yield
        return
    sys.stdout.flush()
    sys.stderr.flush()
    original_stdout_fd = os.dup(STDOUT_FD)
    original_stderr_fd = os.dup(STDERR_FD)
    # Never closed: the logging handlers of libraries keep the stream that they first saw.
    log_file = log_path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    file_handler = logging.StreamHandler(log_file)
    with (
        open(original_stderr_fd, "w", encoding="utf-8", errors="backslashreplace") as terminal,
        redirect_stdout(log_file),
        redirect_stderr(log_file),
    ):
        _console.file = terminal
        _package_logger.addHandler(file_handler)
        os.dup2(log_file.fileno(), STDOUT_FD)
        os.dup2(log_file.fileno(), STDERR_FD)
        try:
            yield
        finally:
            os.dup2(original_stdout_fd, STDOUT_FD)
            os.dup2(original_stderr_fd, STDERR_FD)
            os.close(original_stdout_fd)
            _package_logger.removeHandler(file_handler)
            _console.file = None  # type: ignore[assignment]


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a progress bar for each title on an attached, interactive terminal.

    Anywhere else, the callback logs each title's counts and time left at most every `PROGRESS_LOG_INTERVAL_S` seconds.
    """
    if is_terminal_attached() and _console.is_terminal:
        with _draw_progress_bars() as update_progress:
            yield update_progress
    else:
        yield _create_progress_logger()


@contextmanager
def _draw_progress_bars() -> Iterator[ProgressCallback]:
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=_console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    placeholder_id = progress.add_task("working", total=None)
    task_ids: dict[str, TaskID] = {}

    def update_progress(title: str, completed_count: int, total_count: int) -> None:
        if title not in task_ids:
            task_ids[title] = progress.add_task(title)
        is_visible = completed_count < total_count
        progress.update(task_ids[title], completed=completed_count, total=total_count, visible=is_visible)
        progress.update(placeholder_id, visible=all(task.finished for task in progress.tasks[1:]))

    with progress:
        yield update_progress


def _create_progress_logger() -> ProgressCallback:
    first_reports: dict[str, tuple[float, int]] = {}
    last_log_times: dict[str, float] = {}

    def log_progress(title: str, completed_count: int, total_count: int) -> None:
        now = time.monotonic()
        first_time, first_count = first_reports.setdefault(title, (now, completed_count))
        if now - last_log_times.get(title, first_time) > PROGRESS_LOG_INTERVAL_S and completed_count > first_count:
            last_log_times[title] = now
            remaining_s = (now - first_time) * (total_count - completed_count) / (completed_count - first_count)
            logger.info(
                "  %s: %d/%d, %s left", title, completed_count, total_count, timedelta(seconds=round(remaining_s))
            )

    return log_progress
