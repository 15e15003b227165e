"""The documentation of one database: its schema, column meanings and knowledge base."""

import json
from pathlib import Path
from typing import Any

from gym_host_bird_interact.data.files import read_lines, read_object, read_text, validate_row
from gym_host_bird_interact.data.records import Row


class Knowledge(Row, frozen=True):
    """The fields visible to an agent. The other fields would reveal the links to a masked entry."""

    id: int
    knowledge: str
    description: str = ""
    definition: str = ""


class DatabaseDocs:
    """The schema, column meaning and knowledge base files in a database's directory."""

    def __init__(self, directory: Path) -> None:
        name = directory.name
        self.schema = read_text(directory / f"{name}_schema.txt")
        meanings = read_object(directory / f"{name}_column_meaning_base.json")
        self.all_meanings = dump_json({key.lower(): meaning for key, meaning in meanings.items()})
        # The first part of a key is not always the database name, so only the table and column are used.
        self._meanings = {tuple(key.lower().split("|")[-2:]): meaning for key, meaning in meanings.items()}
        entries = (
            validate_row(Knowledge, row, location) for location, row in read_lines(directory / f"{name}_kb.jsonl")
        )
        self._knowledge = {entry.knowledge: entry for entry in entries}

    def get_column_meaning(self, table: str, column: str) -> str | None:
        meaning = self._meanings.get((table.lower(), column.lower()))
        return meaning if meaning is None or isinstance(meaning, str) else dump_json(meaning)

    def get_knowledge(self, masked: frozenset[int] = frozenset()) -> dict[str, Knowledge]:
        """Return the entries by name, in file order, excluding the ids in `masked`."""
        return {name: entry for name, entry in self._knowledge.items() if entry.id not in masked}


def dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=dict)
