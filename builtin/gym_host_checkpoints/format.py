"""The stored form of a checkpoint. Later releases must still open every version that a release has written."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from gym_host.episodes.history import Event
from gym_host.episodes.tasks import EpisodeId
from gym_host.errors import HostError, describe_invalid
from gym_host.models.chat import to_items
from gym_host.models.items import Item
from gym_host.serialization import encode
from gym_host.tools.records import CallStatus
from gym_host.tools.specs import Ends

FORMAT_VERSION = 1

_MAX_STEP = 1_000_000
_DIGEST_SUBJECTS = {"sources": "its source", "data_files": "a data file"}


def _check_items(items: list[Item]) -> list[Item]:
    to_items(items, "user")
    return items


type _Items = Annotated[list[Item], AfterValidator(_check_items)]


class _ItemsEvent(TypedDict):
    """The `input` that starts a turn, the `output` of one step, the `results` of its calls, or a `simulated` reply."""

    type: Literal["input", "output", "results", "simulated"]
    items: _Items
    is_step: NotRequired[bool]
    """False for the later outputs of a turn that counted as one step."""


class _CallEvent(TypedDict):
    type: Literal["call"]
    name: str
    arguments: str
    status: CallStatus
    output: Any
    is_error: bool
    has_images: NotRequired[bool]
    ends: NotRequired[Ends]


class _StopEvent(TypedDict):
    type: Literal["stop"]
    reason: str


class _EndEvent(TypedDict):
    """The last turn has ended, so that only grading is left."""

    type: Literal["end"]


class _ToolsetEvent(TypedDict):
    """A `snapshot` of the toolset that serves `tool`, or an `access` to its state by other code."""

    type: Literal["snapshot", "access"]
    tool: str
    state: NotRequired[Any]
    data: NotRequired[str]
    """A snapshot that is bytes, in base64."""
    random_state: NotRequired[tuple[list[int], float | None]]
    step_rewards: NotRequired[list[tuple[Annotated[int, Field(ge=0, le=_MAX_STEP)], float]]]


class _ModelError(TypedDict):
    reason: str
    kind: str
    terminal: bool


class _ReplyEvent(TypedDict):
    type: Literal["reply"]
    key: str
    response: NotRequired[Item]
    error: NotRequired[_ModelError]


class _TotalsEvent(TypedDict):
    """What no other event records. The last one applies."""

    type: Literal["totals"]
    unknown_tools: list[str]
    is_full: bool
    role_usage: dict[str, Item]
    step_reward: NotRequired[tuple[float | None, float]]
    """That of the caller's current state, and what has been added for its next state."""


type _AnyEvent = Annotated[
    _ItemsEvent | _CallEvent | _StopEvent | _EndEvent | _ToolsetEvent | _ReplyEvent | _TotalsEvent,
    Field(discriminator="type"),
]


class Header(BaseModel):
    """What starts an episode again."""

    model_config = ConfigDict(defer_build=True)

    environment: str
    environment_version: dict[str, Any]
    taskset: str | None = None
    task_id: str
    task: dict[str, Any] | None
    """`None` stands for the host's task with `task_id`."""
    episode_id: EpisodeId | None
    random_seed: int
    system_prompt: str | None = None


class _Checkpoint(Header):
    events: list[_AnyEvent] = Field(fail_fast=True)


def serialize_checkpoint(header: Header, events: list[Event]) -> dict[str, Any]:
    """Return a checkpoint that shares no object with its arguments."""
    data = encode({"format_version": FORMAT_VERSION, **header.model_dump(), "events": events})
    return {**json.loads(data), "checksum": _compute_checksum(data)}


def parse_checkpoint(value: object) -> tuple[Header, list[Event]]:
    """Raises `HostError` unless `value` is an unmodified checkpoint of a known format."""
    if not isinstance(value, dict) or "format_version" not in value or "checksum" not in value:
        raise HostError(422, "This is not a checkpoint; episode.checkpoint() and make_checkpoint() return one.")
    if (version := value["format_version"]) != FORMAT_VERSION:
        reason = f"has format_version {str(version)[:20]}, and this release reads only {FORMAT_VERSION}"
        raise HostError(422, f"The checkpoint {reason}.")
    if value["checksum"] != _compute_checksum(encode({key: item for key, item in value.items() if key != "checksum"})):
        raise HostError(422, "The checkpoint is corrupt: its checksum does not match its content.")
    try:
        checkpoint = _Checkpoint.model_validate(value)
    except ValidationError as error:
        raise HostError(422, f"The checkpoint is corrupt: {describe_invalid(error)}.") from None
    return Header(**{name: getattr(checkpoint, name) for name in Header.model_fields}), list(
        map(dict, checkpoint.events)
    )


def extract_environment_version(setup: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a rollout's `run.setup` that identifies an environment: digests and plugin settings."""
    return {
        **{key: sorted(setup.get(key, {}).values()) for key in _DIGEST_SUBJECTS if "sources" in setup},
        **{key: value for key, value in setup.items() if "." in key},
    }


def describe_version_change(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Name the first difference. A key that only one version has belongs to another release of the host."""
    key = next((key for key, value in current.items() if recorded.get(key, value) != value), None)
    return key and f"{_DIGEST_SUBJECTS.get(key, f'the setting {key}')} has changed"


def _compute_checksum(data: bytes) -> str:
    """Hash JSON so that neither key order nor the form of a number matters: other languages change both."""
    canonical = json.dumps(json.loads(data, parse_int=float), sort_keys=True)
    return f"sha256:{hashlib.sha256(canonical.encode()).hexdigest()[:32]}"
