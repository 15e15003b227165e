"""Loads a task and indexes its samples."""

import hashlib
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Never
from unittest.mock import patch

import numpy
from inspect_ai import Task
from inspect_ai._eval.loader import load_tasks
from inspect_ai._util.registry import registry_params
from inspect_ai.dataset import Sample

from gym_host import ConfigurationError
from gym_host_inspect.errors import NetworkBlockedError, UnsupportedTaskError, describe_error, to_refusal
from gym_host_inspect.models import ModelCall, get_default_model, model_handler, patch_get_model
from gym_host_inspect.network import set_network_access, use_hugging_face_cache
from gym_host_inspect.settings import InspectSettings

_loading_lock = threading.Lock()
"""Loading changes the working directory, `sys.stdout` and the global random number generators."""


@dataclass(frozen=True, slots=True)
class LoadedTask:
    settings: InspectSettings
    task: Task
    samples: dict[str, Sample]
    """The samples by id, in the dataset's order."""
    files: list[Path]
    """The task's source file and its dataset's file, where it has them."""


def load_task(settings: InspectSettings) -> LoadedTask:
    """Load the task that `settings` names, or raise `ConfigurationError`. Call it in a thread with its own context."""
    patch_get_model()
    model_handler.set(_reject_model_call)
    try:
        with _isolate_loading(settings.allow_network):
            get_default_model()  # the first model imports Inspect's extensions, which would block the event loop
            task = _create_task(settings)
            samples = _index_samples(task, skip_sandbox_samples=settings.skip_sandbox_samples)
    except (Exception, NetworkBlockedError, SystemExit, BaseExceptionGroup) as error:
        fallback = ConfigurationError(f"the Inspect task {settings.task!r} failed to load: {describe_error(error)}")
        raise to_refusal(settings.task, error) or fallback from error
    paths = (Path(settings.task.partition("@")[0]), Path(task.dataset.location or ""))
    return LoadedTask(settings, task, samples, [path.resolve() for path in paths if path.is_file()])


def compute_input_digest(sample: Sample) -> str:
    text = sample.input if isinstance(sample.input, str) else "\n".join(message.text for message in sample.input)
    return hashlib.sha256("\n".join([text, *(sample.choices or ())]).encode(errors="replace")).hexdigest()[:16]


@contextmanager
def _isolate_loading(allow_network: bool) -> Iterator[None]:
    with (
        _loading_lock,
        redirect_stdout(sys.stderr),
        set_network_access(allow_network),
        nullcontext() if allow_network else use_hugging_face_cache(),
        _seed_generators(),
    ):
        yield


class _DerivedRandom(random.Random):
    """Takes a missing seed from the global generator, not from the operating system."""

    def __init__(self, x: Any = None) -> None:
        super().__init__(random.getrandbits(64) if x is None else x)


@contextmanager
def _seed_generators() -> Iterator[None]:
    """Give a shuffled dataset the same order, ids and choices in every worker and run.

    `Dataset.shuffle` uses `random`, `shuffle_choices` a new `Random`, and `hf_dataset` NumPy's global generator.
    """
    random_state, numpy_state = random.getstate(), numpy.random.get_state()
    random.seed(0)
    numpy.random.seed(0)
    try:
        with patch.object(random, "Random", _DerivedRandom):
            yield
    finally:
        random.setstate(random_state)
        numpy.random.set_state(numpy_state)


def _create_task(settings: InspectSettings) -> Task:
    tasks = load_tasks([settings.task], settings.task_args)
    if not tasks:
        raise UnsupportedTaskError("was not found; give FILE.py@NAME, or PACKAGE/NAME of an installed package")
    if len(tasks) > 1:
        raise UnsupportedTaskError(f"names {len(tasks)} tasks; choose one, as in FILE.py@{tasks[0].name}")
    task = tasks[0]
    if unknown_names := settings.task_args.keys() - registry_params(task).keys():
        raise UnsupportedTaskError(f"has no argument {min(unknown_names)!r}; remove it from task_args")
    if task.sample_source is not None:
        raise UnsupportedTaskError("generates its samples while it runs, so they cannot be listed as tasks")
    if task.sentinel is not None:
        raise UnsupportedTaskError("has a sentinel, which may change the agent's output")
    return task


def _index_samples(task: Task, *, skip_sandbox_samples: bool) -> dict[str, Sample]:
    samples: dict[str, Sample] = {}
    sandbox_types = []
    for number, sample in enumerate(task.dataset, 1):
        sample.id = number if sample.id is None else sample.id
        if sandbox := sample.sandbox or task.sandbox:
            sandbox_types.append(sandbox.type)
        elif samples.setdefault(str(sample.id), sample) is not sample:
            raise UnsupportedTaskError(f"has several samples with the id {sample.id!r}")
    if sandbox_types and not (samples and skip_sandbox_samples):
        raise UnsupportedTaskError(
            f"needs a {sandbox_types[0]} sandbox for {len(sandbox_types)} of its {len(task.dataset)} samples, and this "
            f"plugin starts none{'; give --set skip_sandbox_samples=true to play the others' if samples else ''}"
        )
    return samples


async def _reject_model_call(call: ModelCall) -> Never:
    raise UnsupportedTaskError("calls a model while it loads")
