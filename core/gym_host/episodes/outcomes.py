"""An episode's outcome: a result that contains a grade, or a failure. A failure is never a reward of 0."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Self, SupportsFloat

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from gym_host.episodes.large_json import JsonDocument
from gym_host.errors import EpisodeError, suggest
from gym_host.failures import Cause, Failure, Stage, classify_error, read_failure
from gym_host.serialization import decode_trusted, encode

FORMAT_VERSION = 1
"""The version of a rollout's layout."""

HOST_FIELDS = frozenset(
    {"responses_create_params", "response", "tool_calls", "turns", "stop_reason", "ng_agent_observations"}
    | {"format_version", "environment", "task_id", "rollout_index", "task", "failure", "run"}
)


class Grade(BaseModel):
    """What `run()` returns. Further fields go into the result beside the reward."""

    model_config = ConfigDict(extra="allow")

    reward: FiniteFloat
    mask_sample: bool = Field(default=False, description="Whether training and means should exclude this episode.")

    @classmethod
    def from_scores(
        cls, scores: Mapping[str, float], weights: Mapping[str, float] | None = None, **fields: Any
    ) -> Self:
        """Return a grade that stores `scores`, and their weighted mean as its reward. The default weight is 1."""
        values, explicit_weights = (
            _to_finite_floats(scores, "score"),
            _to_finite_floats({} if weights is None else weights, "weight"),
        )
        if not values:
            raise ValueError("from_scores() needs at least one score.")
        if "reward" in fields:
            raise ValueError("from_scores() computes the reward, so do not pass one.")
        for name, weight in explicit_weights.items():
            if name not in values:
                raise ValueError(f"the weight {name!r} names no score; {suggest(name, values)}")
            if weight < 0:
                raise ValueError(f"the weight {name!r} is negative; for a penalty, make the score negative.")
        exact_weights = {
            name: Fraction(explicit_weights.get(name, 1)) for name in values
        }  # exact, so full scores give exactly 1
        if not any(exact_weights.values()):
            raise ValueError("every weight is 0; give at least one score a positive weight.")
        reward = sum(exact_weight * Fraction(values[name]) for name, exact_weight in exact_weights.items()) / sum(
            exact_weights.values()
        )
        return cls(**{"reward": float(reward), "scores": values, **fields})


def _to_finite_floats(numbers: Mapping[str, float], noun: str) -> dict[str, float]:
    if not isinstance(numbers, Mapping) or not all(isinstance(name, str) for name in numbers):
        raise ValueError(f"from_scores() takes the {noun}s as a dict from names to numbers.")
    floats = {}
    for name, value in numbers.items():
        with suppress(TypeError, ValueError, OverflowError):
            if isinstance(value, SupportsFloat) and math.isfinite(value):
                floats[name] = float(value)
                continue
        description = value if isinstance(value, float) else f"this {type(value).__name__}"
        raise ValueError(f"the {noun} {name!r} must be a finite number or a bool, not {description}.")
    return floats


