"""Cached validation that a task works in this sandbox, so that a reward of 0 can be attributed to the agent.

It runs the task with its solution, and then with no action. A task without a solution must at least write a reward.
"""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gym_host import EpisodeError
from gym_host_harbor.cache import compute_key, lock_entry
from gym_host_harbor.errors import TaskRefusedError
from gym_host_harbor.plan import Plan, VerifierAccess
from gym_host_harbor.rewards import SolutionResult
from gym_host_harbor.sandbox_spec import SandboxSpec
from gym_host_harbor.settings import HarborSettings
from gym_host_harbor.trial import Trial

_CACHE_VERSION = 3
_PROGRAM_DIRECTORIES = (".", "usr/bin", "usr/lib", "usr/local/bin", "usr/local/lib")
_UNCHECKED_SETTINGS = {"tasks_dir", "builder", "cache_dir", "command_timeout", "resume_trajectory"}


class ValidationResult(BaseModel):
    """The content of a cache file."""

    model_config = ConfigDict(allow_inf_nan=False)

    task: str
    refusal: str | None
    lowest_reward: float = 0.0
    verifier_access: VerifierAccess = VerifierAccess()
    solution_results: dict[str, SolutionResult] = {}
    is_outage: bool = Field(default=False, exclude=True)
    is_cacheable: bool = Field(default=True, exclude=True)


def get_validation_directory(settings: HarborSettings) -> Path:
    return settings.cache / "checks"


async def validate_task(plan: Plan) -> Plan:
    """Return `plan` with the results of the check. Raise `TaskRefusedError` if the task does not work here."""
    if not plan.task.has_solution and (missing := list(_iter_missing_requirements(plan))):
        raise TaskRefusedError(f"it has no solution to verify that it works without {' or '.join(missing)}")
    path = get_validation_directory(plan.settings) / f"{await asyncio.to_thread(_compute_cache_key, plan)}.json"
    async with lock_entry(path):
        try:
            validation = ValidationResult.model_validate_json(path.read_bytes())
        except FileNotFoundError, ValidationError:
            validation = await _run_validation(plan)
            if validation.is_cacheable:
                path.write_text(validation.model_dump_json())
    if validation.is_outage:
        raise EpisodeError(f"the network failed in the check: {validation.refusal}", kind="network_error")
    if validation.refusal is not None:
        advice = f"To check it again, delete {path}" if validation.is_cacheable else "The next episode checks it again"
        raise TaskRefusedError(f"{validation.refusal}. {advice}", is_cacheable=validation.is_cacheable)
    return replace(
        plan,
        fallback_reward=validation.lowest_reward,
        verifier_access=validation.verifier_access,
        solution_results=validation.solution_results,
    )


async def detect_outage(plan: Plan) -> str | None:
    """Rerun a validated task's solution, and return its error message if it now fails with a network error."""
    if not plan.task.has_solution:
        return None
    trial = await Trial(plan, with_solution=True).run()
    return trial.error_message if trial.is_outage else None


def _compute_cache_key(plan: Plan) -> str:
    task = plan.task
    tables = (
        *(environment.config.env for environment in task.environments),
        task.config.solution.env,
        *(step.verifier_env for step in task.steps),
    )
    directories = (
        *task.private_directories,
        task.environment.context.resolve(),
        *(step.files.resolve() for step in task.steps if step.files),
    )
    return compute_key(
        task.path,
        _CACHE_VERSION,
        plan.settings.model_dump(exclude=_UNCHECKED_SETTINGS),
        list(map(plan.resolve_env, tables)),
        [compute_key(directory) for directory in directories if not directory.is_relative_to(task.path)],
        os.geteuid(),
        list(map(_get_root_fingerprint, plan.specs)),
    )


def _get_root_fingerprint(spec: SandboxSpec) -> list[object]:
    """Return values that change when a program is installed in or removed from the root."""
    if spec.is_container:
        return [spec.image]
    root = spec.root or Path("/")
    directories = _PROGRAM_DIRECTORIES if spec.root else _PROGRAM_DIRECTORIES[1:]
    return [root, *(path.stat().st_mtime_ns for name in directories if (path := root / name).exists())]


