"""The default root's /etc: the minimum of the host's /etc that system programs need."""

import contextlib
import shutil
import stat
from pathlib import Path

HOSTS = "127.0.0.1 localhost sandbox\n::1 localhost\n"
RESOLVER = "nameserver 10.0.2.3\n"
"""slirp4netns forwards this address to the host's name server."""

_COPIED_PATTERNS = (
    *("alternatives", "ld.so.cache", "os-release", "fonts", "java-*", "mime.types", "protocols", "services"),
    *("manpath.config", "maven/m2.conf", "maven/logging"),
    *("ssl/certs", "ssl/openssl.cnf", "pki/tls/certs", "pki/ca-trust", "ca-certificates"),
)
_GENERATED_FILES = {
    "passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hosts": HOSTS,
    "resolv.conf": RESOLVER,
}


def build(directory: Path) -> None:
    directory.mkdir()
    for name, text in _GENERATED_FILES.items():
        (directory / name).write_text(text)
    for source in (path for pattern in _COPIED_PATTERNS for path in Path("/etc").glob(pattern)):
        target = directory / source.relative_to("/etc")
        target.parent.mkdir(parents=True, exist_ok=True)
        _copy_world_readable(source.resolve(), target)


def _copy_world_readable(source: Path, target: Path) -> None:
    with contextlib.suppress(OSError):
        mode = source.lstat().st_mode
        if stat.S_ISLNK(mode):
            target.symlink_to(source.readlink())
        elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
            shutil.copyfile(source, target)
        elif stat.S_ISDIR(mode) and mode & stat.S_IROTH:
            target.mkdir()
            for child in source.iterdir():
                _copy_world_readable(child, target / child.name)
