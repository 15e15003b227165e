"""`verify()` in each of its modes, and the cheats that it stops."""

import asyncio
from pathlib import Path

from gym_host_sandbox import Sandbox
from gym_host_sandbox.conformance.fixtures import (
    CALL_SERVER,
    COUNT_SLEEPS,
    START_SERVER,
    CreateSandbox,
    SandboxFixtures,
)


class VerificationTests(SandboxFixtures):
    async def test_verify_kills_the_agents_processes_first(self, sandbox: Sandbox) -> None:
        await sandbox.run("setsid sleep 60 & (trap '' TERM; while :; do echo 1 >reward; sleep 0.01; done) &")
        assert (await sandbox.verify(f"echo 0 >reward; sleep 0.1; cat reward; {COUNT_SLEEPS}")).stdout == "0\n0\n"
        assert (await sandbox.run(COUNT_SLEEPS)).stdout == "0\n"

    async def test_verifier_files_and_processes_are_discarded(self, sandbox: Sandbox) -> None:
        await sandbox.write("mine", "agent")
        await sandbox.verify("cp test.sh /tmp; cp test.sh /dev/shm; rm mine; sleep 60 &", files={"test.sh": "expected"})
        result = await sandbox.run(f"ls . {{/tmp,/dev/shm}}/test.sh; {COUNT_SLEEPS}; cat mine")
        assert result.stdout == ".:\nmine\n0\nagent"
        assert (await sandbox.verify("ls")).stdout == "mine\n"

    async def test_verifier_files_override_the_agents_and_are_read_only(self, sandbox: Sandbox, tmp_path: Path) -> None:
        (tmp_path / "test_a.py").write_text("strict ")
        await sandbox.run("mkdir -p tests deep/test_b.py; echo weak | tee tests/test_a.py tests/conftest.py deep/mine")
        weaken = "for f in tests/test_a.py deep/test_b.py; do echo weak >$f; rm $f; done"
        result = await sandbox.verify(
            f"{weaken}; cat tests/* deep/test_b.py deep/mine", files={"tests": tmp_path, "deep/test_b.py": "strict "}
        )
        assert result.stdout == "strict strict weak\n"

    async def test_writable_verifier_files_can_be_changed(self, sandbox: Sandbox, tmp_path: Path) -> None:
        (tmp_path / "a").write_text("a")
        await sandbox.write("/tests/planted", "planted")
        command = "printf b >>/tests/a; printf c >/tests/c; cat /tests/*"
        assert (await sandbox.verify(command, files={"/tests": tmp_path}, writable=True)).stdout == "abc"
        assert (await sandbox.run("ls /tests")).stdout == "planted\n" and (tmp_path / "a").read_text() == "a"

    async def test_results_directory_starts_empty(self, sandbox: Sandbox) -> None:
        for command in ("mkdir -p /logs/tests; echo 1 >/logs/tests/reward.txt", "mv /logs /mine; ln -s /mine /logs"):
            await sandbox.run(command)
            assert (await sandbox.verify("true", results="/logs/tests")).files == {}
        write = "cd /logs/tests; echo 0 >reward.txt; truncate -s 20M huge.log; mkdir sub; ln -s /etc/passwd link"
        assert (await sandbox.verify(write, results="/logs/tests", in_place=True)).files == {"reward.txt": b"0\n"}
        result = await sandbox.verify(f"{write}; chmod 0 reward.txt .", results="/logs/tests")
        assert result.files == {"reward.txt": b"0\n"}

    async def test_keep_processes_shares_only_the_network(self, sandbox: Sandbox) -> None:
        await sandbox.run(
            f"echo mine >file; mkdir /out; {START_SERVER}; while :; do echo 1 >/out/a; sleep 0.01; done &"
        )
        command = f"echo 0 >/out/a; sleep 0.1; cat file; rm file; {CALL_SERVER}"
        result = await sandbox.verify(command, results="/out", keep_processes=True)
        assert (result.stdout, result.files) == ("mine\nserved", {"a": b"0\n"})
        assert (await sandbox.run(f"cat file; {CALL_SERVER}")).stdout == "mine\nserved"
        assert (await sandbox.verify(CALL_SERVER)).stdout == ""

    async def test_in_place_runs_among_the_agents_processes(self, sandbox: Sandbox, tmp_path: Path) -> None:
        (tmp_path / "a").write_text("test ")
        await sandbox.run(f"mkdir /tests /out; echo planted | tee /tests/b /out/b; {START_SERVER}")
        command = f"cat /tests/*; {CALL_SERVER}; touch /tests/new && echo 1 | tee /out/a >kept"
        result = await sandbox.verify(command, files={"/tests": tmp_path}, results="/out", in_place=True)
        assert (result.stdout, result.files) == ("test served", {"a": b"1\n"})
        assert (await sandbox.run("cat kept /tests/* /out/*")).stdout == "1\n"

    async def test_verify_applies_timeout_input_and_env(self, create_sandbox: CreateSandbox) -> None:
        sandbox = await create_sandbox(env={"A": "a", "B": "b"})
        result = await sandbox.verify("echo $A $B; cat; sleep 60", env={"B": "test"}, input="in", timeout=2)
        assert (result.stdout, result.timed_out) == ("a test\nin", True)

    async def test_verify_keeps_a_long_output(self, sandbox: Sandbox) -> None:
        result = await sandbox.verify("seq 300000")
        assert result.stdout.split() == [str(number) for number in range(1, 300_001)] and not result.truncated

    async def test_verify_recreates_a_deleted_working_directory(self, create_sandbox: CreateSandbox) -> None:
        sandbox = await create_sandbox(files={"calc.py": ""})
        await sandbox.run("rm -r /work")
        assert await sandbox.verify("ls") == await sandbox.verify("true")

    async def test_write_that_overlaps_verify_completes(self, sandbox: Sandbox) -> None:
        await sandbox.run("true")
        writing = asyncio.create_task(sandbox.write("big", bytes(20_000_000)))
        await asyncio.sleep(0)
        assert (await sandbox.verify("wc -c <big")).stdout == "20000000\n"
        await writing

    async def test_cancelled_verify_leaves_no_verifier_files(self, sandbox: Sandbox) -> None:
        await sandbox.write("mine", "agent")
        verifying = asyncio.create_task(sandbox.verify("sleep 60", files={"secret": "test"}))
        await asyncio.sleep(0.2)
        verifying.cancel()
        assert (await sandbox.run("cat *")).stdout == "agent"
