"""The entry point of a worker process: `python -m gym_host.workers.worker SLOT CHANNEL ACTIVITY STACKS`."""

import signal

if __name__ == "__main__":  # before the slow imports; the parent decides what Ctrl-C does
    signal.signal(signal.SIGINT, lambda *_: None)

import faulthandler
import os
import pickle
import socket
import sys
import threading
import time

from gym_host import paths
from gym_host.concurrency import activity, process
from gym_host.errors import ConfigurationError
from gym_host.workers.channel import Channel


async def _run_worker(channel_fd: int, activity_fd: int, stacks_fd: int) -> int:
    for descriptor in (channel_fd, activity_fd, stacks_fd):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(stacks_fd)
    # A dump of all threads stops after a hundred, and the event loop's would come last.
    faulthandler.register(signal.SIGUSR1, stacks_fd, all_threads=False)
    faulthandler.register(signal.SIGUSR2, stacks_fd)
    activity.start_recording(activity_fd)
    channel = await Channel.open(socket.socket(fileno=channel_fd))
    if (arguments := await channel.receive_first_message()) is None:
        return 1
    work, sys.path[:], parent_pid, timeout, paths.temporary_prefix = arguments
    threading.Thread(target=_exit_if_orphaned, args=(parent_pid, timeout), name="gym-host-parent", daemon=True).start()
    try:
        return int(await pickle.loads(work)(channel))
    except ConfigurationError as error:
        await channel.call("on_startup_error", str(error))
        return 2


def _exit_if_orphaned(parent_pid: int, timeout: float) -> None:
    """Exit `timeout` seconds after the parent does, in case a blocked event loop prevents a graceful shutdown."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    time.sleep(timeout)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(process.run(_run_worker(*map(int, sys.argv[2:])), f"worker {sys.argv[1]}"))
