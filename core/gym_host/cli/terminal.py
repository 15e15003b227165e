"""Progress display, logging and escaping of untrusted text for a terminal or a notebook."""

__lazy_modules__ = ["rich.console", "rich.progress"]

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout

import rich.progress as rich_progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_UPDATES = 0.25
_MAX_RECORDS_PER_CALL_SITE = 5


def escape_unprintable(text: str) -> str:
    """Return `text` on one line, with each non-printable character escaped."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def truncate_text(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_notice(text: str) -> None:
    print(f"gym-host: {escape_unprintable(text)}", file=sys.stderr, flush=True)


AdvanceProgress = Callable[[str], None]
"""Advances the progress by one and sets its status text."""


def report_progress(total: int, done: int = 0) -> AbstractContextManager[AdvanceProgress]:
    """Report progress as a bar in a terminal, an overwritten line in a notebook, and periodic lines elsewhere."""
    if sys.stderr.isatty():
        return _report_in_bar(total, done)
    return _report_in_lines(total, done, overwrite=type(sys.stderr).__module__.startswith("ipykernel."))


@contextmanager
def _report_in_lines(total: int, done: int, *, overwrite: bool) -> Iterator[AdvanceProgress]:
    last_printed_at, width, last_status = time.monotonic(), 0, ""

    def print_line(end: str = "") -> None:
        nonlocal last_printed_at, width
        line = f"{done} of {total} done{last_status and f', {last_status}'}"
        last_printed_at, width = time.monotonic(), max(width, len(line))
        if overwrite:
            print(f"\rgym-host: {line:<{width}}", end=end, file=sys.stderr, flush=True)
        else:
            print_notice(line)

    def count(status: str) -> None:
        nonlocal done, last_status
        done, last_status = done + 1, status
        if time.monotonic() - last_printed_at >= (_SECONDS_BETWEEN_UPDATES if overwrite else _SECONDS_BETWEEN_LINES):
            print_line()

    if overwrite:
        print_line()
    try:
        yield count
    finally:
        if overwrite:
            print_line("\n")


@contextmanager
def _report_in_bar(total: int, done: int) -> Iterator[AdvanceProgress]:
    columns = (
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeElapsedColumn(),
        rich_progress.TimeRemainingColumn(),
        rich_progress.TextColumn("{task.description}", markup=False),
    )
    with rich_progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda status: bar.update(task, advance=1, description=status)


@contextmanager
def reserve_stdout() -> Iterator[None]:
    """Keep standard output for the command's report, and send plugins' prints and the log to standard error."""
    root = logging.getLogger()
    handlers, root.handlers = (
        root.handlers,
        [_RateLimitedHandler(root.handlers[0].formatter if root.handlers else None)],
    )
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        root.handlers = handlers


@contextmanager
def limit_log_records() -> Iterator[None]:
    """Install the rate-limited log handler, unless the program has configured logging."""
    root, handler = logging.getLogger(), _RateLimitedHandler(None)
    if not root.handlers:
        root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


class _RateLimitedHandler(logging.Handler):
    """Limits the records per call site, since one error can recur in every episode. Level INFO removes the limit."""

    def __init__(self, formatter: logging.Formatter | None) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self._record_counts: dict[tuple[str, int], int] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().isEnabledFor(logging.INFO):
            if getattr(record, "is_in_result", False):
                return  # a failure's reason, which the command reports itself
            origin = (record.pathname, record.lineno)
            record_count = self._record_counts[origin] = self._record_counts.get(origin, 0) + 1
            if record_count == _MAX_RECORDS_PER_CALL_SITE + 1:
                print_notice("further messages of that kind are left out; GYM_HOST_LOG_LEVEL=info shows them all.")
            if record_count > _MAX_RECORDS_PER_CALL_SITE:
                return
        try:
            print(*map(escape_unprintable, self.format(record).split("\n")), sep="\n", file=sys.stderr)
        except Exception:
            self.handleError(record)
