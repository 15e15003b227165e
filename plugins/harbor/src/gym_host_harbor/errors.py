"""The error for a refused task, and helpers for reporting program output."""

import re

from gym_host import EpisodeError

_NETWORK_ERROR = re.compile(
    r"Could not resolve|Temporary failure (in name resolution|resolving)|Name or service not known|EAI_AGAIN|ENOTFOUND"
    r"|Network is unreachable|Failed to (connect|download|fetch)|curl: \(\d+\)|Max retries exceeded|dial tcp"
    r"|No matching distribution|unable to (access 'http|resolve host)|urlopen error|Connection timed out",
    re.IGNORECASE,
)
_LOOPBACK_HOST = re.compile(r"\blocalhost\b|\b127\.0\.0\.1\b|\b0\.0\.0\.0\b|\[::1\]")
_MISSING_PROGRAM = re.compile(
    r"([\w.+-]+): (?:command not found|not found$|bad interpreter)|env: \W?([\w.+-]+)\W?: No such file", re.MULTILINE
)


class TaskRefusedError(Exception):
    """The task is invalid or has an unsupported requirement. The message follows "the task ... is refused: "."""

    def __init__(self, reason: str, *, is_cacheable: bool = True) -> None:
        super().__init__(reason)
        self.is_cacheable = is_cacheable
        """`False` if the machine's load may be the cause, as after a timeout."""

    def to_episode_error(self, task_id: str) -> EpisodeError:
        return EpisodeError(f"the task {task_id!r} is refused: {self}", kind="task_refused", terminal=True)


def quote_tail(output: str, length: int = 400) -> str:
    """Return the last `length` characters of `output` as a `repr`, which escapes terminal control characters."""
    return repr(output.strip()[-length:])


def mentions_network_error(output: str) -> bool:
    """A heuristic only, since the agent's code can print the same messages. A local server's errors do not count."""
    lines = output.splitlines() if _NETWORK_ERROR.search(output) else ()
    return any(_NETWORK_ERROR.search(line) and not _LOOPBACK_HOST.search(line) for line in lines)


def find_missing_program(output: str) -> str | None:
    """Return the first program that a shell or `env` reports as missing."""
    return match[1] or match[2] if (match := _MISSING_PROGRAM.search(output)) else None
