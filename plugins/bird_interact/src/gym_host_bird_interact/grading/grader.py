"""Grading of one submission: by the task's test cases if it has any, otherwise against its gold SQL."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from gym_host_bird_interact.data.records import Phase
from gym_host_bird_interact.databases.base import Copy, Result, SqlError
from gym_host_bird_interact.databases.states import Databases, Session, State
from gym_host_bird_interact.databases.time_accounting import track_wait
from gym_host_bird_interact.grading import exact, official
from gym_host_bird_interact.grading.case_calls import CaseCallHandler
from gym_host_bird_interact.grading.case_runner import CaseRunner, ProcessDiedError
from gym_host_bird_interact.grading.contents import read_contents
from gym_host_bird_interact.grading.exact import run_comparison
from gym_host_bird_interact.grading.gold import GoldError, GoldRun, GoldRunner, wrap_gold_errors
from gym_host_bird_interact.grading.ties import TieResolver
from gym_host_bird_interact.settings import Grading
from gym_host_bird_interact.sql.outputs import get_rounding_decimals, remove_output_rounding

_ROUTINE = re.compile(r'\b(?:function|aggregate|procedure)\s+(?:"?\w+"?\.)?"?(\w+)')
_TEMPORARY = re.compile(r"\b(pg_)?temp(orary)?\b")


@dataclass(frozen=True)
class Submission:
    sql: str
    phase: Phase
    state: State
    """The state on which the submission runs."""
    gold_state: State
    """The state on which the gold SQL runs. Its steps include no submission."""


@dataclass(frozen=True)
class Verdict:
    passed: bool
    error: str | None = None
    """The database's error message for the submission itself, the only detail shown to the agent."""
    wrote: bool = False
    gold_wrote: bool = False
    gold_failed: bool = False
    """Whether the ground truth failed, independently of the submission."""


