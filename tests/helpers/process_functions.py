"""Functions for `run_in_process`, in a module that is quick to import. Each ends by itself, and allocates little."""

import mmap
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

retained = []


@dataclass
class Point:
    x: int


class TwoParts(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what}: {why}")
        self.why, self.lock = why, threading.Lock()


class Prefixed(ValueError):
    def __init__(self, what):
        super().__init__(f"bad {what}")


def move_point(point, by=1):
    return Point(point.x + by)


def fail(cls, *args):
    raise cls(*args)


def fail_with_lock():
    raise KeyError(threading.Lock())


def allocate(size, keep=False):
    data = bytes(size)
    if keep:
        retained.append(data)
    return len(data)


def fill_shared(size):
    with mmap.mmap(-1, size) as shared:
        time.sleep(0.2)
        for offset in range(0, size, 4096):
            shared[offset] = 1
        time.sleep(20)


def spawn_children(path, then):
    children = [
        subprocess.Popen(["sleep", "30"], start_new_session=is_detached) for is_detached in (False, then == "sleep")
    ]
    Path(path).with_suffix(".new").write_text(" ".join(str(pid) for pid in [os.getpid(), *(c.pid for c in children)]))
    Path(path).with_suffix(".new").rename(path)
    if then == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(30)


def touch_and_sleep(path, seconds):
    Path(path).touch()
    time.sleep(seconds)
    return "rested"