@dataclass(frozen=True, slots=True)
class Outcome:
    """Exactly one of a result and a failure.

    `result` and `partial` are read-only and share data with the episode. The transcript and the calls of a large
    record are `LazyList`s. The methods work for any size, and never hold an encoded copy of a large record.
    """

    result: dict[str, Any] | None = None
    failure: dict[str, Any] | None = None
    cause: Cause | None = None
    """The failure's cause. It is not in `failure`, since NeMo Gym's wire format allows no extra fields there."""
    partial: dict[str, Any] | None = None
    """The transcript and calls of a failed episode. `None` if its agent had not started."""
    streamed_size: int = 0
    """The approximate size in bytes of a record that must be streamed, or 0 for a small one."""
    _encoded_result: bytes | None = field(default=None, init=False, repr=False, compare=False)

    @classmethod
    def from_result(cls, result: dict[str, Any], streamed_size: int = 0) -> Self:
        """Encode a small result now, for `to_document()` to reuse. Raises `ValueError` if it is not JSON."""
        outcome = cls(result, streamed_size=streamed_size)
        if not streamed_size:
            object.__setattr__(outcome, "_encoded_result", encode(result))
        return outcome

    @classmethod
    def from_failure(cls, failure: Failure, partial: dict[str, Any] | None = None) -> Self:
        return cls(None, failure.to_dict(include_cause=False), failure.cause, partial)

    def get_failure(self) -> Failure | None:
        """Return the typed failure, with its cause, or `None` if the episode has a result."""
        return None if self.failure is None else read_failure({**self.failure, "cause": self.cause})

    def to_response_fields(self) -> dict[str, Any]:
        """Return `{"result": ...}` or `{"failure": ...}`."""
        return {"failure": self.failure} if self.result is None else {"result": self.result}

    def to_document(self, fields: dict[str, Any]) -> JsonDocument:
        """Return an immutable document of `fields`, which may contain this outcome's record or any part of it."""
        if self.streamed_size:
            return JsonDocument(fields, self.streamed_size)
        if self._encoded_result is None or fields.get("result") is not self.result:
            return JsonDocument(encode(fields))
        envelope = {name: value for name, value in fields.items() if name != "result"}
        prefix = encode({**envelope, "result": None}).removesuffix(b"null}")
        return JsonDocument(b"".join((prefix, self._encoded_result, b"}")))

    def encode_rollout(self, rollout: dict[str, Any]) -> bytes:
        """Encode `rollout`, which `build_rollout()` made from this outcome. An encoded result is reused."""
        if self._encoded_result is None or self.result is None:
            return encode(rollout)
        other_fields = {name: value for name, value in rollout.items() if name not in self.result}
        return b"%b,%b" % (encode(other_fields)[:-1], self._encoded_result[1:])

    def to_dict(self) -> dict[str, Any]:
        """Return a deep copy of `result`, `failure`, `cause` and `partial`, in plain dicts and lists."""
        return self._to_own_document().to_dict()

    def iter_json(self) -> Iterator[bytes]:
        """Yield the JSON of `to_dict()` in chunks."""
        return self._to_own_document().iter_json()

    def materialize(self) -> Self:
        """Return an equal outcome without `LazyList`s, whose `tool_calls` the caller may modify."""
        return replace(self, **(self.to_dict() if self.streamed_size else {}))

    def map_record(self, function: Callable[[Any], Any]) -> Self:
        """Apply a recursive function on JSON values to a materialized record: to a large one element by element."""

        def apply(value: Any) -> Any:
            if self.streamed_size and isinstance(value, dict):
                return {function(name): apply(item) for name, item in value.items()}
            return list(map(function, value)) if self.streamed_size and isinstance(value, list) else function(value)

        return replace(self, result=self.result and apply(self.result), partial=self.partial and apply(self.partial))

    def _to_own_document(self) -> JsonDocument:
        fields = {"failure": self.failure, "cause": self.cause, "partial": self.partial, "result": self.result}
        return self.to_document(fields)


def build_failure_outcome(error: BaseException, stage: Stage, partial: dict[str, Any] | None = None) -> Outcome:
    """Return the outcome of an episode that `error` ended."""
    return Outcome.from_failure(classify_error(error, stage), partial)


def serialize_grade(grade: object) -> dict[str, Any]:
    """Return the fields of `grade`. Raises `EpisodeError` unless it is a `Grade` that can be stored as JSON."""
    try:
        if not isinstance(grade, Grade):
            raise ValueError(f"run() must return a Grade, not {type(grade).__name__}")
        fields = grade.model_dump(by_alias=True)
        if reserved := HOST_FIELDS.intersection(fields):
            raise ValueError(f"the host writes the field {min(reserved)!r} itself, so rename the grade's")
        stored = {name: _to_json_value(name, value) for name, value in fields.items()}
        if type(stored.get("reward")) not in (int, float) or abs(stored["reward"]) > sys.float_info.max:
            raise ValueError("its reward is not a number")
        stored["mask_sample"] = bool(stored.get("mask_sample"))
    except ValueError as error:
        raise EpisodeError(f"invalid grade: {error}", kind="invalid_grade", terminal=True) from None
    return stored


def _to_json_value(name: str, value: Any) -> Any:
    try:
        if value is None or type(value) is bool or (type(value) is float and math.isfinite(value)):
            return value
        return decode_trusted(encode(value, nan_as_null=name != "reward"))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def build_rollout(environment: str, task: dict[str, Any], rollout_index: int, outcome: Outcome) -> dict[str, Any]:
    """Return one line of a rollouts file. `task` is the task's row."""
    failure = {**(outcome.failure or {}), "cause": outcome.cause}
    return {
        "format_version": FORMAT_VERSION,
        "environment": environment,
        "task_id": task["task_id"],
        "rollout_index": rollout_index,
        "task": task,
        **(outcome.result or {"failure": failure, **(outcome.partial or {})}),
    }
