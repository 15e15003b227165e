"""Runs one stdio server, and kills its descendants when it exits. A script that uses only the standard library.

Its argument is the descriptor of a control socket. The host sends the command there, and closes the socket to stop the
server, so the server also stops if the host is killed. The exit status is the server's, as a shell reports it.
"""

import _thread
import contextlib
import marshal
import os
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = ((0.5, signal.SIGTERM), (1, signal.SIGKILL))
"""The delay before each signal to a server that does not exit at the end of its input."""


def supervise_server(control: int) -> int:
    os.set_inheritable(control, False)
    with open(control, "rb", closefd=False) as file:
        command, variables, cwd, directory, host_pid = marshal.load(file)
    if sys.platform == "linux":
        import ctypes

        # An orphan becomes a child of this process, even if it has left the server's process group.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if not (server_pid := os.fork()):
        _exec_server(command, variables, cwd)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.closerange(0, 2)
    _thread.start_new_thread(_stop_on_eof, (control, server_pid))
    while (exited := os.wait())[0] != server_pid:
        pass
    _signal_group(server_pid, signal.SIGKILL)
    _kill_children()
    if directory and os.getppid() != host_pid:
        import shutil

        shutil.rmtree(directory, ignore_errors=True)
    status = os.waitstatus_to_exitcode(exited[1])
    return status if status >= 0 else 128 - status


def _exec_server(command: list[str], variables: dict[str, str], cwd: str | None) -> None:
    subject = f"cwd {cwd!r}"
    try:
        os.setsid()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
            signal.signal(number, signal.SIG_DFL)
        if cwd:
            os.chdir(cwd)
        subject = f"program {command[0]!r}"
        os.execvpe(command[0], command, variables)
    except (OSError, ValueError) as error:
        print(f"{subject}: {getattr(error, 'strerror', error)}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _stop_on_eof(control: int, server_pid: int) -> None:
    with contextlib.suppress(OSError):
        os.read(control, 1)
    for seconds, number in _GRACE_SECONDS:
        time.sleep(seconds)
        _signal_group(server_pid, number)


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _kill_children() -> None:
    """Repeat until there is no child, since the children of a killed process are adopted."""
    with contextlib.suppress(ChildProcessError, PermissionError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in _find_children():
                    os.kill(pid, signal.SIGKILL)
                time.sleep(0.005)


def _find_children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208  (pathlib is slow to import)
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:  # noqa: PTH123
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children


if __name__ == "__main__":
    os._exit(supervise_server(int(sys.argv[1])))