def _iter_missing_requirements(plan: Plan) -> Iterator[str]:
    if plan.lacks_network:
        is_partial = "allowlist" in plan.task.networks
        yield f"the network ({'which cannot be granted partially' if is_partial else '--set network=true allows it'})"
    if plan.lacks_image:
        yield "its own image (which --set root= replaces)"


async def _run_validation(plan: Plan) -> ValidationResult:
    task, missing = plan.task, list(_iter_missing_requirements(plan))
    trial, is_cacheable = await _find_verifier_access(plan)
    if (message := trial.error_message) is None:
        empty_trial = await Trial(trial.plan, with_solution=False).run() if task.has_solution else trial
        if not missing or empty_trial.reward < trial.reward:
            return ValidationResult(
                task=str(task.path),
                refusal=None,
                lowest_reward=min([0.0, *(result.rewards["reward"] for result in empty_trial.results)]),
                verifier_access=trial.plan.verifier_access,
                solution_results={
                    result.name: SolutionResult(result.rewards["reward"], result.reward_files)
                    for result in (trial.results if task.has_solution else ())
                },
                is_cacheable=is_cacheable and not (empty_trial.timed_out and _is_machine_overloaded()),
            )
        # The tests may pass because a program is missing.
        message = (
            f"doing nothing earns {empty_trial.reward:g}, as much as its own solution. "
            f"{empty_trial.test_output_summary}"
        )
    if plan.spec.has_entrypoint and not plan.spec.is_container:
        missing.append("its image's ENTRYPOINT (which runs only in a container)")
    return ValidationResult(
        task=str(task.path),
        refusal=f"{message}. It may need {', or '.join(missing)}" if missing else message,
        is_outage=trial.is_outage,
        is_cacheable=is_cacheable and not (trial.is_outage or trial.timed_out),
    )


async def _find_verifier_access(plan: Plan) -> tuple[Trial, bool]:
    """Return the trial with the least access at which the solution passes, or else the last one.

    Also return whether the result can be cached. It cannot if a failure may be due to the machine's load.
    """
    if not plan.task.has_solution and plan.spec.is_container:  # nothing shows what the tests need
        access = VerifierAccess(writable=True, keep_processes=_can_share_network(plan))
        plan = replace(plan, verifier_access=access)
    trial = await Trial(plan, with_solution=plan.task.has_solution).run()
    is_cacheable, fallbacks = True, _iter_fallback_access(trial)
    while trial.error_message is not None:
        is_cacheable = is_cacheable and not _is_machine_overloaded()
        if (fallback := next(fallbacks, None)) is None:
            break
        trial = await Trial(replace(plan, verifier_access=fallback), with_solution=True).run()
    return trial, is_cacheable


def _iter_fallback_access(failed_trial: Trial) -> Iterator[VerifierAccess]:
    plan = failed_trial.plan
    has_shared_verifier = len(plan.verifier_specs) < len(plan.task.steps)
    if not (plan.task.has_solution and has_shared_verifier and failed_trial.results):
        return
    has_server = failed_trial.has_background_processes or (plan.spec.is_container and plan.spec.has_entrypoint)
    keep_processes = has_server and _can_share_network(plan)
    if keep_processes:
        yield VerifierAccess(keep_processes=True)
    yield VerifierAccess(writable=True, keep_processes=keep_processes)
    if has_server or plan.spec.is_container:
        yield VerifierAccess(in_place=True)


def _can_share_network(plan: Plan) -> bool:
    """gVisor gives each container a network stack of its own."""
    return "runsc" not in (plan.settings.runtime or "")


def _is_machine_overloaded() -> bool:
    """Return whether more than two processes per core are runnable, which can trip a test's own timeouts."""
    try:
        runnable_count = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    except OSError:
        return False
    return runnable_count > 2 * (os.process_cpu_count() or 1)
