"""One progress display for a whole suite. Each run has an equal share, since its size is unknown until it starts."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gym_host.cli.terminal import escape_unprintable, print_notice

_SECONDS_BETWEEN_LINES = 30

SetProgress = Callable[[float, str], None]
"""Takes the completed fraction of the suite, and a status text."""


@contextmanager
def report_suite_progress() -> Iterator[SetProgress]:
    """Report progress as a bar in a terminal, and as periodic lines elsewhere."""
    if not sys.stderr.isatty():
        last_printed_at = time.monotonic()

        def print_line(fraction: float, status: str) -> None:
            nonlocal last_printed_at
            if time.monotonic() - last_printed_at >= _SECONDS_BETWEEN_LINES:
                last_printed_at = time.monotonic()
                print_notice(f"{fraction:.0%} of the suite done; {status}")

        yield print_line
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(20),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=1)
        yield lambda fraction, status: bar.update(task, completed=fraction, description=escape_unprintable(status))
