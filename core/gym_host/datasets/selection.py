"""Streaming task selection: only selected tasks stay in memory, and reading stops as early as possible."""

import hashlib
import heapq
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from operator import itemgetter
from time import monotonic
from typing import Any

from gym_host.datasets.fields import MISSING, format_literal, get_path_value, iter_field_names
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.errors import ConfigurationError, find_closest_name
from gym_host.serialization import decode

log = logging.getLogger(__name__)

Row = Mapping[str, Any]

_MAX_CANDIDATES = 1000
_MAX_LISTED_VALUES = 8
_MAX_VALUE_LENGTH = 100
_LONG_READ_SECONDS = 15


class TaskSelector:
    """Select from each environment's tasks, and then call `check`.

    A condition whose field starts with one of `environments` and a dot applies to that environment alone.
    """

    def __init__(self, options: SelectionOptions, environments: Iterable[str] = ()) -> None:
        self._options = options
        self._conditions: dict[tuple[str | None, str], _Condition] = {}
        """By environment, which is `None` for all of them, and field."""
        self._selections: list[Selection[Any]] = []
        longest_first = sorted(environments, key=len, reverse=True)
        for condition in options.where:
            path, _, value = (part.strip() for part in condition.partition("="))
            environment = next((name for name in longest_first if _has_prefix(path, name)), None)
            field = path if environment is None else path[len(environment) + 1 :]
            self._conditions.setdefault((environment, field), _Condition(field)).add_value(value)

    @property
    def read_count(self) -> int:
        """The number of tasks that were considered."""
        return sum(selection.read_count for selection in self._selections)

    def start_selection[T](self, environment: str, get_row: Callable[[T], Row]) -> Selection[T]:
        conditions = [condition for (scope, _), condition in self._conditions.items() if scope in (None, environment)]
        selection = Selection(environment, self._options, conditions, get_row)
        self._selections.append(selection)
        return selection

    def select_tasks[T](
        self, environment: str, tasks: Iterable[tuple[str, T]], get_row: Callable[[T], Row]
    ) -> dict[str, T]:
        """Return the selected tasks by id, in input order."""
        return self.start_selection(environment, get_row).finish(iter(tasks))

    def check(self) -> None:
        """Raises `ConfigurationError` for an id or a condition that matched nothing."""
        if not self.read_count:
            return
        options, selections = self._options, self._selections
        if not any(selection.match_count == options.limit for selection in selections):
            self._check_ids()
            for (environment, _), condition in self._conditions.items():
                subject = "none of the tasks that --task-id names" if options.task_id else "no task"
                condition.check(subject if environment is None else f"in {environment}, {subject}")
        for selection in selections:
            self._check_fields(selection)
        if not (match_count := sum(selection.match_count for selection in selections)):
            raise ConfigurationError(f"no task has all of {' and '.join(options.where)}, though each has some.")
        if options.shard and not any(selection.selected_count for selection in selections):
            raise ConfigurationError(
                "--shard {}/{} is empty: tasks are dealt out by a hash of their id, ".format(*options.shard)
                + f"and the {min(match_count, options.sample or match_count):,} fell to others; use fewer shards."
            )
        for selection in selections:
            if selection.candidate_count and not selection.match_count:
                log.warning("No task of %s matches --where, so it is left out.", selection.environment)

    def _check_fields(self, selection: Selection[Any]) -> None:
        """An environment that lacks a condition's field would lose all of its tasks."""
        for field in selection.absent_fields if selection.candidate_count else ():
            message = (
                f"no task of the environment {selection.environment!r} has the field {_quote_value(field)} for --where"
            )
            others = (other.environment for other in self._selections if other.has_field(field))
            if (name := next(others, None)) is None:
                raise ConfigurationError(f"{message}.")
            raise ConfigurationError(
                f"{message}; to filter one environment, write --where {name}.{field}=VALUE, "
                f"or to run it alone, add --where environment={name}."
            )

    def _check_ids(self) -> None:
        read_ids = [task_id for selection in self._selections for task_id in selection.read_ids]
        missing = set(self._options.task_id).difference(read_ids)
        for missing_id in (task_id for task_id in self._options.task_id if task_id in missing):
            others = f", nor {len(missing) - 1:,} more that --task-id names" if len(missing) > 1 else ""
            hint = _suggest_repeated_flag("--task-id", missing_id, read_ids) or _suggest_closest(missing_id, read_ids)
            raise ConfigurationError(f"there is no task {_quote_value(missing_id)}{others}; {hint}")


