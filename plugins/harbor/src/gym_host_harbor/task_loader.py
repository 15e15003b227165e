"""Discovers and loads task directories."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gym_host import ConfigurationError
from gym_host_harbor.config import (
    Artifact,
    CollectCommand,
    Environment,
    Healthcheck,
    NetworkMode,
    StepConfig,
    TaskConfig,
    parse_config,
)
from gym_host_harbor.errors import TaskRefusedError

_DEFAULT_VERIFIER_TIMEOUT = 600
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*(?:[ \t]*\n)*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class EnvironmentDefinition:
    """The agent's environment, or that of a separate verifier."""

    config: Environment
    context: Path
    has_tests: bool = False
    """Whether the image contains /tests."""

    @property
    def dockerfile(self) -> Path | None:
        return path if (path := self.context / "Dockerfile").is_file() else None

    @property
    def has_image(self) -> bool:
        return bool(self.dockerfile or self.config.docker_image)


@dataclass(frozen=True, slots=True)
class Step:
    """One step of a task. A task without `[[steps]]` has a single step with an empty name."""

    name: str
    instruction: str
    tests: list[Path]
    """The directories that are merged into /tests. Later ones take precedence."""
    solution: Path | None
    files: Path | None
    """The directory that is copied into the working directory before the step. It may contain a `setup.sh`."""
    agent_timeout: float | None
    verifier_timeout: float
    verifier_env: dict[str, str]
    min_rewards: dict[str, float]
    healthcheck: Healthcheck | None
    agent_network: NetworkMode
    verifier_network: NetworkMode
    agent_user: str | None
    verifier_user: str | None
    verifier_environment: EnvironmentDefinition | None
    """Set if the tests run in an environment of their own, which gets only the artifacts."""
    collect_commands: list[CollectCommand]
    artifacts: list[Artifact]

    @property
    def test_script(self) -> Path:
        return next(script for directory in reversed(self.tests) if (script := directory / "test.sh").is_file())


@dataclass(frozen=True, slots=True)
class HarborTask:
    path: Path
    config: TaskConfig
    steps: list[Step]

    @property
    def environment(self) -> EnvironmentDefinition:
        return EnvironmentDefinition(self.config.environment, self.path / "environment")

    @property
    def environments(self) -> list[EnvironmentDefinition]:
        return [self.environment, *(step.verifier_environment for step in self.steps if step.verifier_environment)]

    @property
    def has_image(self) -> bool:
        return any(environment.has_image for environment in self.environments)

    @property
    def has_solution(self) -> bool:
        return all(step.solution for step in self.steps)

    @property
    def networks(self) -> set[NetworkMode]:
        return {mode for step in self.steps for mode in (step.agent_network, step.verifier_network)}

    @property
    def private_directories(self) -> list[Path]:
        """The test and solution directories, which the agent must not see."""
        directories = (directory for step in self.steps for directory in (*step.tests, step.solution) if directory)
        return sorted({directory.resolve() for directory in directories})


def find_tasks(directory: Path) -> dict[str, Path]:
    """Return task directories by ID: the path relative to `directory`, or its name if it is itself a task."""
    try:
        names = {path: path.relative_to(directory).as_posix() for path in _iter_task_directories(directory, ())}
    except OSError as error:
        raise ConfigurationError(f"{error.filename}, in tasks_dir, cannot be read: {error.strerror}.") from None
    return {_escape_filename(directory.name if name == "." else name): path for path, name in names.items()}


