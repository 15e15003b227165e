import errno
import io
import subprocess
import tarfile

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from gym_host import EpisodeError
from gym_host_sandbox import patches
from gym_host_sandbox.snapshots import encode_snapshot

NAMES = st.sampled_from(["a", "b c", 'é\n"', "d/e", "d/f/g", "-h", ".gitattributes", "\udcff"])
CONTENTS = st.lists(st.sampled_from([b"x", b"\n", b"\r\n", b"\0", b"\xe9", b"diff --git ", b"* -text"])).map(b"".join)
TREES = st.dictionaries(NAMES, st.tuples(st.sampled_from([0o100644, 0o100755]), CONTENTS))


def create_archive(tree, **links):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, target in links.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, str(target)
            archive.addfile(member)
        for name, (mode, content) in tree.items():
            member = tarfile.TarInfo(name)
            member.mode, member.size = mode & 0o777, len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@seed(0)
@settings(max_examples=25, deadline=None)
@given(TREES, TREES)
def test_applying_a_patch_reproduces_the_new_tree(old, new):
    patch = patches.create_patch(create_archive(old), create_archive(new))
    assert bool(patch) == (old != new)
    if patch:
        deleted, archive = patches.apply_patch(create_archive(old), patch)
        assert {name: file for name, file in old.items() if name not in deleted} | patches._read_tree(archive) == new


async def test_diff_is_a_patch_for_git_and_has_a_size_limit(create_sandbox, tmp_path, monkeypatch):
    (tmp_path / "a").write_text("one\n")
    sandbox = await create_sandbox(files={"a": tmp_path / "a"})
    await sandbox.run("echo two >>a")
    subprocess.run(["git", "apply"], input=await sandbox.diff(), text=True, cwd=tmp_path, check=True)
    assert (tmp_path / "a").read_text() == "one\ntwo\n"
    monkeypatch.setattr(patches, "MAX_PATCH_BYTES", 10)
    with pytest.raises(OSError, check=lambda error: error.errno == errno.EFBIG):
        await sandbox.diff()


async def test_snapshot_keeps_deletions_from_the_root(create_sandbox, small_root):
    sandbox, twin = await create_sandbox(root=small_root), await create_sandbox(root=small_root)
    await sandbox.run("rm -r /srv /etc/motd; mkdir /srv; echo new >/srv/new; chmod 0 /srv/new")
    assert {"/etc/motd", "/srv/new"} <= set(await sandbox.list_changed_paths())
    await twin.restore(await sandbox.snapshot())
    for run in (twin.run, twin.verify):
        assert (await run("ls /etc/motd; stat -c '%n %a %s' /srv/*")).stdout == "/srv/new 0 4\n"


async def test_snapshot_beyond_the_limit_leaves_the_sandbox_usable(sandbox, monkeypatch):
    monkeypatch.setattr("gym_host_sandbox.bubblewrap.filesystem.MAX_SNAPSHOT_BYTES", 100_000)
    await sandbox.run("truncate -s 1G big")
    with pytest.raises(EpisodeError, match="exceed the limit of 100000 bytes"):
        await sandbox.snapshot()
    assert (await sandbox.run("rm big")).exit_code == 0 and await sandbox.snapshot()


async def test_crafted_snapshot_writes_nothing_outside_the_sandbox(create_sandbox, tmp_path):
    sandbox, file = await create_sandbox(disk="1MiB"), (0o644, b"x")
    for archive in (
        create_archive({"link/new": file}, link=tmp_path),
        create_archive({"link": file}, link=tmp_path / "new"),
        create_archive({f"../../../..{tmp_path}/new": file}),
        create_archive({f"{tmp_path}/new": file}),
        create_archive({}, proc="/oldroot/proc"),
        create_archive({"big": (0o644, bytes(2 << 20))}),
        b"not an archive",
    ):
        with pytest.raises(ValueError, match="cannot be restored"):
            await sandbox.restore(encode_snapshot("bubblewrap", archive, []))
    assert list(tmp_path.iterdir()) == [] and (await sandbox.run("ls")).exit_code == 0


async def test_excluded_files_do_not_count_towards_the_download_limit(sandbox, tmp_path):
    await sandbox.run("mkdir -p out/a/.venv; echo kept >out/a/kept; truncate -s 1M out/a/.venv/big out/big.log")
    await sandbox.download("out", tmp_path, max_bytes=100_000, exclude=[".venv", "*.log"])
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "kept"]
