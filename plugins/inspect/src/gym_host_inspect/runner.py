"""Runs one sample with Inspect's own sample runner, in the calling asyncio task.

`eval_async` is not used. A process can run only one, it replaces the ids of samples that are added to it, it keeps
every sample's scores and metadata, and its samples would run outside their episodes' contexts.
"""

import copy
import functools
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, Literal

from inspect_ai import SampleSource, Task
from inspect_ai._eval.context import init_task_context
from inspect_ai._eval.task.error import SampleErrorHandler
from inspect_ai._eval.task.generate import task_generate
from inspect_ai._eval.task.images import capture_task_input_media
from inspect_ai._eval.task.run import SampleTerminalReporter, resolve_plan, task_run_sample
from inspect_ai._eval.task.task import task_score_names
from inspect_ai._eval.task.util import sample_messages
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample
from inspect_ai.model import ModelName
from inspect_ai.scorer import Score, Scorer, Target
from inspect_ai.scorer._scorer import unique_scorer_name
from inspect_ai.solver import Plan, TaskState
from inspect_ai.solver._fork import set_task_generate

from gym_host_inspect.models import create_role_model, get_default_model

_RUN_ID = "gym-host"

is_scoring: ContextVar[bool] = ContextVar("inspect_is_scoring", default=False)
"""True in a scorer, including one that a solver calls."""


def get_scorer_names(task: Task) -> list[str]:
    names: list[str] = []
    for scorer in task.scorer or ():
        names.append(unique_scorer_name(scorer, names))
    return task_score_names(task) or names


async def run_sample(task: Task, sample: Sample, on_solver_end: Callable[[], None]) -> EvalSample:
    """Run the solver and the scorers of `task` on a copy of `sample`. The sample's error is raised."""
    model = get_default_model()
    roles: dict[str, Any] = {role: create_role_model(role) for role in task.model_roles or ()}
    init_task_context(model, roles, task.config, task.approval, task.review, None, task.metadata, task.description)
    results: list[EvalSample] = []

    async def generate(
        state: TaskState, tool_calls: Literal["loop", "single", "none"] = "loop", **options: Any
    ) -> TaskState:
        return await task_generate(model, state, tool_calls, False, task.config.merge(options))  # type: ignore[arg-type]

    async def create_sample_state(sample_uuid: str | None) -> tuple[Sample, TaskState]:
        sample_copy = copy.deepcopy(sample)
        return sample_copy, _create_state(task, sample_copy, sample_uuid)

    async def store_result(result: EvalSample) -> None:
        results.append(result)

    async def ignore_scores(*_: object) -> None:
        pass

    set_task_generate(generate)
    await task_run_sample(
        task=task,
        task_name=task.name,
        create_sample_state=create_sample_state,
        input_media_plan=capture_task_input_media([sample]),
        plan=_create_plan(task, on_solver_end),
        generate=generate,
        scorers=[_mark_scoring(scorer) for scorer in task.scorer or ()],
        scorer_names=get_scorer_names(task),
        cleanup=task.cleanup,
        turn_limit=task.turn_limit,
        sample_feed=SampleSource.from_samples([], sample_complete=store_result),
        sample_error=SampleErrorHandler(fail_on_error=True, total_samples=1),
        fails_on_error=True,
        score_on_error=False,
        retry_on_error=0,
        previous_attempt_errors=[],
        reporter=SampleTerminalReporter(task_id=_RUN_ID, progress=lambda _: None, sample_complete=ignore_scores),
        semaphore=nullcontext(),
        run_id=_RUN_ID,
        task_id=_RUN_ID,
        task_dir=".",
        log_location="",
        log_images=True,
        sandbox_cleanup=True,
        # Inspect's time limits would count outages and other episodes' time, so the host applies them.
        time_limit=None,
        working_limit=None,
        sandbox=None,
        max_sandboxes=None,
        apply_sandbox_bindings=None,
        sandbox_setup_error=None,
        checkpoint=None,
        eval_checkpoint=None,
        resume_checkpoint=None,
        scanner=None,
        logger=None,
        log_model_api=None,
        early_stopping=None,
        task_cancel=None,
        task_source=None,
        eval_set_id=None,
    )
    return results[0]


def _create_state(task: Task, sample: Sample, sample_uuid: str | None) -> TaskState:
    return TaskState(
        ModelName(get_default_model()),
        sample.id or 0,
        epoch=1,
        input=sample.input,
        messages=sample_messages(sample),
        target=Target(sample.target),
        choices=sample.choices,
        metadata=sample.metadata or {},
        sample_uuid=sample_uuid,
        message_limit=task.message_limit,
        token_limit=task.token_limit,
        token_limit_type=task.token_limit_type or "all",
        cost_limit=task.cost_limit,
    )


def _create_plan(task: Task, on_solver_end: Callable[[], None]) -> Plan:
    plan = copy.copy(resolve_plan(task, None))
    original_cleanup = plan.cleanup

    async def cleanup(state: TaskState) -> None:
        on_solver_end()
        if original_cleanup is not None:
            await original_cleanup(state)

    plan.cleanup = cleanup
    return plan


def _mark_scoring(scorer: Scorer) -> Scorer:
    @functools.wraps(scorer)
    async def score(state: TaskState, target: Target) -> Score | None:
        token = is_scoring.set(True)
        try:
            return await scorer(state, target)
        finally:
            is_scoring.reset(token)

    return score
