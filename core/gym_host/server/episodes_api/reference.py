"""The description of these routes, and of the tool calls that an open episode takes."""

from typing import Any

from gym_host.server.episodes_api import bodies
from gym_host.server.episodes_api.bodies import Failed, Finished, Waiting
from gym_host.server.openapi import JSON, TEXT, Operation, ResponseSpec, describe_error
from gym_host.server.reference import CALL, INPUT, RESULT, TOOLS

EPISODES_TAG, _TOOLS_TAG, ENVIRONMENTS_TAG = "Episodes", "Tools", "Environments and tasks"
ID_NOTE = {"id": "The `id` that opening the episode gave."}
IDEMPOTENCY_HEADER = {
    "Idempotency-Key": "Any text. A repeat with the same key gets the first answer, and nothing runs again."
}
ENVIRONMENT_NOTE = "An environment's name. It is needed only if the host has several."
NOT_FOUND_RESPONSES = {
    404: describe_error(
        "This host did not sign the id. It may have been restarted.", "This host gave out no such episode id."
    ),
    410: describe_error("The episode's worker has ended, or its result is no longer kept."),
}

_TOKEN = {"Authorization": "Bearer ghe_..."}
_EPISODE_FIELDS = {
    "environment": "example_counter",
    "task_id": "add-3",
    "tools": TOOLS,
    "sampling": {},
    "tool_accesses": [
        {"kind": "direct_http", "name": "episode_tools", "base_url": "http://127.0.0.1:8000", "headers": _TOKEN},
        {"kind": "mcp", "name": "episode_mcp", "connection": {"url": "http://127.0.0.1:8000/mcp", "headers": _TOKEN}},
    ],
}
WAITING_EXAMPLE = {"id": "ghh_...", "status": "waiting", "input": INPUT, **_EPISODE_FIELDS}
_FINISHED = {"id": "ghh_...", "status": "finished", "result": RESULT}
_CANCELLED = {"failure_reason": "the caller ended the episode", "terminal": True, "failure_kind": "cancelled"}
_TRANSCRIPT = {"responses_create_params": {}, "response": {"output": INPUT}, "turns": [], "tool_calls": [CALL]}
_RUNNING = {"id": "ghh_...", "status": "waiting", "revision": "1.1.waiting", "tool_ended": None, **_EPISODE_FIELDS}
_TIME_LEFT = {"turn_seconds_left": None, "episode_seconds_left": 21_590.2}
ENVIRONMENT_EXAMPLE = {
    "name": "example_counter",
    "plugin": "example_counter",
    "description": "Bring a counter to the right value.",
    "tasks": 4,
    "has_reference": True,
    "has_metrics": False,
    "lowest_reward": 0,
}
_ROW = {"task_id": "add-3", "prompt": "Add 1, then 2.", "initial_count": 3, "expected_count": 6}
_TASK_ENTRY = {"environment": "example_counter", "task_id": "add-3", "task": _ROW, "preview": "Add 1, then 2."}


def _describe_text_error(description: str, example: str | None = None) -> ResponseSpec:
    return ResponseSpec(description, str, {"refused": example} if example else {}, (TEXT,))


