"""Lines of a rollouts file, for tests of the commands that read one."""

import json
from pathlib import Path


def make_rollout(task_id, reward, index=0, *, environment="quiz", setup=None, task=None, **fields):
    """Build a finished rollout. If `reward` is `None`, it records a grader failure after the agent started."""
    rollout = {
        "format_version": 1,
        "environment": environment,
        "task_id": task_id,
        "rollout_index": index,
        "task": {"task_id": task_id, "prompt": "Go.", **(task or {})},
        "responses_create_params": {"input": []},
        "response": {"output": []},
        "tool_calls": [],
        "run": {"setup": {"model": "small", **(setup or {})}, "lost_attempts": 0},
    }
    failure = {"failure_reason": "the grader broke", "terminal": True, "failure_kind": "environment_error"}
    return {**rollout, **({"failure": failure} if reward is None else {"reward": reward}), **fields}


def write_rollouts(path, *rollouts):
    Path(path).write_text("".join(json.dumps(rollout) + "\n" for rollout in rollouts), encoding="utf-8")
    return path
