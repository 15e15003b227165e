"""Host-side implementations of the functions that a task's test code can call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gym_host_bird_interact.databases.base import Copy, Result, Row, SqlError, SqlTimeoutError
from gym_host_bird_interact.databases.states import State
from gym_host_bird_interact.grading import exact, official
from gym_host_bird_interact.grading.gold import GoldRunner
from gym_host_bird_interact.grading.ties import TieResolver
from gym_host_bird_interact.sql.statements import get_single_query

_REWRITES = {
    "remove_comments": official.remove_comments,
    "remove_distinct": official.remove_distinct,
    "remove_round": official.remove_round,
}


@dataclass
class CaseCallHandler:
    """Handles calls from the test cases of one submission, which share its database copy."""

    copy: Copy
    gold: GoldRunner
    gold_state: State
    submission: str
    gold_scripts: tuple[str, ...]
    is_official: bool
    ties: TieResolver
    _test_writes: list[str] = field(default_factory=list)

    async def handle_call(self, name: str, *arguments: Any) -> Any:
        if name in _REWRITES:
            return [_REWRITES[name](script) if self.is_official else script for script in arguments[0]]
        return await (self._ex_base if name == "ex_base" else self._execute)(*arguments)

    async def _execute(self, scripts: list[str]) -> tuple[list[Row] | None, str | None, bool, tuple[str, ...]]:
        """Return (rows of the last script, error message, whether it timed out, column names)."""
        try:
            result = await (
                self._run_gold(scripts, apply=True) if self._is_gold(scripts) else self._run_scripts(scripts)
            )
        except SqlError as error:
            return None, str(error), isinstance(error, SqlTimeoutError), ()
        return result.rows, None, False, result.columns

    async def _ex_base(self, submitted: list[str], expected: list[str], conditions: Mapping[str, Any]) -> int:
        try:
            actual_result = await self._run_scripts(submitted)
            expected_result = await (
                self._run_gold(expected, apply=False) if self._is_gold(expected) else self._run_scripts(expected)
            )
        except SqlError:
            return 0
        ordered = bool(conditions.get("order"))
        if self.is_official:
            return int(official.rows_match(actual_result.rows, expected_result.rows, ordered))
        decimals = [exact.DEFAULT_DECIMALS] * len(expected_result.columns)
        if self._is_gold(expected) and not self._test_writes:
            return int(await self.ties.matches(actual_result, expected_result, decimals, ordered))
        return int(
            exact.results_match(
                actual_result, expected_result, decimals, range(len(expected_result.columns) if ordered else 0)
            )
        )

    def _is_gold(self, scripts: Sequence[str]) -> bool:
        return _scripts_match(scripts, self.gold_scripts) and not _scripts_match(scripts, [self.submission])

    async def _run_gold(self, scripts: list[str], *, apply: bool) -> Result:
        """Run the gold SQL on the gold state plus the tests' own writes, without the submission's changes."""
        state = self.gold_state.append_scripts(self._test_writes, required=False)
        run = await self.gold.run(state, scripts, truncated=self.is_official)
        if run.wrote and apply:
            await self._run_scripts(scripts)
        return run.result

    async def _run_scripts(self, scripts: list[str]) -> Result:
        result = Result()
        for script in scripts:
            result = await self.copy.run(script, official.get_row_limit(script) if self.is_official else None)
            if get_single_query(script, self.copy.dialect) is None and not _scripts_match([script], [self.submission]):
                self._test_writes.append(script)
        return result


def _scripts_match(scripts: Sequence[str], others: Sequence[str]) -> bool:
    """Compare scripts after the official rewrite, since a test may have applied it."""
    return len(scripts) == len(others) and all(
        official.rewrite(script) == official.rewrite(other) for script, other in zip(scripts, others, strict=True)
    )
