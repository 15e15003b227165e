"""`python ordinary_user.py UID SCRIPT [ARGUMENT...]` runs Python source as that user. It must be started by root."""

import os
import subprocess
import sys
from pathlib import Path

import gym_host
import gym_host_sandbox


def expose_to_all_users(directories):
    """In a private mount namespace, replace each ancestor that other users cannot enter with one that they can."""
    os.unshare(os.CLONE_NEWNS)
    os.umask(0o022)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    paths = sorted({path for directory in directories for path in (Path(directory), Path(directory).resolve())})
    descriptors = {path: os.open(path, os.O_PATH) for path in paths}
    for path in paths:
        if blocked := [parent for parent in path.parents if parent.exists() and not parent.stat().st_mode & 1]:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", blocked[-1]], check=True)
    for path, descriptor in descriptors.items():
        if not path.exists():
            path.mkdir(parents=True)
            source = f"/proc/{os.getpid()}/fd/{descriptor}"
            subprocess.run(["mount", "--no-canonicalize", "--bind", source, path], check=True)
        os.close(descriptor)


if __name__ == "__main__":
    uid, script, *arguments = sys.argv[1:]
    interpreter = Path(sys.executable).resolve()
    search_path = [path for path in sys.path[1:] if Path(path).is_dir()]
    expose_to_all_users([interpreter.parents[1], *search_path, *gym_host.__path__, *gym_host_sandbox.__path__])
    os.setgroups([])
    os.setgid(int(uid))
    os.setuid(int(uid))
    os.execve(interpreter, [interpreter, "-c", script, *arguments], os.environ | {"PYTHONPATH": ":".join(search_path)})