def _escape_filename(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _iter_task_directories(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    has_instruction = any((directory / name).exists() for name in ("instruction.md", "task.yaml"))
    if (directory / "task.toml").exists() or (has_instruction and (directory / "tests").is_dir()):
        yield directory
    elif (real_path := directory.resolve()) not in ancestors:
        for path in sorted(directory.iterdir()):
            if path.is_dir() and not path.name.startswith((".", "__MACOSX", "lost+found")):
                yield from _iter_task_directories(path, (*ancestors, real_path))


def read_task(path: Path) -> HarborTask:
    if (path / "task.yaml").exists() and not (path / "task.toml").exists():
        raise TaskRefusedError(
            "it is in Terminal-Bench 1's format, with a task.yaml; convert it with `harbor task migrate`"
        )
    config = parse_config(read_text(path, "task.toml"))
    with refuse_if_unreadable(path):
        steps = [_read_step(path, config, step) for step in config.steps]
        return HarborTask(path, config, steps or [_read_step(path, config, None)])


@contextmanager
def refuse_if_unreadable(task: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        if not (path := Path(str(error.filename))).is_relative_to(task):
            raise
        raise TaskRefusedError(f"its {str(path.relative_to(task))!r} cannot be read: {error.strerror}") from None


def check_symlinks(task: HarborTask) -> None:
    """Refuse relative symlinks that leave a copied directory: they would dangle, or point to an agent's file."""
    directories = {directory for step in task.steps for directory in (*step.tests, step.files) if directory}
    for directory in sorted(directories if task.environment.dockerfile else {*directories, task.environment.context}):
        for path in sorted(directory.rglob("*")):
            is_relative = path.is_symlink() and not path.readlink().is_absolute() and path.exists()
            if is_relative and path != directory / "test.sh" and not path.resolve().is_relative_to(directory.resolve()):
                name = str(path.relative_to(task.path))
                raise TaskRefusedError(
                    f"its {name!r} is a symlink that points outside its directory; copy the task with `cp -rL`"
                )


def read_text(directory: Path, name: str) -> str:
    try:
        text = (directory / name).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TaskRefusedError(f"its {name} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise TaskRefusedError(f"its {name} is not UTF-8 text; save it as UTF-8")
    return text


def read_script(path: Path) -> bytes:
    """Read a script, removing a BOM and CRLF line endings, and adding a shebang if it has none."""
    script = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    if script.partition(b"\n")[0].endswith(b"\r"):
        script = script.replace(b"\r\n", b"\n")
    return script if script.startswith(b"#!") else b"#!/bin/bash\n" + script


def _read_step(path: Path, config: TaskConfig, step: StepConfig | None) -> Step:
    prefix = f"steps/{step.name}/" if step else ""
    step_directory, step_config = path / prefix, step or StepConfig(name="-")
    instruction = _CANARY.sub("", read_text(path, f"{prefix}instruction.md"))
    if not instruction.strip():
        raise TaskRefusedError(f"its {prefix}instruction.md is empty")
    tests = [directory for directory in dict.fromkeys((path / "tests", step_directory / "tests")) if directory.is_dir()]
    verifier_environment = _find_verifier_environment(path, step_directory, config, step_config)
    has_script = any((directory / "test.sh").is_file() for directory in tests)
    if not (has_script or (verifier_environment and verifier_environment.has_tests)):
        raise TaskRefusedError(f"it has no {prefix}tests/test.sh")
    solution = step_directory / "solution" if (step_directory / "solution").is_dir() else path / "solution"
    min_reward, default_network = step_config.min_reward, config.environment.network
    return Step(
        name=step.name if step else "",
        instruction=instruction,
        tests=tests,
        solution=solution if (solution / "solve.sh").is_file() else None,
        files=step_directory / "workdir" if step and (step_directory / "workdir").is_dir() else None,
        agent_timeout=step_config.agent.timeout_sec or config.agent.timeout_sec,
        verifier_timeout=step_config.verifier.timeout_sec or config.verifier.timeout_sec or _DEFAULT_VERIFIER_TIMEOUT,
        verifier_env=config.verifier.env | step_config.verifier.env,
        min_rewards=min_reward
        if isinstance(min_reward, dict)
        else {}
        if min_reward is None
        else {"reward": min_reward},
        healthcheck=step_config.healthcheck,
        agent_network=step_config.agent.network_mode or config.agent.network_mode or default_network,
        verifier_network=step_config.verifier.network_mode
        or config.verifier.network_mode
        or (verifier_environment.config.network if verifier_environment else default_network),
        agent_user=step_config.agent.user or config.agent.user,
        verifier_user=step_config.verifier.user or config.verifier.user,
        verifier_environment=verifier_environment,
        collect_commands=config.verifier.collect + step_config.verifier.collect,
        artifacts=config.artifacts + step_config.artifacts,
    )


def _find_verifier_environment(
    path: Path, step_directory: Path, config: TaskConfig, step: StepConfig
) -> EnvironmentDefinition | None:
    """As in Harbor, the step's image precedes the task's, and the default is a fresh copy of the agent's."""
    if (step.verifier.mode or config.verifier.mode) != "separate":
        return None
    table = step.verifier.environment or config.verifier.environment or config.environment
    candidates = [(step.verifier.environment, step_directory / "tests")] if step_directory != path else []
    for candidate, directory in [*candidates, (config.verifier.environment, path / "tests")]:
        image = candidate.docker_image if candidate else None
        if image or any((directory / name).is_file() for name in ("Dockerfile", "docker-compose.yaml")):
            return EnvironmentDefinition(table.model_copy(update={"docker_image": image}), directory, has_tests=True)
    image = config.environment.docker_image
    return EnvironmentDefinition(table.model_copy(update={"docker_image": image}), path / "environment")
