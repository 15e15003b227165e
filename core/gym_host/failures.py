"""The failure model: what caused an episode to fail, whether it is retried, and whether it counts in the floor.

Code that detects an error only gives it a `kind` and a `terminal` flag. Everything that follows from them is decided
here. `classify_error` makes a `Failure` from an exception, and `read_failure` makes one from its JSON form.
"""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gym_host.connection_errors import is_connection_error
from gym_host.errors import ConfigurationError, EpisodeError, describe, unwrap_error
from gym_host.serialization import encode_text

Cause = Literal["outage", "neighbour", "operator", "unknown"]
"""
- `outage`: a retryable failure.
- `neighbour`: another episode caused it. A retryable failure that does not count in the floor.
- `operator`: the run stops, and the same command resumes it.
- `unknown`: any other failure.

An error that the agent caused is no failure: `get_stop_reason` detects it, and `run()` grades the episode.
"""

Stage = Literal["admission", "seed", "agent", "verification", "cleanup"]

Stop = (
    bool
    | Literal["max_steps", "max_output_tokens", "context_length_exceeded", "content_filter", "malformed_function_call"]
)
"""Whether a caller stops the agent, or with which `stop_reason`."""

_STAGES = get_args(Stage)
_CAUSES = get_args(Cause)
_MAX_REASON_LENGTH = 2000  # NeMo Gym rejects a longer `failure_reason`

_AGENT_KINDS = ("context_length_exceeded", "content_filter", "max_output_tokens", "malformed_function_call")
"""Stop reasons for the agent's own model. For a judge or a simulated user they are failures."""
_UNREACHABLE_KINDS = ("model_unreachable", "agent_unreachable", "resources_unreachable", "host_unreachable")
_KINDS_BY_CAUSE: dict[Cause, tuple[str, ...]] = {
    "outage": (*_UNREACHABLE_KINDS, "unavailable"),
    "neighbour": ("starved",),
    "operator": (
        *("model_auth", "model_not_found", "model_quota", "model_settings", "model_token_ids", "model_down"),
        *("agent_auth", "resources_auth", "host_auth", "no_agent", "no_reference"),
    ),
    "unknown": (
        *("environment_error", "agent_error", "model_timeout", "tool_timeout", "idle_timeout", "episode_timeout"),
        *("turn_timeout", "cancelled", "shutdown", "worker_crashed", *_AGENT_KINDS),
    ),
}
_CAUSE_BY_KIND = {kind: cause for cause, kinds in _KINDS_BY_CAUSE.items() for kind in kinds}


