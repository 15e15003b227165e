"""One episode's progress through its task, in either mode."""

import asyncio
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from gym_host import ConfigurationError, EpisodeError
from gym_host_bird_interact.data.database_docs import DatabaseDocs, Knowledge
from gym_host_bird_interact.data.records import Phase, Record
from gym_host_bird_interact.databases.base import DatabaseOutageError, DiskFullError, Result, SqlError
from gym_host_bird_interact.databases.slots import SHORT_SECONDS
from gym_host_bird_interact.databases.states import Databases, State, StateBuildError
from gym_host_bird_interact.databases.time_accounting import measure_waits
from gym_host_bird_interact.grading.grader import Grader, Submission, Verdict
from gym_host_bird_interact.sql.statements import get_first_keyword, split_statements
from gym_host_bird_interact.users.base import Intent, User

WaitTarget = Literal["user", "database", "contention"]
"""What a cancelled call was waiting for. `contention`: the database, with under `SHORT_SECONDS` of active time."""

_READ_ONLY_KEYWORDS = ("select", "with", "explain")


@dataclass(frozen=True)
class Services:
    """Services shared by the episodes of one worker."""

    databases: Databases
    grader: Grader
    user: User


class TaskProgress:
    """Holds a connection or a database copy only while its SQL requires one."""

    def __init__(
        self, record: Record, database_docs: DatabaseDocs, services: Services, on_cancel: Callable[[WaitTarget], None]
    ) -> None:
        """`on_cancel` is called for each call that is cancelled while waiting for something other than its own SQL."""
        self.record = record
        self.database_docs = database_docs
        self.dialect = services.databases.dialect
        self.rewards: list[float] = []
        """The reward of each passed phase."""
        self.question_count = 0
        self.submission_count = 0
        self.broken_gold = False
        self._submitted_gold = False
        self._gold_was_unavailable = False
        """Whether the gold SQL failed while a submission for the current phase was graded."""
        self._on_cancel = on_cancel
        self._services = services
        self._initial_state = State(record.selected_database).append_scripts(record.preprocess_sql)
        self._state = self._gold_state = self._initial_state

    @property
    def is_solved(self) -> bool:
        return len(self.rewards) == len(self.record.phases)

    @property
    def phase(self) -> Phase:
        return self.record.phases[len(self.rewards)]

    @property
    def is_mini(self) -> bool:
        """Whether this is a Mini-Interact task: one phase, on SQLite."""
        return self.dialect == "SQLite" and len(self.record.phases) == 1

    def get_knowledge(self) -> dict[str, Knowledge]:
        return self.database_docs.get_knowledge(self.record.masked_knowledge)

    async def run_read_only(self, sql: str, row_limit: int) -> Result:
        """Run one read-only statement. The database enforces that; these checks only improve the error message."""
        statements = split_statements(sql, self.dialect)
        if len(statements) != 1 or get_first_keyword(statements[0], self.dialect) not in _READ_ONLY_KEYWORDS:
            raise SqlError("Give one statement that starts with SELECT, WITH or EXPLAIN.")
        with self._wrap_database_errors():
            return await self._services.databases.read(self._state, statements[0], row_limit)

    async def ask_user(self, question: str) -> str:
        self.question_count += 1
        phase = self.phase
        request, annotations = (
            (phase.query, ()) if self.rewards else (self.record.amb_user_query, self.record.annotations)
        )
        intent = Intent(request, phase.query or request, phase.sol_sql, annotations, self.database_docs, self.dialect)
        try:
            return await self._services.user.answer_question(question, intent)
        except asyncio.CancelledError:
            self._on_cancel("user")
            raise

    async def submit(self, sql: str, reward: float) -> Verdict:
        """Grade `sql`. If it passes, record `reward` and advance to the next phase."""
        self.submission_count += 1
        phase = self.phase
        try:
            self._check_statements(sql)
            with self._wrap_database_errors():
                verdict = await self._services.grader.grade(Submission(sql, phase, self._state, self._gold_state))
        except SqlError as error:
            verdict = Verdict(False, str(error))
        self._gold_was_unavailable = (self._gold_was_unavailable or verdict.gold_failed) and not verdict.passed
        self._submitted_gold |= sql == self.record.gold_submission
        self.broken_gold |= verdict.gold_failed or (not verdict.passed and sql == phase.gold_submission)
        if verdict.passed:
            self.rewards.append(reward)
            if not self.is_solved:
                self._start_follow_up(sql, verdict)
        return verdict

    async def is_scorable(self) -> bool:
        """Return whether the reward is meaningful.

        This depends on the task, so an agent cannot affect it by stopping.
        """
        services = self._services
        with self._wrap_database_errors():
            if self._initial_state.steps and not self.rewards:
                await services.databases.read(self._initial_state, "SELECT 1")  # fails if preprocess_sql does
            if self._gold_was_unavailable and await services.grader.can_grade(self._gold_state, self.phase):
                raise DatabaseOutageError("the gold SQL runs, but failed or timed out when a submission needed it")
            # The leaderboard counts a task with broken gold SQL as failed. For training, its reward is meaningless.
            if services.grader.grading == "official" or await services.grader.can_grade(
                self._initial_state, self.record
            ):
                return True
        self.broken_gold = True
        # The reference agent's rollout stays unmasked, so that the metrics list its task.
        return self._submitted_gold and not self.rewards

    async def close(self) -> None:
        if self._state.episode is not None:
            self._services.databases.evict(self._state)

    def _check_statements(self, sql: str) -> None:
        statement_count = len(split_statements(sql, self.dialect))
        if not statement_count:
            raise SqlError("The submission holds no SQL.")
        if statement_count > 1 and self.is_mini and self.phase.is_query and self._services.grader.grading == "official":
            raise SqlError("Submit one statement only.")

    def _start_follow_up(self, sql: str, verdict: Verdict) -> None:
        if verdict.wrote:
            self._state = replace(self._state.append_scripts([sql]), episode=uuid.uuid4().hex)
        if verdict.gold_wrote:
            self._gold_state = self._gold_state.append_scripts(self.record.sol_sql)
        self._state = self._state.append_scripts(self.record.clean_up_sqls, required=False)
        self._gold_state = self._gold_state.append_scripts(self.record.clean_up_sqls, required=False)

    @contextmanager
    def _wrap_database_errors(self) -> Iterator[None]:
        """Convert errors that the agent did not cause to `EpisodeError`, so that they do not lower its reward."""
        try:
            with measure_waits() as tracker:
                yield
        except asyncio.CancelledError:
            if tracker.is_mostly_waiting and not tracker.sql_timed_out:
                self._on_cancel("contention" if tracker.active_seconds < SHORT_SECONDS else "database")
            raise
        except (DatabaseOutageError, OSError) as error:
            raise EpisodeError(f"the database is not available: {error}", kind="database_outage") from None
        except DiskFullError:
            raise
        except ConfigurationError as error:
            raise EpisodeError(str(error), kind="invalid_task", terminal=True) from None
        except StateBuildError:
            if self._state.episode is not None:
                raise
            reason = f"the preprocess_sql of {self.record.instance_id} fails: fix it or exclude the task"
            raise EpisodeError(reason, kind="invalid_task", terminal=True) from None


def format_verdict(verdict: Verdict, reward: float) -> str:
    """Return the only feedback that the agent receives about a submission."""
    if verdict.passed:
        return f"Correct. Reward: {reward:g}."
    return "Incorrect." if verdict.error is None else f"Incorrect. SQL error: {verdict.error}"
