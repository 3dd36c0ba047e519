"""The console output of both commands: errors, logs and progress on stderr, and tables on stdout.

rich is imported where it is used, so that `--help` and `predict` start quickly.
"""

import copy
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from salt_common.errors import SaltError
from salt_common.utils.progress import Progress
from salt_common.utils.repeated_options import UniqueOptionGroup

_PACKAGES = ("salt_common", "salt_client", "salt_server")
_REDIRECTED_TABLE_WIDTH = 120


def create_app(summary: str) -> typer.Typer:
    """Return a command group with unformatted help that starts with `summary`."""
    return typer.Typer(
        cls=UniqueOptionGroup,
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def add_version_option(app: typer.Typer, program: str) -> None:
    """Make `--version` print `program` and the installed release."""

    def print_version(is_requested: bool) -> None:
        if is_requested:
            from importlib.metadata import version

            print(program, version("salt-split"))
            raise typer.Exit

    option = typer.Option("--version", callback=print_version, is_eager=True, help="Show the version and exit.")

    @app.callback()
    def parse_global_options(version: Annotated[bool, option] = False) -> None:
        pass


def run_app(app: typer.Typer) -> None:
    """Configure the process, and run `app`. A `SaltError` or an `OSError` exits with a message and no traceback."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's failures also arrive as exceptions
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that cleanup handlers run
    warnings.filterwarnings("ignore", module="PIL")  # it warns of sizes within our limit, and of harmless metadata
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for characters that its encoding lacks, as stderr does
    configure_logging(_TextFormatter())
    try:
        app()
    except SaltError as error:
        sys.exit(f"Error: {_escape_message(str(error))}")
    except OSError as error:
        path_note = f" ({escape_control_characters(str(error.filename))})" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{path_note}. Check the path, its permissions and the free space.")


def configure_logging(formatter: logging.Formatter) -> None:
    """Send the records of SALT's packages, from INFO upward, to stderr through `formatter`."""
    handler = _StderrHandler()
    handler.setFormatter(formatter)
    for package in _PACKAGES:
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers = [handler]
        logger.propagate = False


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a file name or a server's text cannot start a line or move the cursor."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _escape_message(message: str) -> str:
    """Escape `message`, except for the one line break between its cause and its remedy."""
    return ".\n".join(map(escape_control_characters, message.rsplit(".\n", 1)))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1) -> None:
    """Print a table. The first `text_column_count` columns are left-aligned, and the others right-aligned."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index < text_column_count else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _REDIRECTED_TABLE_WIDTH).print(table)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a `Progress` that writes to stderr.

    A terminal gets a progress bar, which replaces the log records that have an `epoch` attribute. A file or a pipe
    gets those records, and one line when each stage first starts.
    """
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        with _show_progress_bar() as progress, _hide_epoch_records():
            yield progress
        return
    started_stages: set[str] = set()

    def announce_stage(stage: str, completed: int, total: int) -> None:
        if stage not in started_stages:
            started_stages.add(stage)
            print(f"{stage}...", file=sys.stderr, flush=True)

    yield announce_stage


@contextmanager
def _show_progress_bar() -> Iterator[Progress]:
    import rich.console
    import rich.progress

    display = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task_id = display.add_task("", visible=False)
    current_stage = ""

    def update_bar(stage: str, completed: int, total: int) -> None:
        nonlocal current_stage
        if stage != current_stage:
            current_stage = stage
            display.reset(task_id, total=total, description=stage, visible=True)
        display.update(task_id, completed=completed)

    with display:
        yield update_bar


@contextmanager
def _hide_epoch_records() -> Iterator[None]:
    def is_visible(record: logging.LogRecord) -> bool:
        return not hasattr(record, "epoch")

    handlers = {handler for package in _PACKAGES for handler in logging.getLogger(package).handlers}
    for handler in handlers:
        handler.addFilter(is_visible)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_visible)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is read on each call, because a progress bar replaces it with a proxy that prints above the bar.
        print(self.format(record), file=sys.stderr, flush=True)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record = copy.copy(record)
        record.msg = escape_control_characters(record.getMessage())
        record.args = None
        lines = super().format(record).split("\n")  # only a traceback has several
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        return prefix + "\n".join(map(escape_control_characters, lines))
