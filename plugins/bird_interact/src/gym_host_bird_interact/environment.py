"""The environment, which loads the dataset, opens the databases and runs episodes."""

import logging
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from gym_host import BaseEnvironmentServerWithTools, Cleanup, EpisodeError, EpisodeRequest, ReferenceTurn, TypedToolset
from gym_host_bird_interact import settings as options
from gym_host_bird_interact.data.dataset import GROUND_TRUTH_HINT, SAMPLE, Dataset
from gym_host_bird_interact.data.records import Record
from gym_host_bird_interact.databases.factory import open_databases
from gym_host_bird_interact.episode.agentic import AgenticMode
from gym_host_bird_interact.episode.conversational import FOLLOW_UP, ConversationalMode
from gym_host_bird_interact.episode.progress import Services, TaskProgress, WaitTarget
from gym_host_bird_interact.grading.case_runner import CaseRunner
from gym_host_bird_interact.grading.grader import Grader
from gym_host_bird_interact.results import BirdGrade, BirdTask, compute_metrics
from gym_host_bird_interact.users.annotated import AnnotatedUser
from gym_host_bird_interact.users.model_based import ModelBasedUser, build_user_model_settings

logger = logging.getLogger(__name__)

_MAX_MODEL_CALLS = 60


class BirdInteractEnvironment(BaseEnvironmentServerWithTools[BirdTask, BirdGrade]):
    """BIRD-Interact: text-to-SQL with a simulated user, a budget and a follow-up.

    Without `data_dir` it serves a small sample, which is not part of the benchmark.
    """

    name = "bird_interact"
    Settings = options.Settings
    settings: options.Settings

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        settings = self.settings
        self._dataset = Dataset(settings.data_dir or SAMPLE, settings.ground_truth)
        if settings.data_dir is None:
            first_record = next(iter(self._dataset.records.values()))
            self.example_calls = [
                ("ask_user", {"question": f"What do you mean by {first_record.annotations[0].term}?"}),
                ("submit_sql", {"sql": first_record.gold_submission}),
            ]
        self._user_model = build_user_model_settings(settings)
        async with AsyncExitStack() as stack:
            databases = await stack.enter_async_context(open_databases(self._dataset, settings))
            case_runner = CaseRunner(settings.test_timeout)
            stack.push_async_callback(case_runner.close)
            grader = Grader(databases, case_runner, settings.grading, settings.max_rows)
            stack.push_async_callback(grader.close)
            self._services = Services(databases, grader, AnnotatedUser())
            yield

    def tasks(self) -> Iterable[BirdTask]:
        return map(BirdTask.from_record, self._dataset.records.values())

    async def run(self, request: EpisodeRequest[BirdTask], cleanup: Cleanup) -> BirdGrade:
        record = self._get_record(request.task)
        cancelled_calls: dict[int, WaitTarget] = {}

        def on_cancel(target: WaitTarget) -> None:
            cancelled_calls[len(served.calls)] = target  # the call in flight is recorded next

        services = self._services
        if model := request.model("user", required=False, default=self._user_model):
            services = replace(services, user=ModelBasedUser(model, self.settings))
        progress = TaskProgress(record, self._dataset.database_docs[record.selected_database], services, on_cancel)
        cleanup.register_cleanup("database", progress.close)
        mode = (
            AgenticMode(progress, self.settings.patience, flatten_long_tables=self.settings.flatten_long_tables)
            if self.settings.mode == "a-interact"
            else ConversationalMode(progress, self.settings.patience)
        )
        served = await self.serve_tools(request, mode if isinstance(mode, AgenticMode) else TypedToolset(mode), cleanup)

        def get_timed_out_targets() -> set[WaitTarget | None]:
            """Exclude calls cancelled because the agent stopped or disconnected, which is not an outage."""
            return {cancelled_calls.get(index) for index, call in enumerate(served.calls) if call.status == "timed_out"}

        try:
            await mode.run_agent(await self.seed_agent(request, served, cleanup, max_steps=_MAX_MODEL_CALLS))
        except EpisodeError as error:
            if error.kind == "model_timeout" and "user" in get_timed_out_targets():
                error.kind = "user_outage"
            raise
        if get_timed_out_targets() & {"database", "contention"} and not progress.is_solved:
            reason = "the database was too busy to answer within --tool-timeout: raise it, or lower the concurrency"
            raise EpisodeError(reason, kind="database_outage" if "database" in get_timed_out_targets() else "starved")
        is_scorable = await progress.is_scorable()
        return self._build_grade(
            progress, services.user.label, is_scorable, mode.budget if isinstance(mode, AgenticMode) else None
        )

    async def solve(self, task: BirdTask, turn: ReferenceTurn) -> str:
        """Submit the gold SQL of each phase, once."""
        phases = self._get_record(task).phases
        if self.settings.mode == "c-interact":
            phases = phases[:1] if turn.index == 0 else phases[1:] if turn.text.startswith(FOLLOW_UP) else ()
        for phase in phases:
            if (await turn.call("submit_sql", {"sql": phase.gold_submission})).is_error:
                break
        return "Done."

    def metrics(self, rollouts: Iterable[Mapping[str, Any]]) -> Mapping[str, Any]:
        return compute_metrics(rollouts)

    def _get_record(self, task: BirdTask) -> Record:
        record = self._dataset.records.get(task.instance_id)
        if record is None:
            reason = f"there is no task with the instance_id {task.instance_id[:100]!r}: check it, and data_dir"
            raise EpisodeError(reason, kind="invalid_task", terminal=True)
        if not record.sol_sql:
            reason = f"{record.instance_id} has no ground truth, so it cannot be graded: {GROUND_TRUTH_HINT}"
            raise EpisodeError(reason, kind="no_ground_truth", terminal=True)
        return record

    def _build_grade(
        self, progress: TaskProgress, user: str, is_scorable: bool, budget_left: float | None
    ) -> BirdGrade:
        if progress.broken_gold:
            logger.warning("The ground truth of %s does not pass its own grading.", progress.record.instance_id)
        return BirdGrade(
            reward=round(sum(progress.rewards), 6),
            mask_sample=not is_scorable,
            phase1_passed=len(progress.rewards) > 0,
            phase2_passed=len(progress.rewards) > 1,
            mode=self.settings.mode,
            grading=self.settings.grading,
            user=user,
            sample=self.settings.data_dir is None,
            questions=progress.question_count,
            submissions=progress.submission_count,
            budget_left=budget_left,
            broken_gold=progress.broken_gold,
        )
