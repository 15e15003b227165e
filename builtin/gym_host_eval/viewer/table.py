"""Columns with a few values per rollout, to filter and sort without reading the file again."""

import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from gym_host_eval.rollouts.keys import FailureTracker, get_rollout_key
from gym_host_eval.rollouts.reader import Rollout
from gym_host_eval.statistics.summary import iter_tool_calls
from gym_host_eval.viewer.agent_calls import list_agent_calls, strip_mcp_prefix
from gym_host_eval.viewer.models import get_model_name

_MISSING = -math.inf
_NUMERIC_COLUMNS = ("rollout_index", "reward", "calls", "errors", "tokens", "duration_ms")
_TEXT_COLUMNS = ("environment", "task_id", "model", "stop_reason", "outcome")


class Selection(BaseModel):
    """A filter and a sort order for rollouts. An empty string matches all."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    environment: str = ""
    model: str = ""
    task_id: str = ""
    task: str = ""
    """A substring of the task id."""
    stop_reason: str = ""
    outcome: str = Field("", pattern=r"^(graded|masked|failed(:[\s\S]*)?)?$")
    tool: str = ""
    tool_errors: bool = False
    min_reward: FiniteFloat | None = None
    max_reward: FiniteFloat | None = None
    sort: Literal["row", "task_id", "rollout_index", "reward", "calls", "errors", "tokens", "duration_ms"] = "row"
    descending: bool = False


class Table:
    """A row is identified by its index among the file's rollouts."""

    def __init__(self) -> None:
        self._numbers = {name: array("d") for name in _NUMERIC_COLUMNS}
        self._texts: dict[str, list[str]] = {name: [] for name in _TEXT_COLUMNS}
        self._rows_by_tool: defaultdict[str, array[int]] = defaultdict(lambda: array("I"))
        self._error_rows_by_tool: defaultdict[str, array[int]] = defaultdict(lambda: array("I"))
        self._agent_call_rows: defaultdict[tuple[str, bool], array[int]] = defaultdict(lambda: array("I"))
        """The row of each call that an agent program ran itself, by tool name and `is_error`."""
        self._failures = FailureTracker[int]()
        self._replaced_rows: set[int] = set()
        self._duplicate_indexes: dict[int, int] | None = None
        self._cached_selection: tuple[Selection, Sequence[int]] | None = None

    def __len__(self) -> int:
        return len(self._texts["outcome"])

    def add(self, rollout: Rollout) -> None:
        row, failure, model = len(self), rollout.get("failure"), get_model_name(rollout)
        replaced_row = self._failures.add_line((model, get_rollout_key(rollout)), row if failure else None)
        if replaced_row is not None:
            self._replaced_rows.add(replaced_row)
        calls, response = list(iter_tool_calls(rollout)), rollout.get("response")
        for call in list_agent_calls(rollout):
            if not call.is_recorded:
                calls.append((call.name, bool(call.error)))
                self._agent_call_rows[calls[-1]].append(row)
            elif call.error not in (None, "error") and (entry := (strip_mcp_prefix(call.name), False)) in calls:
                calls[calls.index(entry)] = entry[0], True  # the host records a nonzero exit code as no error
        failed_tools = [name for name, is_error in calls if is_error]
        usage = response.get("usage") if isinstance(response, dict) else None
        numbers: tuple[Any, ...] = (
            rollout["rollout_index"],
            None if failure else rollout["reward"],
            None if response is None else len(calls),
            None if response is None else len(failed_tools),
            usage.get("total_tokens") if isinstance(usage, dict) else None,
            rollout.get("run", {}).get("duration_ms"),
        )
        for column, number in zip(self._numbers.values(), numbers, strict=True):
            column.append(number if type(number) in (int, float) and abs(number) <= sys.float_info.max else _MISSING)
        for name in {name for name, _ in calls}:
            self._rows_by_tool[name].append(row)
        for name in set(failed_tools):
            self._error_rows_by_tool[name].append(row)
        if failure:
            outcome = f"failed:{failure.get('failure_kind') or 'other'}"
        else:
            outcome = "masked" if rollout.get("mask_sample") else "graded"
        stop_reason = "" if failure else rollout.get("stop_reason", "")
        texts = (rollout["environment"], rollout["task_id"], model, stop_reason, outcome)
        for names, text in zip(self._texts.values(), texts, strict=True):
            names.append(sys.intern(text))
        self._cached_selection = self._duplicate_indexes = None

    def get_row(self, row: int) -> dict[str, Any]:
        """Return the values of `row`.

        `nth` counts the earlier rows with the same key, as when two runs share a file.
        """
        numbers = {name: None if column[row] == _MISSING else column[row] for name, column in self._numbers.items()}
        texts = {name: column[row] for name, column in self._texts.items()}
        return {"row": row, "nth": self._get_duplicate_indexes().get(row, 0), **texts, **numbers}

    def find_repeats(self, environment: str, task_id: str, model: str = "") -> list[int]:
        """Return a task's rows, ordered by `rollout_index`."""
        rows = self._filter_rows(Selection(environment=environment, task_id=task_id, model=model))
        task_rows = (row for row in rows if self._texts["task_id"][row] == task_id)  # an id may be empty
        return sorted(task_rows, key=self._numbers["rollout_index"].__getitem__)

    def find_row(self, environment: str, task_id: str, repeat: int | None, nth: int) -> int | None:
        """Return the current row of a rollout, or of the task's first rollout if `repeat` is `None`."""
        indexes = self._numbers["rollout_index"]
        rows = (row for row in self.find_repeats(environment, task_id) if repeat in (None, indexes[row]))
        return next((row for row in rows if self._get_duplicate_indexes().get(row, 0) == nth), None)

    def count_duplicates(self) -> int:
        """Return the number of rows with the same key as an earlier row."""
        return len(self._get_duplicate_indexes())

    def get_graded_rewards(self, environment: str = "", model: str = "") -> list[float]:
        rows = self._filter_rows(Selection(environment=environment, model=model, outcome="graded"))
        return [*map(self._numbers["reward"].__getitem__, rows)]

    def count_agent_calls(self, environment: str = "", model: str = "") -> dict[str, dict[str, int]]:
        """Return the `calls` and `errors` of each tool that agent programs ran themselves."""
        counts: dict[str, dict[str, int]] = {}
        scope = Selection(environment=environment, model=model)
        for (name, is_error), rows in sorted(self._agent_call_rows.items()):
            if call_count := len(self._filter_rows(scope, rows)):
                tool_counts = counts.setdefault(name, {"calls": 0, "errors": 0})
                tool_counts["calls"] += call_count
                tool_counts["errors"] += call_count * is_error
        return counts

    def select(self, selection: Selection, candidates: Collection[int] | None = None) -> Sequence[int]:
        """Return the selected row indexes, among `candidates` if given. Without those, the last result is cached."""
        if candidates is not None:
            return [*self._sort_rows(self._filter_rows(selection, [*candidates]), selection)]
        if self._cached_selection is None or self._cached_selection[0] != selection:
            self._cached_selection = selection, array("I", self._sort_rows(self._filter_rows(selection), selection))
        return self._cached_selection[1]

    def _get_duplicate_indexes(self) -> dict[int, int]:
        """Return the `nth` of each row where it is not 0."""
        if self._duplicate_indexes is None:
            self._duplicate_indexes = {}
            by_task: defaultdict[tuple[str, str], array[int]] = defaultdict(lambda: array("I"))
            for row in self._filter_rows(Selection()):
                by_task[self._texts["environment"][row], self._texts["task_id"][row]].append(row)
            for rows in by_task.values():
                seen: dict[float, int] = {}
                for row in rows:
                    repeat = self._numbers["rollout_index"][row]
                    seen[repeat] = nth = seen.get(repeat, -1) + 1
                    if nth:
                        self._duplicate_indexes[row] = nth
        return self._duplicate_indexes

    def _filter_rows(self, selection: Selection, candidates: Sequence[int] | None = None) -> Sequence[int]:
        rows = range(len(self)) if candidates is None else candidates
        rewards, errors = self._numbers["reward"], self._numbers["errors"]
        task_ids, outcomes = self._texts["task_id"], self._texts["outcome"]
        if selection.tool:
            rows = (self._error_rows_by_tool if selection.tool_errors else self._rows_by_tool).get(selection.tool, ())
            rows = rows if candidates is None else sorted({*rows} & {*candidates})
        elif selection.tool_errors:
            rows = [row for row in rows if errors[row] > 0]
        for name in ("task_id", "environment", "model", "stop_reason"):
            if text := getattr(selection, name):
                column = self._texts[name]
                rows = [row for row in rows if column[row] == text]
        if self._replaced_rows:
            rows = [row for row in rows if row not in self._replaced_rows]
        if selection.outcome:
            accepted = {name for name in set(outcomes) if selection.outcome in (name, name.partition(":")[0])}
            rows = [row for row in rows if outcomes[row] in accepted]
        if selection.min_reward is not None or selection.max_reward is not None:
            low = -sys.float_info.max if selection.min_reward is None else selection.min_reward
            high = math.inf if selection.max_reward is None else selection.max_reward
            rows = [row for row in rows if low <= rewards[row] <= high and outcomes[row] == "graded"]
        if substring := selection.task.strip().casefold():
            rows = [row for row in rows if substring in task_ids[row].casefold()]
        return rows

    def _sort_rows(self, rows: Sequence[int], selection: Selection) -> Iterable[int]:
        """Sort stably. Rows without a value, and masked rewards, are last in both directions."""
        if selection.sort == "row":
            return reversed(rows) if selection.descending else rows
        if selection.sort == "task_id":
            return sorted(rows, key=self._texts["task_id"].__getitem__, reverse=selection.descending)
        column, outcomes = self._numbers[selection.sort], self._texts["outcome"]
        known: list[int] = []
        unknown: list[int] = []
        for row in rows:
            is_known = outcomes[row] == "graded" if selection.sort == "reward" else column[row] != _MISSING
            (known if is_known else unknown).append(row)
        return sorted(known, key=column.__getitem__, reverse=selection.descending) + unknown
