"""The system call filter, compiled by libseccomp. An unknown call fails with ENOSYS, so that programs fall back."""

import ctypes
import errno
import functools
import os
import socket

_DENIED = """
    _sysctl acct add_key bdflush bpf clock_adjtime clock_adjtime64 clock_settime clock_settime64 create_module
    delete_module fanotify_init finit_module fsconfig fsmount fsopen fspick get_kernel_syms init_module io_uring_enter
    io_uring_register io_uring_setup ioperm iopl kcmp kexec_file_load kexec_load keyctl lookup_dcookie migrate_pages
    modify_ldt mount mount_setattr move_mount move_pages nfsservctl open_by_handle_at open_tree perf_event_open
    pivot_root query_module quotactl quotactl_fd reboot request_key setdomainname sethostname setns settimeofday stime
    swapoff swapon sysfs syslog umount umount2 unshare uselib userfaultfd ustat vhangup vm86 vm86old vmsplice
"""
_FIRST_RECENT_NUMBER = 424
"""From this number on, a call is allowed only if `_RECENT` lists it, so a newer libseccomp allows nothing more."""
_RECENT = """
    cachestat clone3 close_range epoll_pwait2 faccessat2 fchmodat2 futex_requeue futex_wait futex_waitv futex_wake
    landlock_add_rule landlock_create_ruleset landlock_restrict_self map_shadow_stack mseal openat2 pidfd_open
    pidfd_send_signal
"""
_ARM_PRIVATE = "breakpoint cacheflush set_tls"
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, 16)  # the last is AF_NETLINK
_COMPATIBLE_ARCHITECTURES = {"x86_64": b"x86", "aarch64": b"arm"}

_ACTION_ALLOW, _ACTION_ERRNO = 0x7FFF0000, 0x00050000
_ATTRIBUTE_OPTIMIZE, _BINARY_TREE, _COMPARE_EQUAL, _NATIVE_ARCHITECTURE = 8, 2, 4, 0
_MAX_FILTER_BYTES = 1 << 15


class _Comparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("operator", ctypes.c_int), ("operands", ctypes.c_uint64 * 2))


@functools.cache
def compile_filter() -> bytes:
    """Return the filter as classic BPF, as bubblewrap's `--seccomp` takes it."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise OSError("it needs libseccomp: run `apt-get install libseccomp2` or `dnf install libseccomp`") from None
    library.seccomp_init.restype = ctypes.c_void_p
    library.seccomp_syscall_resolve_num_arch.restype = ctypes.c_char_p
    context = ctypes.c_void_p(library.seccomp_init(_ACTION_ERRNO | errno.ENOSYS))
    library.seccomp_attr_set(context, _ATTRIBUTE_OPTIMIZE, _BINARY_TREE)
    architectures = [_NATIVE_ARCHITECTURE]
    if (name := _COMPATIBLE_ARCHITECTURES.get(os.uname().machine)) is not None:
        architectures.append(library.seccomp_arch_resolve_name(name))
        library.seccomp_arch_add(context, architectures[-1])

    def add_rule(action: int, name: bytes, *comparisons: _Comparison) -> None:
        if (number := library.seccomp_syscall_resolve_name(name)) != -1:
            array = (_Comparison * len(comparisons))(*comparisons)
            if (status := library.seccomp_rule_add_array(context, action, number, len(array), array)) < 0:
                raise OSError(f"libseccomp rejects the rule for {name.decode()}: {os.strerror(-status)}")

    established = {
        library.seccomp_syscall_resolve_num_arch(architecture, number)
        for architecture in architectures
        for number in range(_FIRST_RECENT_NUMBER)
    }
    denied = set(_DENIED.encode().split())
    for name in sorted({*established, *f"{_RECENT} {_ARM_PRIVATE}".encode().split()} - {None, b"socket", *denied}):
        add_rule(_ACTION_ALLOW, name)
    for name in sorted(denied):
        add_rule(_ACTION_ERRNO | errno.EPERM, name)
    for family in _SOCKET_FAMILIES:
        add_rule(_ACTION_ALLOW, b"socket", _Comparison(0, _COMPARE_EQUAL, (family, 0)))
    reader, writer = socket.socketpair()
    with reader, writer:
        if (status := library.seccomp_export_bpf(context, writer.fileno())) < 0:
            raise OSError(f"libseccomp cannot export the filter: {os.strerror(-status)}")
        return reader.recv(_MAX_FILTER_BYTES)
