"""Building a task's image into the cache, and unpacking it."""

import asyncio
import contextlib
import io
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gym_host as gh
from gym_host_harbor.errors import TaskRefusedError
from gym_host_harbor.extraction import extract_image

OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
PROGRAMS = ("bash", "cat", "chmod", "env", "head", "mkdir", "mv", "rm", "sleep", "stat", "tar")
MEMBER_TYPES = {"file": tarfile.REGTYPE, "directory": tarfile.DIRTYPE, "link": tarfile.SYMTYPE, "hard": tarfile.LNKTYPE}


def write_archive(directory, members):
    with tarfile.open(directory / "root.tar", "w") as archive:
        for kind, name, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.uid = MEMBER_TYPES.get(kind, tarfile.CHRTYPE), target, 1234
            member.mode, member.size = 0o4555, 3 if kind == "file" else 0
            archive.addfile(member, io.BytesIO(b"new"))
    return directory / "root.tar"


def test_extracted_root_is_owned_by_the_user_without_devices_or_setuid_bits(tmp_path):
    members = [("directory", "./", ""), ("file", "usr/a", ""), ("hard", "b", "./usr/a"), ("link", "bin", "/usr")]
    extract_image(write_archive(tmp_path, [*members, ("device", "null", "")]), root := tmp_path / "root")
    assert sorted(path.name for path in root.iterdir()) == ["b", "bin", "usr"]
    info = (root / "b").stat()
    assert (info.st_mode & 0o7777, info.st_uid, info.st_nlink) == (0o755, os.geteuid(), 2)
    assert (root / "bin").readlink() == Path("/usr")


NAMES = st.sampled_from(["a", "a/secret", "a/new", "b", "../outside/secret", "../outside", "/a", "."])


@given(st.lists(st.tuples(st.sampled_from(list(MEMBER_TYPES)), NAMES, NAMES), max_size=4))
def test_extraction_never_writes_outside_the_root(tmp_path_factory, members):
    directory = tmp_path_factory.mktemp("unpack")
    (outside := directory / "outside").mkdir(mode=0o700)
    (secret := outside / "secret").write_text("old")
    with contextlib.suppress(TaskRefusedError):
        extract_image(write_archive(directory, [("link", "a", str(outside)), *members]), directory / "root")
    assert (list(outside.iterdir()), secret.read_text(), secret.stat().st_nlink) == ([secret], "old", 1)
    assert outside.stat().st_mode & 0o777 == 0o700


async def test_missing_builder_error_suggests_the_root_setting(write_task, harbor, monkeypatch, tmp_path):
    write_task({"environment/Dockerfile": "FROM scratch"})
    monkeypatch.setenv("PATH", str(tmp_path))
    async with harbor() as host:
        with pytest.raises(gh.EpisodeError, match=r"no buildah or podman or docker on PATH.*--set root="):
            await host.open_episode()


@pytest.fixture(scope="module")
def small_root(tmp_path_factory):
    """This system's bash and a few programs, with their libraries."""
    root, programs = tmp_path_factory.mktemp("base") / "root", [shutil.which(name) for name in PROGRAMS]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    for source, target in [
        *((each, f"/bin/{Path(each).name}") for each in programs),
        *zip(libraries, libraries, strict=True),
    ]:
        (copy := root / target[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    (root / "etc/apt/apt.conf.d").mkdir(parents=True)
    (root / "bin/sh").symlink_to("/bin/bash")
    return root


async def test_root_setting_replaces_the_image(write_task, harbor, run_episode, small_root):
    dockerfile = "FROM debian\nWORKDIR /app\nCOPY --chmod=755 tool /usr/local/bin/\nRUN tool >/made"
    write_task({"environment/Dockerfile": dockerfile, "environment/tool": "echo swordfish"})
    async with harbor(root=small_root) as host:
        state, outputs = await run_episode(host, "cat /made >answer; type -t ls; cat /etc/apt/apt.conf.d/*")
    assert (state.result.reward, outputs) == (1, ['APT::Sandbox::User "root";\n'])
    assert not (small_root / "made").exists()


@pytest.fixture(params=["buildah", "podman"])
def builder(request, small_root, tmp_path, monkeypatch):
    """An image builder with temporary storage that contains the image `localhost/base`."""
    if shutil.which(request.param) is None or os.geteuid() != 0:
        pytest.skip(f"needs {request.param}, and root")
    (config := tmp_path / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{tmp_path}/store"\nrunroot = "{small_root.parent}/{request.param}"\n'
    )
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(config))
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    (small_root.parent / "Dockerfile").write_text("FROM scratch\nCOPY root /\nENV FROM_BASE=1\nWORKDIR /app\n")
    subprocess.run([request.param, "build", "-q", "-t", "localhost/base", small_root.parent], check=True, timeout=60)
    return request.param


def list_cached_roots(cache):
    return sorted(path for path in (cache / "roots").iterdir() if path.is_dir())


@pytest.mark.slow
async def test_a_dockerfile_is_built_once(write_task, harbor, run_episode, builder, cache, caplog):
    dockerfile = "FROM localhost/base\nCOPY word /\nRUN cat /word >/made\nENV A='b c'\nWORKDIR /app/deep\n"
    files = {"environment/Dockerfile": dockerfile, "environment/word": "swordfish"}
    write_task(files)
    write_task(files, "twin")
    solve = 'echo "$PWD $A $FROM_BASE"; mv /made /app/answer'
    async with harbor(builder=builder) as one, harbor(builder=builder) as other:
        episodes = await asyncio.gather(
            run_episode(one, solve), run_episode(other, solve), run_episode(other, solve, task_id="twin")
        )
    assert [(state.result.reward, outputs) for state, outputs in episodes] == [(1, ["/app/deep b c 1\n"])] * 3
    assert (caplog.text.count("Building the image"), len(list_cached_roots(cache))) == (1, 1)
    assert "gym-host-harbor" not in subprocess.check_output([builder, "images"], text=True)

    [entry] = list_cached_roots(cache)
    assert (entry / "root/made").exists()
    entry.rename(f"{entry}-killed")  # as a build leaves it if its process is killed
    write_task(files | {"environment/word": "changed"}, "twin")
    async with harbor(builder=builder) as host:
        assert (await run_episode(host, solve))[0].result.reward == 1
        assert list_cached_roots(cache) == [entry]
        assert (await run_episode(host, solve, task_id="twin"))[0].result.reward == 0


@pytest.mark.slow
async def test_docker_image_is_used_and_unusable_images_are_refused(
    write_task, harbor, run_episode, get_refusal_reason, builder, cache
):
    write_task({"task.toml": f'{OFFLINE}docker_image = "localhost/base"', "environment/given": "swordfish"})
    write_task({"environment/Dockerfile": "FROM localhost/base\nRUN echo Broken >&2; exit 1"}, "broken")
    write_task({"environment/Dockerfile": "FROM localhost/base\nUSER 1000"}, "user")
    slow = {
        "task.toml": f"{OFFLINE}build_timeout_sec = 2",
        "environment/Dockerfile": "FROM localhost/base\nRUN sleep 9",
    }
    write_task(slow, "slow")
    async with harbor(builder=builder) as host:
        assert (await run_episode(host, "mv given answer", task_id="task"))[0].result.reward == 1
        assert re.search("does not build.*Broken", await get_refusal_reason(host, "broken"))
        assert "another user ('1000')" in await get_refusal_reason(host, "user")
        assert "not built in 2 s" in await get_refusal_reason(host, "slow")
    assert len(list_cached_roots(cache)) == 2
