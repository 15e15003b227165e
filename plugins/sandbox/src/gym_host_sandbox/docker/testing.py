"""A private Podman service and a locally made image, for tests and benchmarks. It needs root, podman and runc."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

IMAGE = "localhost/gym-host-test:latest"
"""Has bash, the usual commands, the system's `python3` and `perl`, and the users `root` and `agent` (1000)."""

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_START_TIMEOUT = 60
_PROGRAMS = """
    [ awk base64 basename bash cat chgrp chmod chown cmp comm cp curl cut date dd df diff dirname du echo env expr false
    find grep gzip head id install kill ln ls md5sum mkdir mkfifo mktemp mv nice nohup nproc od paste perl pgrep pkill
    printenv printf ps pwd python3 readlink realpath rm rmdir sed seq setsid sh sha256sum sleep sort stat tac tail tar
    tee test timeout touch tr true truncate uname uniq wc whoami xargs yes
"""
_EXCLUDED_NAMES = re.compile(r"test|idlelib|lib2to3|ensurepip|pydoc_data|config-.*|sitecustomize\..*")
_ETC_FILES = {
    "passwd": "root:x:0:0:root:/root:/bin/bash\nagent:x:1000:1000::/home/agent:/bin/bash\n",
    "group": "root:x:0:\nagent:x:1000:\n",
}
_CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
http_proxy = false
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
exit_command_delay = 1
pull_policy = "never"
runtime = "runc"
[engine.runtimes]
runsc = ["{directory}/runsc"]
[network]
network_backend = "netavark"
network_config_dir = "{directory}/networks"
"""
_STORAGE_CONF = '[storage]\ndriver = "overlay"\ngraphroot = "{directory}/storage"\nrunroot = "/run/storage"\n'
# PID 1 of the namespaces. It exits when its stdin closes, and the kernel then kills every container.
_INIT_SCRIPT = """
set -e
for path in /run /dev/shm /var/lib/containers; do mkdir -p $path; mount -t tmpfs tmpfs $path; done
ip link set lo up
while read -r action runtime; do
    case $action in
        start) podman --runtime "$runtime" system service --time 0 "$1" </dev/null & service=$! ;;
        stop) kill -KILL $service; wait $service || true ;;
    esac
    echo
