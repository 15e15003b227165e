"""Formatting of query results for the agent, truncated as in the official service."""

from gym_host_bird_interact.databases.base import Result

MAX_DISPLAYED_ROWS = 100

_MAX_CELL_LENGTH = 100
_MAX_SEPARATOR_LENGTH = 200
_MAX_WORDS = 500


def format_table(result: Result, *, flatten: bool = False) -> str:
    """Format `result` as text. If `flatten` is true, a truncated table becomes one line, as in the official service."""
    if not result.rows:
        return "The query ran and returned no rows."
    header = " | ".join(name[:_MAX_CELL_LENGTH] for name in result.columns)
    rows = (" | ".join(str(cell)[:_MAX_CELL_LENGTH] for cell in row) for row in result.rows[:MAX_DISPLAYED_ROWS])
    table = "\n".join([header, "-" * min(len(header), _MAX_SEPARATOR_LENGTH), *rows])
    words = table.split(maxsplit=_MAX_WORDS)
    if len(words) <= _MAX_WORDS:
        return table
    truncated = " ".join(words[:_MAX_WORDS]) if flatten else table.removesuffix(words[_MAX_WORDS]).rstrip()
    return f"{truncated}..."