class Failure(BaseModel):
    """Why an episode has no grade. Unless it is `terminal`, another attempt may succeed."""

    model_config = ConfigDict(extra="allow")

    failure_reason: str
    terminal: bool
    stage: Stage | None = None
    failure_kind: str | None = Field(default=None, description="Such as `cancelled` or `environment_error`.")
    cause: Cause = Field(default="unknown", description="What caused it. `/run` gives it only with `failure_details`.")
    """`outage`, `neighbour`, `operator` or `unknown`. If it is omitted, `failure_kind` and `terminal` determine it."""

    @model_validator(mode="before")
    @classmethod
    def _fill_cause(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.get("cause") in _CAUSES:
            return fields
        return {**fields, "cause": _get_default_cause(fields.get("failure_kind"), fields.get("terminal"))}

    @property
    def default_cause(self) -> Cause:
        """The cause that `failure_kind` and `terminal` imply."""
        return _get_default_cause(self.failure_kind, self.terminal)

    @property
    def is_retryable(self) -> bool:
        """Whether another attempt may succeed, if necessary after the operator has corrected the configuration."""
        return not self.terminal or self.may_affect_all

    @property
    def counts_in_floor(self) -> bool:
        """Whether the agent may have provoked it, so that `mean_reward_floor` counts it as the lowest reward."""
        return self.cause not in ("operator", "neighbour")

    @property
    def is_fatal(self) -> bool:
        """Whether the operator caused it, so that an evaluation or a training run must stop."""
        return self.cause == "operator"

    @property
    def may_be_fatal(self) -> bool:
        """Whether it is fatal, or has the kind of an operator's error that the agent may have provoked."""
        return self.is_fatal or self.default_cause == "operator"

    @property
    def may_be_transient_auth_error(self) -> bool:
        """Whether the model's server rejected the key. A server may briefly reject one that has worked."""
        return self.failure_kind == "model_auth"

    @property
    def is_unexplained_model_error(self) -> bool:
        """Whether a model call failed for no recognized reason, so that only repetition shows a general fault."""
        return self.failure_kind == "model_error"

    @property
    def is_unusable_reply(self) -> bool:
        """Whether the model's server answered, but in a form that the run cannot use, so it must be asked again."""
        return self.failure_kind == "model_token_ids"

    @property
    def is_unreachable(self) -> bool:
        """Whether a server that all episodes share could not be reached."""
        return self.failure_kind in _UNREACHABLE_KINDS

    @property
    def may_affect_all(self) -> bool:
        """Whether something that every episode needs may be down or misconfigured."""
        return self.is_unreachable or self.may_be_fatal

    def to_dict(self, *, include_cause: bool = True) -> dict[str, Any]:
        """The JSON form. NeMo Gym rejects one that includes `cause`."""
        return self.model_dump(exclude_none=True, exclude=None if include_cause else {"cause"})

    def to_error(self) -> EpisodeError:
        """An exception for which `classify_error` returns this failure."""
        error = EpisodeError(self.failure_reason, kind=self.failure_kind, terminal=self.terminal)
        error.failure = self
        return set_cause(error, self.cause)


def classify_error(error: BaseException, stage: Stage | None = None) -> Failure:
    """Return the failure of an episode that `error` ended. A bug is terminal; an I/O error is not."""
    error = unwrap_error(error)
    kind: str | None = "environment_error"
    if isinstance(error, EpisodeError):
        (terminal, kind), cause = _get_terminal_and_kind(error), error._known_cause
    elif isinstance(error, ConfigurationError):
        terminal, cause = True, error._known_cause
    elif is_connection_error(error):
        terminal, cause = False, "outage"
    else:
        terminal, cause = not isinstance(error, OSError), None
    reason = encode_text(describe(error) or "the episode failed").decode()[:_MAX_REASON_LENGTH]
    fields = {"failure_reason": reason, "terminal": terminal, "stage": stage, "failure_kind": kind, "cause": cause}
    return Failure.model_validate(fields)


def classify_tool_error(
    error: BaseException, tool_name: str, arguments: object = None
) -> EpisodeError | ConfigurationError | None:
    """Return the error that fails the episode when a tool raises `error`, or `None` if the episode continues."""
    if isinstance(error, EpisodeError | ConfigurationError):
        return error
    if is_connection_error(error, untrusted_text=str(arguments)):
        # Every caller gets the reason, and the message may hold a credential, such as a key in a URL.
        reason = f"the tool {tool_name} cannot reach its back end: {type(error).__name__} (see the host's log)"
        return EpisodeError(reason, kind="tool_unreachable")
    return None


def read_failure(stored: Mapping[str, Any]) -> Failure:
    """Return the failure in a rollout or a response body. Missing and invalid fields get defaults."""
    stage, kind = stored.get("stage"), stored.get("failure_kind")
    fields = {
        "failure_reason": str(stored.get("failure_reason", "it has no reward")),
        "terminal": bool(stored.get("terminal", True)),
        "stage": stage if stage in _STAGES else None,
        "failure_kind": None if kind is None else str(kind),
        "cause": stored.get("cause"),
    }
    return Failure.model_validate(fields)


def get_stop_reason(error: BaseException) -> str | None:
    """Return the `stop_reason` if the agent caused `error` in its own model call, or `None` if it is a failure."""
    error = unwrap_error(error)
    return error.kind if isinstance(error, EpisodeError) and error.kind in _AGENT_KINDS else None


def set_cause(error: EpisodeError, cause: object) -> EpisodeError:
    """Override the cause that the kind of `error` implies, and return `error`. An invalid `cause` is ignored."""
    if isinstance(cause, str) and cause in _CAUSES:
        error._known_cause = cause
    return error


def _get_default_cause(kind: object, terminal: object) -> Cause:
    """For an unlisted `kind`, such as a plugin's, `terminal` decides."""
    return _CAUSE_BY_KIND.get(str(kind), "unknown" if terminal else "outage")


def _get_terminal_and_kind(error: EpisodeError) -> tuple[bool, str | None]:
    """A plugin may have passed any value, such as a status code as `kind`."""
    try:
        return bool(error.terminal), None if error.kind is None else encode_text(str(error.kind)).decode()
    except Exception:
        return True, "environment_error"