done
podman rm --all --force --time 0 >&2
"""


def is_podman_available() -> bool:
    return os.geteuid() == 0 and all(shutil.which(name) for name in ("podman", "runc", "unshare", "nsenter", "ip"))


class PodmanService:
    """A service with its own configuration and storage, in its own network, mount and PID namespaces."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._socket_path = directory / "podman.sock"
        self.url = f"unix://{self._socket_path}"
        """The value for `DOCKER_HOST`."""
        self._env = {"PATH": os.environ["PATH"], "HOME": str(directory), "TMPDIR": str(directory)}
        for variable, template in {
            "CONTAINERS_CONF": _CONTAINERS_CONF,
            "CONTAINERS_STORAGE_CONF": _STORAGE_CONF,
            "CONTAINERS_REGISTRIES_CONF": "unqualified-search-registries = []\n",
        }.items():
            self._env[variable] = str(directory / variable.lower())
            Path(self._env[variable]).write_text(template.format(directory=directory))
        (directory / ".config/containers").mkdir(parents=True)
        (directory / ".config/containers/policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        # Under Podman, gVisor mistakes the container's network namespace for the root one unless its network is off.
        (directory / "runsc").write_text('#!/bin/sh\nexec /usr/bin/runsc --network=none "$@"\n')
        (directory / "runsc").chmod(0o755)
        self._log_path = directory / "service.log"
        namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with self._log_path.open("wb") as log:
            self._process = subprocess.Popen(
                [*namespaces, "bash", "-c", _INIT_SCRIPT, "init", self.url],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._env,
                cwd=directory,
                start_new_session=True,
            )

    @property
    def command_prefix(self) -> list[str]:
        """The arguments that run a program in the service's namespaces."""
        namespaces = f"/proc/{self._process.pid}/ns"
        return [
            "nsenter",
            f"--net={namespaces}/net",
            f"--mount={namespaces}/mnt",
            f"--pid={namespaces}/pid_for_children",
        ]

    def start(self, runtime: str = "runc") -> None:
        """Start the API service, and wait until it accepts connections."""
        self._send_action(f"start {runtime}")
        deadline = time.monotonic() + _START_TIMEOUT
        while time.monotonic() < deadline and self._process.poll() is None:
            with socket.socket(socket.AF_UNIX) as client:
                if client.connect_ex(str(self._socket_path)) == 0:
                    return
            time.sleep(0.02)
        raise RuntimeError(f"podman system service did not start: {self._log_path.read_text()}")

    def stop(self) -> None:
        """Kill the API service, to simulate an outage. Its socket file remains."""
        self._send_action("stop")

    def run_podman(self, *arguments: str) -> str:
        """Run `podman` on the service's storage, and return its stdout."""
        command = [*self.command_prefix, "podman", *arguments]
        result = subprocess.run(command, env=self._env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if result.returncode != 0:
            raise RuntimeError(f"podman {' '.join(arguments)} failed: {result.stderr}")
        return result.stdout

    def import_image(self, name: str, programs: Iterable[str]) -> None:
        """Import an image that has the system's `programs`. Those that are not installed are left out."""
        archive_path = self._directory / "root.tar"
        _write_root_archive(archive_path, programs)
        self.run_podman("import", "--quiet", "--change", f"ENV PATH={_SYSTEM_PATH}", str(archive_path), name)
        archive_path.unlink()

    def close(self) -> None:
        try:
            self._process.communicate(timeout=_START_TIMEOUT)
        finally:
            self._process.kill()

    def _send_action(self, action: str) -> None:
        assert self._process.stdin is not None and self._process.stdout is not None
        os.write(self._process.stdin.fileno(), f"{action}\n".encode())
        self._process.stdout.readline()


@contextlib.contextmanager
def start_podman() -> Iterator[PodmanService]:
    """Start a service that has `IMAGE`, and point `DOCKER_HOST` at it. Everything is removed on exit."""
    with (
        tempfile.TemporaryDirectory(prefix="podman-") as directory,
        contextlib.closing(PodmanService(Path(directory))) as service,
        mock.patch.dict(os.environ, DOCKER_HOST=service.url, DOCKER_CONFIG=directory),
    ):
        for variable in ("DOCKER_CONTEXT", "DOCKER_TLS_VERIFY"):
            os.environ.pop(variable, None)
        service.start()
        service.import_image(IMAGE, _PROGRAMS.split())
        yield service


def _write_root_archive(archive_path: Path, programs: Iterable[str]) -> None:
    sources = {name: path for name in programs if (path := shutil.which(name, path="/usr/bin:/bin"))}
    files = {f"usr/bin/{name}": Path(path).resolve() for name, path in sources.items()}
    binaries = list(files.values())
    if "python3" in sources:
        script = "import sysconfig; print(sysconfig.get_path('stdlib'))"
        stdlib = Path(subprocess.check_output([sources["python3"], "-Ic", script], text=True).strip())
        files[str(stdlib)] = stdlib
        # This interpreter's libraries too, so that a command agent's virtual environment can be mounted.
        binaries += [*stdlib.glob("lib-dynload/*.so"), Path(sys.executable)]
        binaries += Path(sysconfig.get_config_var("DESTSHARED")).glob("*.so")
    if "perl" in sources:
        files |= {str(path): path for path in Path("/usr/lib").glob("*/perl-base")}
    ldd_output = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    libraries = [Path(path) for path in re.findall(r"\s((?:/usr)?/lib\S+) \(", ldd_output)]
    for libc_directory in {path.parent for path in libraries if path.name.startswith("libc.so")}:
        for name in ("libpthread.so.0", "libdl.so.2", "librt.so.1", "libutil.so.1", "libgcc_s.so.1", "libstdc++.so.6"):
            libraries += libc_directory.glob(name)  # manylinux wheels expect them
    files |= {str(path): path.resolve() for path in libraries}

    with tempfile.TemporaryDirectory() as directory, tarfile.open(archive_path, "w") as archive:
        root = Path(directory)
        for name in ("usr/bin", "usr/local/bin", "etc", "root", "home/agent", "tmp", "var/tmp", "opt", "srv"):
            (root / name).mkdir(parents=True)
        (root / "bin").symlink_to("usr/bin")
        for name, content in _ETC_FILES.items():
            (root / "etc" / name).write_text(content)
        for name, mode in {".": 0o755, "tmp": 0o1777, "var/tmp": 0o1777}.items():
            (root / name).chmod(mode)
        os.chown(root / "home/agent", 1000, 1000)
        archive.add(root, ".")
        for name, source in files.items():
            archive.add(source, name, filter=lambda member: None if _is_excluded(member) else member)


def _is_excluded(member: tarfile.TarInfo) -> bool:
    return "/python3." in member.name and _EXCLUDED_NAMES.fullmatch(Path(member.name).name) is not None
