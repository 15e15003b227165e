"""The description of `/run`."""

from gym_host.episodes.tasks import EpisodeId, TaskId
from gym_host.failures import Failure
from gym_host.server.openapi import Body, Operation, ResponseSpec, describe_error
from gym_host.server.reference import RESULT, EpisodeResult


class _Run(Body):
    episode_id: EpisodeId
    task_id: TaskId


class GradedRun(_Run):
    """The episode has been graded."""

    result: EpisodeResult


class FailedRun(_Run):
    """The episode has no grade. With `"failure_details": true`, the failure has its `cause` and `partial` too."""

    failure: Failure


class FlatRun(Body):
    """A flat row comes back with the result's fields, or with `_ng_failure_class` and `_ng_failure_message`."""


_EPISODE = {"rollout_id": "r1", "attempt": 0}
_TASK = {"taskset": "example_counter", "task_id": "add-3"}

OPERATIONS = {
    "POST /run": Operation(
        "The host's agent",
        {
            200: ResponseSpec(
                "The episode has ended, with a result or a failure.",
                GradedRun | FailedRun | FlatRun,
                {"graded": {"episode_id": _EPISODE, "task_id": _TASK, "result": RESULT}},
            ),
            404: describe_error("There is no such task."),
            422: describe_error(
                "The body is wrong, names no environment that is served, or has a task that does not fit."
            ),
        },
        example={"episode_id": _EPISODE, "task": {"task_id": _TASK}},
        notes={
            "episode_id": "Your label for the episode. It comes back in the answer.",
            "task": "The task's id, and its row as `task_input` unless it is one of the host's own.",
            "table_row": "Whether `task_input` holds the cells of a CSV row, to be converted as `--tasks` does.",
            "environment": "An environment's name. Without it, the host goes by the `taskset`.",
        },
    )
}
