from pathlib import Path

import gym_host as gh

TASK_FILE = Path(__file__).with_name("sample_tasks.py")


def create_settings(name, score=None, **task_args):
    return {"task": name if "/" in name else f"{TASK_FILE}@{name}", "task_args": task_args, "score": score}


def create_host(name, *, settings=None, task_args=None, **options):
    return gh.Host(["inspect"], settings=create_settings(name, **task_args or {}) | (settings or {}), **options)


def create_call(name, arguments, call_id="call_1"):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
