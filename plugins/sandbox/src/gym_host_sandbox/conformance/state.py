"""Diffs and snapshots."""

import pytest

from gym_host_sandbox import Sandbox
from gym_host_sandbox.conformance.fixtures import COUNT_SLEEPS, WAIT_FOR_SLEEP, CreateSandbox, SandboxFixtures

_FILES = {"edited": "one\ntwo\n", "deleted/file": "old\n", "script": "echo\n", "same": "same\n", "replaced/old": "old"}
_CHANGE_FILES = (
    "echo three >>edited; rm -r deleted replaced; mkdir replaced; chmod +x script; ln -s edited link; "
    "printf '\\0\\1' >binary; printf 'caf\\xe9\\n' >latin; echo new >'replaced/a é\n\"'; ln binary hard"
)
_DESCRIBE_FILES = 'shopt -s globstar; for f in **; do stat -c \'%N %F %a\' "$f"; [ -f "$f" ] && sha256sum "$f"; done'


class StateTests(SandboxFixtures):
    async def test_diff_reproduces_the_working_directory(self, create_sandbox: CreateSandbox) -> None:
        sandbox, twin = await create_sandbox(files=_FILES), await create_sandbox(files=_FILES)
        assert await sandbox.diff() == ""
        await sandbox.run(_CHANGE_FILES)
        patch = await sandbox.diff()
        assert "--- a/edited\n+++ b/edited\n@@ -1,2 +1,3 @@\n one\n two\n+three\n" in patch and "same" not in patch
        await twin.apply_diff(patch)
        assert await twin.run(_DESCRIBE_FILES) == await sandbox.run(_DESCRIBE_FILES)
        with pytest.raises(ValueError, match="does not apply"):
            await twin.apply_diff(patch)

    async def test_diff_excludes_the_setup_before_the_first_tool_call(self, sandbox: Sandbox) -> None:
        bash, *_ = sandbox.tools()
        await sandbox.run("echo setup >prepared")
        await bash("echo agent >answer; mkdir .git; echo hidden >.git/config; echo outside >/tmp/outside")
        assert [line for line in (await sandbox.diff()).splitlines() if line[0] == "+"] == ["+++ b/answer", "+agent"]
        assert {"/work/answer", "/tmp/outside"} <= set(await sandbox.list_changed_paths())
        await bash("rm -r /work")
        assert "\n-setup\n" in await sandbox.diff()

    async def test_diff_is_empty_if_the_agent_called_no_tool(self, sandbox: Sandbox) -> None:
        sandbox.tools()
        await sandbox.write("prepared", "setup")
        assert await sandbox.diff() == ""

    async def test_restore_reproduces_the_files_and_the_shell(self, create_sandbox: CreateSandbox) -> None:
        sandbox, twin = [await create_sandbox(files=_FILES, env={"KEY": "hunter2"}) for _ in range(2)]
        assert await sandbox.snapshot() is None
        await sandbox.tools()[0](f"{_CHANGE_FILES}; echo outside >/tmp/outside; cd /tmp; N=1; sleep 60 &")
        await sandbox.run(WAIT_FOR_SLEEP)
        snapshot, expected = await sandbox.snapshot(), await sandbox.run(_DESCRIBE_FILES)
        assert snapshot is not None and b"hunter2" not in snapshot
        assert (await sandbox.run(COUNT_SLEEPS)).stdout == "1\n"
        bash, *_ = twin.tools()
        for _ in range(2):
            await bash("echo extra | tee /work/extra /work/same /tmp/extra; N=2; sleep 60 &")
            await twin.restore(snapshot)
            assert await twin.run(_DESCRIBE_FILES) == await twin.verify(_DESCRIBE_FILES) == expected
            assert (
                await bash(f"{COUNT_SLEEPS}; cat outside extra 2>&-; echo $N $KEY")
            ).output == "0\noutside\n1 hunter2\n"
        await twin.restore(None)
        assert await twin.diff() == ""

    async def test_restore_rejects_a_malformed_snapshot(self, sandbox: Sandbox) -> None:
        await sandbox.write("file", "kept")
        snapshot = await sandbox.snapshot() or b""
        for malformed in (b"", snapshot[:-1], snapshot.replace(b"kept", b"lost"), b'{"backend": "other"}'):
            with pytest.raises(ValueError, match="cannot be restored"):
                await sandbox.restore(malformed)
        assert await sandbox.read("file") == "kept"

    @pytest.mark.parametrize("command", ["sleep 60 &", "setsid sleep 60 &>/dev/null &", "echo data >/dev/shm/.file"])
    async def test_state_that_a_snapshot_omits_is_detected(self, sandbox: Sandbox, command: str) -> None:
        assert not await sandbox.has_unsaved_state()
        await sandbox.tools()[0]("echo data | cat >file")
        assert not await sandbox.has_unsaved_state()
        await sandbox.tools()[0](command)
        assert await sandbox.has_unsaved_state()