class Selection[T]:
    """The selection from one environment's tasks. It holds only those that are selected so far."""

    def __init__(
        self, environment: str, options: SelectionOptions, conditions: list[_Condition], get_row: Callable[[T], Row]
    ) -> None:
        self.environment = environment
        self.read_count = self.match_count = self.selected_count = 0
        self.candidate_count = 0
        """Tasks that were tested against the conditions, less those that `--where environment=` excludes."""
        self.read_ids: list[str] = []
        """Filled only with `--task-id`."""
        self.absent_fields = dict.fromkeys(condition.field for condition in conditions)
        """The fields of conditions that no candidate had."""
        self._options, self._conditions, self._get_row = options, conditions, get_row
        self._unseen_ids = set(options.task_id)
        self._entries: list[tuple[int, int, str, T]] = []
        """The sample hash, index, id and task. With `--sample`, a max-heap."""
        self._warning_time = monotonic() + _LONG_READ_SECONDS

    def has_field(self, field: str) -> bool:
        is_tested = self.candidate_count > 0 and any(condition.field == field for condition in self._conditions)
        return is_tested and field not in self.absent_fields

    def observe(self, tasks: Iterator[tuple[str, T]]) -> Iterator[T]:
        """Yield every task, and select from them on the way. Give `finish` the same iterator."""
        for task_id, task in tasks:
            if not self._is_complete():
                self._add_task(task_id, task)
            yield task

    def finish(self, tasks: Iterator[tuple[str, T]]) -> dict[str, T]:
        """Read as few further tasks as the options require, and return the selected ones by id, in input order."""
        while not self._is_complete() and (entry := next(tasks, None)) is not None:
            self._add_task(*entry)
        entries, self._entries = sorted(self._entries, key=itemgetter(1)), []
        selected = {task_id: task for _, _, task_id, task in entries if self._is_in_shard(task_id)}
        self.selected_count = len(selected)
        return selected

    def _is_complete(self) -> bool:
        return self.match_count == self._options.limit or (bool(self._options.task_id) and not self._unseen_ids)

    def _is_in_shard(self, task_id: str) -> bool:
        return self._options.shard is None or is_in_shard(task_id, self._options.shard)

    def _add_task(self, task_id: str, task: T) -> None:
        options = self._options
        self.read_count += 1
        if not self.read_count % 100 and monotonic() > self._warning_time:
            self._warning_time = float("inf")
            text = "%s has given %d tasks so far, and goes on. If they never end, give eval or tasks a --limit%s."
            log.warning(text, self.environment, self.read_count, " that the choice can reach" if options.limit else "")
        if options.task_id:
            self.read_ids.append(task_id)
            if task_id not in self._unseen_ids:
                return
            self._unseen_ids.remove(task_id)
        if self._conditions and not self._matches_conditions({"environment": self.environment, **self._get_row(task)}):
            return
        self.match_count += 1
        if options.sample is not None:
            entry = (_hash_task_id(f"sample {options.sample_seed}", task_id), self.match_count, task_id, task)
            push = heapq.heappush_max if len(self._entries) < options.sample else heapq.heappushpop_max
            push(self._entries, entry)
        elif self._is_in_shard(task_id):
            self._entries.append((0, self.match_count, task_id, task))

    def _matches_conditions(self, row: Row) -> bool:
        # No short circuit, since each condition records the values that it sees.
        unmatched = [condition.field for condition in self._conditions if not condition.matches(row)]
        if "environment" not in unmatched:
            self.candidate_count += 1
            for field in list(self.absent_fields):
                if field not in unmatched or get_path_value(row, field) not in (MISSING, None):
                    del self.absent_fields[field]
        return not unmatched


