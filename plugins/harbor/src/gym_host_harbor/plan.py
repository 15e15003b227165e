"""A task combined with the operator's settings."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from gym_host import Cleanup
from gym_host_harbor.config import NetworkMode
from gym_host_harbor.dockerfile import parse_dockerfile
from gym_host_harbor.images import load_container_spec, load_root_spec
from gym_host_harbor.requirements import check_user, resolve_variables
from gym_host_harbor.rewards import SolutionResult
from gym_host_harbor.sandbox_spec import BUBBLEWRAP, DOCKER, CopyAction, SandboxSpec
from gym_host_harbor.settings import HarborSettings
from gym_host_harbor.task_loader import EnvironmentDefinition, HarborTask, Step, read_text
from gym_host_sandbox import Sandbox, open_sandbox

_MIB = 1 << 20
_DEFAULT_MEMORY_MB, _DEFAULT_STORAGE_MB, _DEFAULT_CONTAINER_STORAGE_MB = 2048, 1024, 10240
_MAX_PROCESSES = 4096
"""Harbor sets no limit, so this one only stops a fork bomb."""
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True, slots=True)
class VerifierAccess:
    """What a task's tests need beyond a copy of the agent's files. The fields are arguments of `Sandbox.verify()`."""

    writable: bool = False
    keep_processes: bool = False
    in_place: bool = False


@dataclass(frozen=True, slots=True)
class Plan:
    task: HarborTask
    settings: HarborSettings
    spec: SandboxSpec
    verifier_specs: dict[str, SandboxSpec]
    """By step name, for the steps with a separate verifier."""
    verifier_access: VerifierAccess = field(default_factory=VerifierAccess)
    fallback_reward: float = 0.0
    """The reward of a step whose tests produced none. It is negative only if taking no action earns less than 0."""
    solution_results: dict[str, SolutionResult] = field(default_factory=dict)
    """By step name. Empty until the task is validated, or if it has no solution."""

    @property
    def specs(self) -> list[SandboxSpec]:
        return [self.spec, *self.verifier_specs.values()]

    @property
    def has_network(self) -> bool:
        """Whether the agent or the tests have a network in some step."""
        return any(map(self.is_network_enabled, self.task.networks))

    @property
    def starts_with_network(self) -> bool:
        """A container that starts without a network must restart to get one, which would kill the agent's servers."""
        return self.has_network or self.is_network_enabled(self.task.config.environment.network)

    @property
    def lacks_network(self) -> bool:
        return any(mode != "no-network" and not self.is_network_enabled(mode) for mode in self.task.networks)

    @property
    def lacks_image(self) -> bool:
        return self.task.has_image and self.settings.root is not None

    def is_network_enabled(self, mode: NetworkMode) -> bool:
        """A sandbox cannot filter by host, so `allowlist` gets no network."""
        is_allowed = self.spec.is_container if self.settings.network is None else self.settings.network
        return is_allowed and mode == "public"

    def get_agent_timeout(self, step: Step) -> float | None:
        return step.agent_timeout and step.agent_timeout * self.settings.agent_timeout_multiplier

    def resolve_env(self, env: dict[str, str]) -> dict[str, str]:
        return resolve_variables(env, self.settings.pass_env)

    async def open_agent_sandbox(self, cleanup: Cleanup) -> Sandbox:
        user = self.task.steps[0].agent_user
        return await self._open_sandbox(cleanup, self.task.environment, self.spec, user, self.starts_with_network)

    async def open_verifier_sandbox(self, cleanup: Cleanup, step: Step) -> Sandbox:
        assert step.verifier_environment is not None
        spec, has_network = self.verifier_specs[step.name], self.is_network_enabled(step.verifier_network)
        return await self._open_sandbox(cleanup, step.verifier_environment, spec, None, has_network)

    async def _open_sandbox(
        self,
        cleanup: Cleanup,
        environment: EnvironmentDefinition,
        spec: SandboxSpec,
        user: str | None,
        has_network: bool,
    ) -> Sandbox:
        config, is_container = environment.config, spec.is_container
        storage_mb = config.storage_mb or (_DEFAULT_CONTAINER_STORAGE_MB if is_container else _DEFAULT_STORAGE_MB)
        return await open_sandbox(
            cleanup,
            backend=spec.backend,
            image=spec.image,
            build=spec.build,
            root=spec.root,
            workdir=config.workdir or spec.workdir,
            env=filter_shell_variables(spec.env) | self.resolve_env(config.env),
            user=user if is_container else None,
            network=has_network,
            runtime=self.settings.runtime if is_container else None,
            cpus=min(config.cpus, os.cpu_count() or 1) if is_container and config.cpus else None,
            memory=(config.memory_mb or _DEFAULT_MEMORY_MB) * _MIB,
            processes=_MAX_PROCESSES,
            disk=min(storage_mb, self.settings.max_storage_mb or storage_mb) * _MIB,
        )


def filter_shell_variables(variables: dict[str, str]) -> dict[str, str]:
    """Drop the names that are not shell identifiers, such as an image's `a.b`."""
    return {name: value for name, value in variables.items() if _SHELL_NAME.fullmatch(name)}


async def make_plan(task: HarborTask, settings: HarborSettings) -> Plan:
    """Create the task's plan, building its images if necessary."""
    spec, verifier_specs = await _load_spec(task.environment, settings), {}
    for step in task.steps:
        if step.verifier_environment is not None:
            verifier_specs[step.name] = await _load_spec(step.verifier_environment, settings)
        if not spec.is_container:
            for user in (step.agent_user, *(command.user for command in step.collect_commands)):
                check_user(user)
        if not verifier_specs.get(step.name, spec).is_container:
            check_user(step.verifier_user)
    return Plan(task, settings, spec, verifier_specs)


async def _load_spec(environment: EnvironmentDefinition, settings: HarborSettings) -> SandboxSpec:
    backend = settings.backend or BUBBLEWRAP
    if not environment.has_image:
        spec = SandboxSpec(backend=BUBBLEWRAP if backend == DOCKER else backend)
    elif backend != BUBBLEWRAP:
        spec = await load_container_spec(environment, settings, backend)
    elif settings.root is None:
        spec = await load_root_spec(environment, settings)
    elif environment.dockerfile:
        text = read_text(environment.context.parent, f"{environment.context.name}/Dockerfile")
        spec = parse_dockerfile(text, environment.context, with_actions=settings.run_dockerfile)
    else:
        spec = SandboxSpec()
    if settings.root not in (None, Path("/")):
        spec.root = settings.root
    if not (environment.dockerfile or environment.has_tests) and environment.context.is_dir():
        spec.actions.append(CopyAction(environment.context, "."))
    return spec
