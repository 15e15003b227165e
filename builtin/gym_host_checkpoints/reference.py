"""The OpenAPI description of this plugin's routes."""

from gym_host.server.episodes_api.bodies import Failed, Waiting
from gym_host.server.episodes_api.reference import (
    EPISODES_TAG,
    ID_NOTE,
    IDEMPOTENCY_HEADER,
    NOT_FOUND_RESPONSES,
    WAITING_EXAMPLE,
)
from gym_host.server.openapi import Body, Operation, ResponseSpec, describe_error
from gym_host.server.reference import INPUT, Object


class Checkpoint(Body):
    """Store it whole, and keep it from the agent: it holds the task. A changed checkpoint is refused."""

    format_version: int
    environment: str
    environment_version: Object
    """The digests of its code and data files, and its settings."""
    taskset: str | None
    task_id: str
    task: Object | None
    episode_id: Object | None
    random_seed: int
    system_prompt: str | None
    events: list[Object]
    """The inputs, outputs, calls, model replies and snapshots so far."""
    checksum: str


_CHECKPOINT_EXAMPLE = {
    "format_version": 1,
    "environment": "example_counter",
    "environment_version": {"sources": ["sha256:..."]},
    "taskset": "example_counter",
    "task_id": "add-3",
    "task": {"task_id": "add-3", "prompt": "Add 1, then 2."},
    "episode_id": {"rollout_id": "...", "attempt": 0},
    "random_seed": 255326441335321,
    "system_prompt": None,
    "events": [{"type": "input", "items": INPUT}],
    "checksum": "sha256:...",
}
_ERRORS = {**NOT_FOUND_RESPONSES, 409: describe_error("The episode has ended, or it is not restorable.")}

OPERATIONS = {
    "POST /v1/episodes/{id}/fork": Operation(
        EPISODES_TAG,
        {
            201: ResponseSpec(
                "The fork's first state. It has failed with `replay_diverged` if it did not reach the same state.",
                Waiting | Failed,
                {"waiting": WAITING_EXAMPLE},
            ),
            **_ERRORS,
            503: describe_error("The host is full or is shutting down."),
        },
        notes=ID_NOTE,
        headers=IDEMPOTENCY_HEADER,
    ),
    "GET /v1/episodes/{id}/checkpoint": Operation(
        EPISODES_TAG,
        {
            200: ResponseSpec("The checkpoint.", Checkpoint, {"opened": _CHECKPOINT_EXAMPLE}),
            **_ERRORS,
            413: describe_error("The checkpoint is larger than `--max-body-bytes`."),
        },
        notes=ID_NOTE,
    ),
}