OPERATIONS = {
    "POST /v1/episodes": Operation(
        EPISODES_TAG,
        {
            201: ResponseSpec("The episode's first state.", Waiting | Finished | Failed, {"waiting": WAITING_EXAMPLE}),
            404: describe_error("There is no such task."),
            409: describe_error("The `Idempotency-Key` came with another body before."),
            422: describe_error(
                "The body is wrong, names no environment that is served, or has a task that does not fit."
            ),
            503: describe_error("The host is full or is shutting down. `Retry-After` says when to try again."),
        },
        example={"task_id": "add-3"},
        notes={
            "environment": ENVIRONMENT_NOTE,
            "task": "A task of your own, as a line of a task file.",
            "task_id": "One of the host's tasks, or the id to give your own.",
            "episode_id": "Your label for the episode, for logs. Text is taken as its `rollout_id`.",
            "checkpoint": "Continue from this checkpoint, which determines the environment and the task.",
        },
        headers=IDEMPOTENCY_HEADER,
    ),
    "POST /v1/episodes/{id}/turns": Operation(
        EPISODES_TAG,
        {
            200: ResponseSpec(
                "The episode's next state.", Finished | bodies.NextInput | Failed, {"finished": _FINISHED}
            ),
            409: describe_error("The episode is still working on the previous turn."),
            422: describe_error("The body is wrong."),
            **NOT_FOUND_RESPONSES,
        },
        example={"output": "Done."},
        notes={
            **ID_NOTE,
            "output": "What the agent said and called.",
            "stop": "Run no calls, take no more turns, and be graded.",
        },
        headers=IDEMPOTENCY_HEADER,
    ),
    "GET /v1/episodes/{id}": Operation(
        EPISODES_TAG,
        {
            200: ResponseSpec("The episode's state.", Waiting | Finished | Failed, {"waiting": WAITING_EXAMPLE}),
            **NOT_FOUND_RESPONSES,
        },
        notes=ID_NOTE,
    ),
    "GET /v1/episodes/{id}/progress": Operation(
        EPISODES_TAG,
        {
            200: ResponseSpec(
                "The episode's status and transcript.",
                bodies.Running | bodies.Unchanged | Finished | bodies.FailedAfter | Failed,
                {"running": {**_RUNNING, **_TIME_LEFT, "transcript": _TRANSCRIPT}},
            ),
            **NOT_FOUND_RESPONSES,
        },
        notes={**ID_NOTE, "known": "The `revision` that you have. While it is current, the answer is short."},
    ),
    "DELETE /v1/episodes/{id}": Operation(
        EPISODES_TAG,
        {
            200: ResponseSpec(
                "The episode's last state. One that was already graded keeps its result.",
                Failed | Finished,
                {"cancelled": {"id": "ghh_...", "status": "failed", "failure": _CANCELLED}},
            ),
            **NOT_FOUND_RESPONSES,
        },
        notes=ID_NOTE,
    ),
    "POST /{tool}": Operation(
        _TOOLS_TAG,
        {
            200: ResponseSpec(
                "The tool ran. Text comes back as `text/plain`, and any other output as JSON.",
                Any,
                {"number": 6},
                (JSON, TEXT),
                {
                    "X-Tool-Error": "`true` if the tool's result is an error.",
                    "X-Tool-Ends": "`turn` or `episode`, if the result ends that.",
                    "X-Tool-Output": "`image` or `parts`, if the body is a list of content parts with images.",
                },
            ),
            401: _describe_text_error("There is no token, or this host did not sign it."),
            403: _describe_text_error("The token is not the one that was issued for its episode."),
            404: _describe_text_error("There is no such tool. The answer lists those that exist."),
            409: _describe_text_error("A tool has ended this turn."),
            410: _describe_text_error(
                "The episode is not running here.", "This episode is not running here; it has ended or expired."
            ),
            413: _describe_text_error("The arguments are longer than `--max-tool-body-bytes`."),
            422: _describe_text_error("The arguments were rejected. The call is recorded."),
            429: _describe_text_error("The episode has used up its calls, or the room to record them."),
            500: _describe_text_error("The tool raised. The call is recorded, and only the log has the traceback."),
            504: _describe_text_error("The tool ran past its time limit. The call is recorded."),
        },
        example={"count": 3},
        notes={"tool": "The name of one of the episode's `tools`."},
        headers={**IDEMPOTENCY_HEADER, "X-Tool-Images": "`false` gets a line of text in place of each image."},
        credential="episodeToken",
        base={
            "operationId": "call_tool",
            "description": "Call one of an episode's tools. Refusals are plain text, because a model will read them.",
            "parameters": [
                {"name": "tool", "in": "path", "required": True, "schema": {"type": "string"}, "example": CALL["name"]}
            ],
            "requestBody": {"content": {JSON: {"schema": {"type": "object", "description": "The tool's arguments."}}}},
        },
    ),
    "GET /v1/environments": Operation(
        ENVIRONMENTS_TAG,
        {200: ResponseSpec("What is served.", bodies.Environments, {"one": {"environments": [ENVIRONMENT_EXAMPLE]}})},
    ),
    "GET /v1/tasks": Operation(
        ENVIRONMENTS_TAG,
        {
            200: ResponseSpec(
                "One page.", bodies.TaskPage, {"one": {"tasks": [_TASK_ENTRY], "total": 4, "next_offset": None}}
            ),
            422: describe_error("A parameter is wrong, or there is no such environment."),
        },
        notes={
            "environment": "List only this environment's tasks.",
            "offset": "How many tasks to skip.",
            "limit": "How many to list, up to 1,000.",
            "search": "Words that must all occur in a task's id or text, in any case. Matching ids come first.",
        },
    ),
}
