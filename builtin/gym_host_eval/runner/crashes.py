"""Decides whether an episode that was lost with its worker fails, is isolated, or is retried."""

from gym_host.errors import EpisodeError
from gym_host.workers.exit_status import WorkerExit


class CrashHistory:
    """An episode is identified by the `hash_label` its label."""

    def __init__(self) -> None:
        self._lost_once: set[bytes] = set()
        self._suspects: set[bytes] = set()

    def is_suspect(self, key: bytes) -> bool:
        """Return whether the episode must play alone in a worker, so that another crash identifies it."""
        return key in self._suspects

    def forget(self, key: bytes) -> None:
        self._lost_once.discard(key)
        self._suspects.discard(key)

    def record_loss(self, key: bytes, worker_exit: WorkerExit) -> EpisodeError | None:
        """Return the error that fails this attempt, or `None` if the same attempt is played again."""
        reason = f"its worker {worker_exit.description}"
        if key == worker_exit.culprit.key if worker_exit.culprit else key in self._suspects:
            return EpisodeError(reason, kind="worker_crashed", terminal=True)
        if worker_exit.culprit:
            return None
        if not worker_exit.may_be_external:
            self._suspects.add(key)
        elif key in worker_exit.active_keys:
            # It may have exhausted the memory. Of several, most were probably blocked, so they stay together once.
            is_suspect = len(worker_exit.active_keys) == 1 or key in self._lost_once
            (self._suspects if is_suspect else self._lost_once).add(key)
        elif worker_exit.active_keys:
            return None
        elif key in self._lost_once:
            self._suspects.add(key)
        else:
            self._lost_once.add(key)
            return None
        return EpisodeError(f"{reason}, and it is not known which of its episodes caused that", kind="worker_crashed")
