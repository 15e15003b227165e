"""Commands, files, and the members of `AgentSandbox`."""

import asyncio
import errno
from pathlib import Path

import pytest

from gym_host import EpisodeError
from gym_host_sandbox import CommandResult, Sandbox
from gym_host_sandbox.conformance.fixtures import COUNT_SLEEPS, WAIT_FOR_SLEEP, CreateSandbox, SandboxFixtures


class CommandTests(SandboxFixtures):
    async def test_run_returns_stdout_stderr_and_exit_code(self, sandbox: Sandbox) -> None:
        result = await sandbox.run('cat; echo "$NAME" >&2; pwd; exit 3', input="in ✓\n", env={"NAME": "a 'b' $(c)"})
        assert result == CommandResult(3, "in ✓\n/work\n", "a 'b' $(c)\n", False)
        assert (await sandbox.run("printf '\\xff'; echo $NAME")).stdout == "\ufffd\n"
        assert (await sandbox.run("echo one\nnothing")).stderr == "bash: line 2: nothing: command not found\n"
        assert (await sandbox.run("echo \0")).exit_code == 2
        assert (await sandbox.run(f"echo {'x' * 300_000} | wc -c")).stdout == "300001\n"
        assert (await sandbox.run("echo unread", input="x" * 3_000_000)).stdout == "unread\n"

    async def test_commands_run_concurrently(self, sandbox: Sandbox) -> None:
        waiting, _ = await asyncio.gather(
            sandbox.run("until [ -e go ]; do sleep 0.01; done; echo on"), sandbox.run("touch go")
        )
        assert waiting.stdout == "on\n"

    async def test_timeout_kills_the_commands_process_tree_and_no_other_process(self, sandbox: Sandbox) -> None:
        await sandbox.run("sleep 60 &")
        result = await sandbox.run("echo so far; (sleep 60 &); setsid -w sleep 60 & timeout 99 sleep 60", timeout=2)
        assert (result.timed_out, result.exit_code, result.stdout) == (True, 137, "so far\n")
        assert (await sandbox.run(f"until [ $({COUNT_SLEEPS}) = 1 ]; do :; done", timeout=20)).exit_code == 0

    async def test_cancelling_run_kills_the_command(self, sandbox: Sandbox) -> None:
        running = asyncio.create_task(sandbox.run("sleep 60"))
        await sandbox.run(WAIT_FOR_SLEEP)
        running.cancel()
        assert (await sandbox.run(f"while {COUNT_SLEEPS}; do :; done", timeout=20)).exit_code == 0

    async def test_background_process_can_write_output_after_its_command_exits(self, sandbox: Sandbox) -> None:
        await sandbox.run("(until [ -e go ]; do sleep 0.01; done; seq 20000 && echo alive >done) &")
        result = await sandbox.run("touch go; until [ -s done ]; do sleep 0.01; done; cat done", timeout=30)
        assert result.stdout == "alive\n"

    async def test_sandbox_works_after_the_agent_kills_every_process(self, sandbox: Sandbox) -> None:
        await sandbox.run("echo kept >file; kill -9 -1")
        assert (await sandbox.run("cat file")).stdout == (await sandbox.verify("cat file")).stdout == "kept\n"

    async def test_close_ends_a_running_command_and_rejects_later_ones(self, sandbox: Sandbox) -> None:
        running = asyncio.create_task(sandbox.run("sleep 60"))
        await sandbox.run(WAIT_FOR_SLEEP)
        await asyncio.gather(sandbox.close(), sandbox.close())
        await asyncio.wait_for(asyncio.gather(running, return_exceptions=True), 30)
        with pytest.raises(EpisodeError, match="closed"):
            await sandbox.run("true")

    async def test_initial_files_and_write_accept_text_bytes_and_paths(
        self, create_sandbox: CreateSandbox, tmp_path: Path
    ) -> None:
        (tmp_path / "sub").mkdir()
        (tmp_path / "sub/run").write_text("echo ran")
        (tmp_path / "sub/run").chmod(0o700)
        (tmp_path / "link").symlink_to("sub/run")
        files = {"a/b.txt": "é", "/data/c": b"\xff", "first": tmp_path, "s": "#!/bin/bash"}
        sandbox = await create_sandbox(workdir="/app", files=files)
        await sandbox.write("later", tmp_path)
        await sandbox.write("one/run", tmp_path / "sub/run")
        await sandbox.write("-odd $(name)\n'", "text")
        result = await sandbox.run("first/link; later/link; one/run; ./s && rm -r first later && ls /app/a")
        assert result.stdout == "ran\nran\nran\nb.txt\n"
        assert [await sandbox.read("a/b.txt"), await sandbox.read_bytes("/data/c")] == ["é", b"\xff"]
        assert await sandbox.read("-odd $(name)\n'") == "text"
        with pytest.raises(FileNotFoundError):
            await sandbox.read("none")

    async def test_download_copies_regular_files_within_its_limit(self, sandbox: Sandbox, tmp_path: Path) -> None:
        await sandbox.run("mkdir -p out/sub; echo a >out/sub/a; ln out/sub/a out/b; ln -s /etc/passwd out/link")
        await sandbox.download("out", tmp_path / "directory")
        await sandbox.download("out/b", tmp_path / "new/file")
        copied = {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
        assert copied == dict.fromkeys(("directory/sub/a", "directory/b", "new/file"), "a\n")
        await sandbox.run("truncate -s 1G out/big")
        for path, expected_errno in {"out": errno.EFBIG, "out/big": errno.EFBIG, "none": errno.ENOENT}.items():
            with pytest.raises(OSError, check=lambda error: error.errno == expected_errno):  # noqa: B023
                await sandbox.download(path, tmp_path / "refused", max_bytes=100_000)
        assert not (tmp_path / "refused").exists()

    async def test_tools_keep_the_shell_state_and_edit_files(self, create_sandbox: CreateSandbox) -> None:
        bash, read_file, write_file, edit_file = (await create_sandbox(env={"A": "a", "B": "b"})).tools()
        await bash("cd /tmp; unset A; C=c")
        await write_file("~/notes", "one two")
        await edit_file("~/notes", "two", "three")
        assert (await bash("echo $PWD $A $B $C; cat ~/notes")).output == "/tmp b c\none three"
        assert (await read_file("none")).is_error

    async def test_bound_path_is_read_only_and_hidden_from_the_verifier(self, sandbox: Sandbox, tmp_path: Path) -> None:
        (tmp_path / "program").mkdir(0o755)
        (tmp_path / "program/run").write_text("echo ran")
        (tmp_path / "program/run").chmod(0o777)
        (tmp_path / "beside").write_text("secret")
        await sandbox.write("kept", "kept")
        await sandbox.bind(tmp_path / "program")
        result = await sandbox.run(f"{tmp_path}/program/run; ls {tmp_path}; cat kept; echo >{tmp_path}/program/run")
        assert result.stdout == "ran\nprogram\nkept" and "Read-only" in result.stderr
        assert (await sandbox.verify(f"{tmp_path}/program/run")).exit_code == 127

    async def test_the_agent_reaches_the_listener_and_the_verifier_does_not(self, sandbox: Sandbox) -> None:
        async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write((await reader.readline()).upper())
            writer.close()

        listener, url = await sandbox.listen()
        call = f"exec 5<>/dev/tcp/{url.removeprefix('http://').replace(':', '/')} && echo hello >&5 && cat <&5"
        async with await asyncio.start_unix_server(handle_connection, sock=listener):
            results = [await sandbox.run(call), await sandbox.verify(call, timeout=10), await sandbox.run(call)]
        assert [result.stdout for result in results] == ["HELLO\n", "", "HELLO\n"]