class _Condition:
    """The accepted values of one `--where` field. It records the values and fields seen, for error suggestions."""

    def __init__(self, field: str) -> None:
        self.field = field
        self._allowed: dict[str, Any] = {}
        """Maps each command-line literal to its parsed JSON value, or to `MISSING`."""
        self._unmatched: set[str] = set()
        self._seen_values: dict[str, None] = {}
        self._seen_fields: dict[str, None] = {}

    def add_value(self, literal: str) -> None:
        self._allowed[literal] = MISSING
        self._unmatched.add(literal)
        with suppress(ValueError):
            self._allowed[literal] = decode(
                {"True": "true", "False": "false", "None": "null"}.get(literal, literal).encode()
            )

    def matches(self, row: Row) -> bool:
        """A list matches if one of its elements does."""
        if (value := get_path_value(row, self.field)) is MISSING or value is None:
            if len(self._seen_fields) < _MAX_CANDIDATES:
                self._seen_fields.update(dict.fromkeys(iter_field_names(row, self.field)))
            if value is MISSING or None not in self._allowed.values():
                return False
        values = [*value, value] if isinstance(value, list) else [value]
        if len(self._seen_values) < _MAX_CANDIDATES:
            self._seen_values.update(
                dict.fromkeys(format_literal(item)[:_MAX_VALUE_LENGTH] for item in values[:-1] or values)
            )
        matched = [
            literal
            for literal, parsed in self._allowed.items()
            if any(_matches_value(item, literal, parsed) for item in values)
        ]
        self._unmatched.difference_update(matched)
        return bool(matched)

    def check(self, subject: str) -> None:
        if not self._seen_values:
            hint = _suggest_closest(self.field, [name for name in self._seen_fields if name != self.field])
            raise ConfigurationError(f"{subject} has the field {_quote_value(self.field)} for --where; {hint}")
        for literal in (literal for literal in self._allowed if literal in self._unmatched):
            hint = _suggest_repeated_flag("--where", literal, self._seen_values) or _suggest_closest(
                literal, list(self._seen_values)
            )
            raise ConfigurationError(f"{subject} has {_quote_value(literal)} as its {self.field}; {hint}")


def _has_prefix(path: str, environment: str) -> bool:
    """Return whether `path` starts with the name and a dot. As in `--plugin`, case and `-` or `_` do not matter."""
    return path.lower().replace("-", "_").startswith(f"{environment.lower().replace('-', '_')}.")


def _matches_value(value: Any, literal: str, parsed: Any) -> bool:
    if isinstance(value, str):
        return literal == value.strip() or parsed == value
    return parsed == value and isinstance(parsed, bool) == isinstance(value, bool)


def is_in_shard(task_id: str, shard: tuple[int, int]) -> bool:
    index, count = shard
    return _hash_task_id("shard", task_id) % count == index


def _hash_task_id(purpose: str, task_id: str) -> int:
    """Stored runs are resumed with the same samples and shards, so this never changes."""
    return int.from_bytes(hashlib.sha256(f"{purpose}:{task_id}".encode(errors="surrogatepass")).digest()[:8])


def _suggest_repeated_flag(flag: str, requested: str, known_values: Iterable[str]) -> str | None:
    """Return an error hint if `requested` is a comma-separated list of `known_values`."""
    is_list = "," in requested and set(map(str.strip, requested.split(","))) <= set(known_values)
    return f"give {flag} once for each." if is_list else None


def _suggest_closest(requested: str, known_values: list[str]) -> str:
    """Return an error hint: the closest match to `requested`, or else the first `known_values`."""
    if closest := find_closest_name(requested[:_MAX_VALUE_LENGTH], known_values):
        return f"did you mean {_quote_value(closest)}?"
    examples = ", ".join(map(_quote_value, known_values[:_MAX_LISTED_VALUES]))
    return f"there are {examples}{' and others' * (len(known_values) > _MAX_LISTED_VALUES)}."


def _quote_value(text: str) -> str:
    return repr(text[:_MAX_VALUE_LENGTH])
