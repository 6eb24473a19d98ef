"""The terminal: results on standard output, all else on standard error, and text stays text."""

import contextlib
import functools
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec

import typer

from checkrein.errors import CheckreinError
from checkrein.redaction import printable, visible

P = ParamSpec("P")
MISUSE, INTERRUPTED = 2, 130


def say(text: str, *, end: str = "\n") -> None:
    typer.echo(printable(text) + end, nl=False)


def note(text: str, colour: str | None = None, *, end: str = "\n") -> None:
    typer.secho(visible(text) + end, err=True, nl=False, fg=colour, dim=colour is None)


def say_json(value: Any) -> None:
    text = json.dumps(value, ensure_ascii=False, default=str)
    # Escaped the JSON way, so that the object is unchanged and a terminal is safe all the same.
    typer.echo("".join(c if visible(c) == c else json.dumps(c)[1:-1] for c in text))


def say_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    from rich.cells import cell_len

    cells = [[visible(" ".join(str(cell).split())) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        typer.echo("  ".join(padded).rstrip())


@contextlib.contextmanager
def output_diverted(active: bool) -> Iterator[None]:
    """Send whatever an agent's code and its child processes print to standard error."""
    if not active:
        yield
        return
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


class _Brief(logging.Handler):
    """A tool's exception in one line. CHECKREIN_DEBUG=1 shows its traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        lines = record.getMessage().splitlines()
        short = len(lines) <= 2 or os.getenv("CHECKREIN_DEBUG")
        frames = [at for at, line in enumerate(lines) if line.startswith('  File "')] or [0]
        raised = next((line for line in lines[frames[-1] + 1 :] if line[:1].strip()), lines[-1])
        note("\n".join(lines) if short else f"{lines[0]} {raised}", "yellow")


@contextlib.contextmanager
def errors_logged() -> Iterator[list[logging.LogRecord]]:
    """Collect the errors that checkrein itself logs, where it goes on and does not raise."""
    log, errors = logging.getLogger("checkrein"), list[logging.LogRecord]()

    def collect(record: logging.LogRecord) -> bool:
        errors.extend([record] * (record.levelno >= logging.ERROR))
        return True

    log.addFilter(collect)
    try:
        yield errors
    finally:
        log.removeFilter(collect)


@contextlib.contextmanager
def _brief_warnings() -> Iterator[None]:
    log, handler = logging.getLogger("checkrein"), _Brief(logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}", "yellow")
            yield
    finally:
        log.removeHandler(handler)


def guarded(command: Callable[P, None]) -> Callable[P, None]:
    """One clear message in place of a traceback."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        for stream in (sys.stdout, sys.stderr):
            getattr(stream, "reconfigure", dict)(errors="backslashreplace")
        with contextlib.suppress(ValueError):  # it has been read from
            getattr(sys.stdin, "reconfigure", dict)(errors="replace")
        try:
            with _brief_warnings():
                command(*args, **kwargs)
        except CheckreinError as error:
            if os.getenv("CHECKREIN_DEBUG"):
                raise
            note(f"error: {error}", "red")
            raise typer.Exit(MISUSE) from None
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None

    return run
