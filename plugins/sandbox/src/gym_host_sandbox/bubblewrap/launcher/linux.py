"""The system calls that the standard library lacks."""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
from pathlib import Path

MS_NOSUID, MS_NODEV, MS_BIND, MS_REC = 2, 4, 0x1000, 0x4000

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # the same on every architecture but Alpha and MIPS
_PIDFD_SEND_SIGNAL, _OPENAT2, _RESOLVE_NO_SYMLINKS, _RESOLVE_BENEATH = 424, 437, 4, 8
_AT_FDCWD, _AT_EMPTY_PATH, _OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = -100, 0x1000, 1, 4
_MOUNT_ATTR_IDMAP, _MNT_DETACH = 0x100000, 2
_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP, _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL = 28, 4, 47, 4
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

_libc = ctypes.CDLL(None, use_errno=True)


def call_libc(name: str, *arguments: int | str | bytes) -> int:
    converted = (
        ctypes.c_long(argument) if isinstance(argument, int) else os.fsencode(argument) for argument in arguments
    )
    result: int = getattr(_libc, name)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def mount(filesystem_type: str, target: str, options: str = "") -> None:
    call_libc("mount", "sandbox", target, filesystem_type, MS_NOSUID | MS_NODEV, options)


def bind(source: str, target: str) -> None:
    call_libc("mount", source, target, 0, MS_BIND | MS_REC, 0)


def unmount(target: str) -> None:
    call_libc("umount2", target, _MNT_DETACH)


def bind_idmapped(namespace_fd: int, source: str, target: str) -> None:
    """Create an idmapped bind mount, in which root's files belong to the root user of `namespace_fd`."""
    attributes = struct.pack("4Q", _MOUNT_ATTR_IDMAP, 0, 0, namespace_fd)
    tree_fd = call_libc("syscall", _OPEN_TREE, _AT_FDCWD, source, _OPEN_TREE_CLONE | os.O_CLOEXEC)
    try:
        call_libc("syscall", _MOUNT_SETATTR, tree_fd, "", _AT_EMPTY_PATH, attributes, len(attributes))
        call_libc("syscall", _MOVE_MOUNT, tree_fd, "", _AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH)
    finally:
        os.close(tree_fd)


def open_beneath(directory_fd: int, path: str, flags: int) -> int:
    """Open `path` without following a symlink or leaving the directory, even while another process changes it."""
    how = struct.pack("3Q", flags | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS | _RESOLVE_BENEATH)
    return call_libc("syscall", _OPENAT2, directory_fd, path, how, len(how))


def kill_process(proc_directory: str) -> None:
    """Kill the process with this directory in /proc, which may belong to another PID namespace."""
    fd = os.open(proc_directory, os.O_RDONLY)
    try:
        call_libc("syscall", _PIDFD_SEND_SIGNAL, fd, signal.SIGKILL, 0, 0)
    finally:
        os.close(fd)


def create_user_namespace(uid: int) -> int:
    """Return a descriptor of a new user namespace whose root user maps to `uid`."""
    if (child_pid := os.fork()) == 0:
        with contextlib.suppress(OSError):  # the parent then fails to write the maps
            os.unshare(os.CLONE_NEWUSER)
        signal.raise_signal(signal.SIGSTOP)
    try:
        os.waitpid(child_pid, os.WUNTRACED)
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{child_pid}/{name}").write_text(f"0 {uid} 1")
        return os.open(f"/proc/{child_pid}/ns/user", os.O_RDONLY)
    finally:
        os.kill(child_pid, signal.SIGKILL)
        os.waitpid(child_pid, 0)


def switch_user(uid: int) -> None:
    """Set the user and group IDs to `uid`. This process keeps its capabilities; programs that it executes get none."""
    call_libc("prctl", _PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP, 0, 0, 0)
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    call_libc("prctl", _PR_SET_SECUREBITS, 0, 0, 0, 0)
    call_libc("prctl", _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)


def unshare_network() -> None:
    """Move this thread to a new network namespace with only loopback and, as in Docker, no privileged ports."""
    os.unshare(os.CLONE_NEWNET)
    with socket.socket() as ioctl_socket:
        fcntl.ioctl(ioctl_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_bytes(b"0")
