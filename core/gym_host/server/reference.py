"""The description of the health routes and `/metrics`, and of the result that several protocols return.

Its examples are of `example_counter`, and the tests compare them with real responses.
"""

from typing import Any, Literal

from gym_host.runtime.connection import Result
from gym_host.server.openapi import TEXT, Body, Operation, ResponseSpec
from gym_host.tools.records import CallStatus

Object = dict[str, Any]


class ToolCall(Body):
    name: str
    arguments: Object | str
    """The text that was sent, if it was not a JSON object."""
    output: Any
    is_error: bool
    duration_ms: float
    status: CallStatus
    has_images: bool = False
    """If so, `output` is a list of content parts."""
    client_disconnected: bool = False
    """If so, the agent stopped waiting before the call ended, and did not get `output`."""
    exception: str | None = None
    """The type of an exception that the tool raised. Only if the host's own agent played."""
    traceback: str | None = None
    """Only in the episode's first call of this tool that raised this type. It has no messages or source lines."""


class TurnCounts(Body):
    input_items: int
    output_items: int
    tool_calls: int
    stopped: bool
    """Whether the agent takes no more turns."""
    tools_changed: bool = False
    """Present if this turn has other tools than the previous one."""
    steps: int | None = None
    """How many of the `step_rewards` belong to this turn. Present only with those."""
    new_conversation: bool = False
    """Present if the agent started this turn without the earlier items."""
    stop_reason: str | None = None
    """Why the agent stopped in this turn, if it played again in a new conversation."""


class AttachedFile(Body):
    name: str
    size: int
    sha256: str | None = None
    """Absent, like the content, if the file exceeded `--max-attachment-bytes`."""
    text: str | None = None
    base64: str | None = None
    """The content, if it is not UTF-8."""


class Transcript(Body):
    responses_create_params: Object
    """The opening `input`, the `tools` and the sampling fields."""
    response: Object
    """One Responses object. Its `output` has every later item."""
    tool_calls: list[ToolCall]
    """Every recorded call, in order of arrival."""
    turns: list[TurnCounts]
    """How many of those items and calls belong to each turn that is over."""
    attached_files: list[AttachedFile] | None = None
    """Present if the episode attached files, such as the agent's patch."""


class EpisodeResult(Transcript, Result):
    """The grade and the transcript. The grade's extra fields are at the same level."""


class Health(Body):
    status: Literal["ok", "shutting down", "too many threads are stuck"]


INPUT = [{"type": "message", "role": "user", "content": "Add 1, then 2."}]
TOOLS = [
    {
        "type": "function",
        "name": "increment_counter",
        "description": "Add to the counter and return its new value.",
        "parameters": {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]},
    }
]
ANSWER = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
CALL = {
    "name": "increment_counter",
    "arguments": {"count": 3},
    "output": 6,
    "is_error": False,
    "duration_ms": 0.05,
    "status": "ran",
}
RESULT = {
    "reward": 1.0,
    "mask_sample": False,
    "stop_reason": "completed",
    "responses_create_params": {"input": INPUT, "tools": TOOLS},
    "response": {"object": "response", "output": [ANSWER]},
    "tool_calls": [CALL],
    "turns": [{"input_items": 1, "output_items": 1, "tool_calls": 1, "stopped": False}],
}

_TAG = "Monitoring"
_OK = {"ok": {"status": "ok"}}
_ALIVE = Operation(_TAG, {200: ResponseSpec("The process is alive.", Health, _OK)}, credential=None)
_SERIES = '# TYPE gym_host_episodes_open gauge\ngym_host_episodes_open{environment="example_counter"} 1.0\n'

OPERATIONS = {
    **dict.fromkeys(("GET /health", "GET /healthz", "GET /livez"), _ALIVE),
    "GET /readyz": Operation(
        _TAG,
        {200: ResponseSpec("New episodes are accepted.", Health, _OK), 503: ResponseSpec("They are not.", Health)},
        credential=None,
    ),
    "GET /metrics": Operation(
        _TAG, {200: ResponseSpec("Prometheus's text format.", str, {"metrics": _SERIES}, (TEXT,))}
    ),
}
