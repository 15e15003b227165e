"""A summary of a database's contents, used to grade a management task that has no test cases."""

import asyncio
from collections import Counter
from typing import NamedTuple

from gym_host_bird_interact.databases.base import Copy
from gym_host_bird_interact.grading.exact import compute_digest

_TABLE_DECIMALS = 6


class Contents(NamedTuple):
    objects: Counter[tuple[str, str]]
    rows: dict[str, bytes]
    """A digest for each table and view."""
    code: Counter[str]
    """The bodies of routines and triggers. Different bodies may still be equivalent."""


async def read_contents(copy: Copy, view_decimals: int, expected: Contents | None = None) -> Contents:
    """Read the contents of `copy`. Rows are skipped if its objects differ from those of `expected`."""
    await copy.reset_session()
    all_objects = await copy.list_objects()
    objects = Counter(entry for entry in all_objects if entry[0] != "code")
    rows = {}
    for kind, name in objects if expected is None or expected.objects == objects else ():
        if kind in ("table", "view"):
            result = await copy.run(f"SELECT * FROM {name}")
            rows[name] = await asyncio.to_thread(
                compute_digest, result, view_decimals if kind == "view" else _TABLE_DECIMALS
            )
    return Contents(
        objects, rows, Counter("".join(text.lower().split()) for kind, text in all_objects if kind == "code")
    )