class Grader:
    def __init__(self, databases: Databases, case_runner: CaseRunner, grading: Grading, max_rows: int) -> None:
        self.grading = grading
        self._databases = databases
        self._case_runner = case_runner
        self._max_rows = max_rows
        self._gold = GoldRunner(databases)
        self._gradable: set[tuple[State, Phase]] = set()

    async def grade(self, submission: Submission) -> Verdict:
        """Grade `submission`. Raises `SqlError` if its SQL fails."""
        return await self._databases.run_preemptible(partial(self._grade, submission))

    async def close(self) -> None:
        await self._gold.close()

    async def _grade(self, submission: Submission) -> Verdict:
        phase = submission.phase
        if phase.has_tests:
            return await self._grade_by_tests(submission)
        try:
            if self.grading == "exact" and not phase.is_query:
                return await self._grade_by_contents(submission)
            async with self._databases.session(submission.state) as session:
                compare = self._grade_official if self.grading == "official" else self._grade_exact
                return await compare(submission, session)
        except GoldError:
            self._gradable.discard((submission.gold_state, phase))
            return Verdict(False, gold_failed=True)

    async def can_grade(self, gold_state: State, phase: Phase) -> bool:
        """Return whether the phase's ground truth runs, independently of any submission."""
        if (gold_state, phase) not in self._gradable:
            try:
                if phase.has_tests:
                    await self._verify_tests(gold_state, phase)
                elif phase.is_query or self.grading == "official":
                    await self._get_gold_result(gold_state, phase)
                else:
                    await self._gold.get_contents(gold_state, phase.sol_sql, _get_view_decimals(phase))
            except GoldError:  # not cached, since it may have timed out on a busy server
                return False
            self._gradable.add((gold_state, phase))
        return True

    async def _get_gold_result(self, gold_state: State, phase: Phase) -> GoldRun:
        is_official = self.grading == "official"
        scripts = [official.rewrite(script) if is_official else script for script in phase.sol_sql]
        with track_wait():
            if task := self._gold.start(gold_state, scripts, truncated=is_official):
                return await asyncio.shield(task)
            return await self._gold.run(gold_state, scripts, truncated=is_official)

    def _make_tie_resolver(self, submission: Submission, scripts: Sequence[str]) -> TieResolver:
        return TieResolver(self._gold, submission.gold_state, scripts, self._databases.dialect, self._max_rows)

    async def _grade_official(self, submission: Submission, session: Session) -> Verdict:
        phase = submission.phase
        self._gold.start(submission.gold_state, list(map(official.rewrite, phase.sol_sql)), truncated=True)
        result = await session.run(submission.sql, official.get_row_limit(submission.sql))
        rewritten = official.rewrite(submission.sql)
        # The official service always runs it twice, which matters only if it writes or was rewritten.
        if session.wrote or rewritten != submission.sql.strip():
            try:
                result = await session.run(rewritten, official.get_row_limit(rewritten))
            except SqlError:
                return Verdict(False)
        gold = await self._get_gold_result(submission.gold_state, phase)
        compare = partial(official.rows_match, result.rows, gold.result.rows, phase.conditions.order)
        return Verdict(await run_comparison(compare, result, gold.result), wrote=session.wrote, gold_wrote=gold.wrote)

    async def _grade_exact(self, submission: Submission, session: Session) -> Verdict:
        phase = submission.phase
        # first, so that broken gold SQL is always detected
        gold = await self._get_gold_result(submission.gold_state, phase)
        result = await session.run(submission.sql)
        decimals = await self._get_decimals(phase, gold.result)
        passed = await self._make_tie_resolver(submission, phase.sol_sql).matches(
            result, gold.result, decimals, phase.conditions.order
        )
        if not passed and len(result.rows or ()) == len(gold.result.rows or ()):
            passed = await self._matches_before_rounding(submission, session, result, decimals)
        return Verdict(passed, wrote=session.wrote, gold_wrote=gold.wrote)

    async def _matches_before_rounding(
        self, submission: Submission, session: Session, result: Result, decimals: list[int]
    ) -> bool:
        """Compare again without output rounding, except rounding that is coarser than requested or than the gold's."""
        phase, dialect = submission.phase, self._databases.dialect
        *preceding, last = phase.sol_sql
        min_decimals = min(
            phase.conditions.decimal or get_rounding_decimals(last, dialect), default=exact.DEFAULT_DECIMALS
        )
        unrounded, gold_unrounded = (
            remove_output_rounding(sql, dialect, min_decimals) for sql in (submission.sql, last)
        )
        if (unrounded, gold_unrounded) == (submission.sql, last):
            return False
        scripts = [*preceding, gold_unrounded]
        try:
            if unrounded != submission.sql and not session.wrote:
                result = await session.run(unrounded)
            gold = await self._gold.run(submission.gold_state, scripts)
        except SqlError, GoldError:
            return False
        return await self._make_tie_resolver(submission, scripts).matches(
            result, gold.result, decimals, phase.conditions.order
        )

    async def _get_decimals(self, phase: Phase, gold: Result) -> list[int]:
        requested_decimals = phase.conditions.decimal
        if (key := ("places", *requested_decimals, phase.sol_sql[-1])) not in gold.derived:
            rounding_decimals = get_rounding_decimals(phase.sol_sql[-1], self._databases.dialect)
            gold.derived[key] = await run_comparison(
                partial(exact.get_column_decimals, gold, requested_decimals, rounding_decimals), gold
            )
        return list(gold.derived[key])

    async def _grade_by_contents(self, submission: Submission) -> Verdict:
        phase, ties = submission.phase, self._make_tie_resolver(submission, submission.phase.sol_sql)
        get_gold_contents = partial(
            self._gold.get_contents, submission.gold_state, view_decimals=_get_view_decimals(phase)
        )
        with track_wait():  # finish before the submission's views run, which may be slow
            gold, expected = await get_gold_contents(phase.sol_sql)
        async with self._databases.copy(submission.state) as copy:
            result = await copy.run(submission.sql)
            try:
                actual = await read_contents(copy, _get_view_decimals(phase), expected=expected)
            except SqlError:
                return Verdict(False)
        if (actual.objects, actual.code) != (expected.objects, expected.code):
            return Verdict(False)
        passed = actual == expected
        if not passed:
            async for scripts in ties.iter_variants():
                with suppress(GoldError):
                    if passed := actual == (await get_gold_contents(scripts))[1]:
                        break
        if passed and gold.rows is not None:
            passed = await ties.matches(result, gold, await self._get_decimals(phase, gold), phase.conditions.order)
        return Verdict(passed, wrote=True, gold_wrote=True)

    async def _grade_by_tests(self, submission: Submission) -> Verdict:
        """Grade by test cases. If the test code breaks only for this submission, the submission is incorrect."""
        try:
            try:
                passed = await self._passes_tests(submission)
            except ProcessDiedError:  # retry once: it may have been killed externally
                passed = await self._passes_tests(submission)
        except GoldError, ProcessDiedError:
            return Verdict(False, gold_failed=not await self.can_grade(submission.gold_state, submission.phase))
        return Verdict(passed, wrote=passed, gold_wrote=passed)

    async def _passes_tests(self, submission: Submission) -> bool:
        row_limit = official.get_row_limit(submission.sql) if self.grading == "official" else None
        async with self._databases.copy(submission.state) as copy:
            result = await copy.run(submission.sql, row_limit)
            async for passed in self._iter_test_outcomes(submission, copy, result):
                if not passed:
                    return False
        return True

    async def _verify_tests(self, gold_state: State, phase: Phase) -> None:
        """Run the gold SQL and every test after it. Raises `GoldError` if one of them is broken."""
        with wrap_gold_errors():
            async with self._databases.copy(gold_state) as copy:
                for script in phase.sol_sql:
                    result = await copy.run(script)
                submission = Submission(phase.gold_submission, phase, gold_state, gold_state)
                async for _ in self._iter_test_outcomes(submission, copy, result):
                    pass

    async def _iter_test_outcomes(self, submission: Submission, copy: Copy, result: Result) -> AsyncIterator[bool]:
        """Yield whether each test case passes on `copy`, on which the submission has run."""
        phase, is_official = submission.phase, self.grading == "official"
        ties = self._make_tie_resolver(submission, phase.sol_sql)
        handler = CaseCallHandler(
            copy, self._gold, submission.gold_state, submission.sql, phase.sol_sql, is_official, ties
        )
        try:
            gold = phase.gold_submission.lower()
            await copy.drop_shadowing_objects(_ROUTINE.findall(gold), is_official or bool(_TEMPORARY.search(gold)))
        except SqlError:
            yield False
        for source in phase.test_cases:
            outcome = await self._case_runner.run(source, result.rows, handler)
            if outcome == "broken" or (outcome == "missing" and not is_official):
                raise GoldError
            yield outcome != "failed"


def _get_view_decimals(phase: Phase) -> int:
    return min(phase.conditions.decimal, default=exact.DEFAULT_DECIMALS)
