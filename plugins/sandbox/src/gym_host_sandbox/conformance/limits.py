"""Resource limits, and isolation from other sandboxes. Every program is bounded."""

import asyncio
import socket
import time

from gym_host_sandbox import Sandbox
from gym_host_sandbox.conformance.fixtures import CALL_SERVER, START_SERVER, CreateSandbox, SandboxFixtures

_HOLD_MEMORY = 'python3 -Sc \'import time; data = b"x" * (30 << 20); time.sleep(2); print("held")\''
_RESERVE_MEMORY = """
import mmap, threading
mapping, done = mmap.mmap(-1, 3 << 30, flags=mmap.MAP_PRIVATE), threading.Event()
for _ in range(300):
    threading.Thread(target=done.wait).start()
done.set()
print("started")
"""


class LimitTests(SandboxFixtures):
    async def test_memory_is_limited_in_sum(self, create_sandbox: CreateSandbox) -> None:
        sandbox = await create_sandbox(memory="64MiB")
        assert (await sandbox.run(f"for n in 1 2 3 4; do {_HOLD_MEMORY} & done; wait")).stdout.count("held") <= 2
        assert (await sandbox.verify(_HOLD_MEMORY.replace("(2)", "(0.1)"))).stdout == "held\n"

    async def test_untouched_memory_and_files_do_not_count_as_memory(self, create_sandbox: CreateSandbox) -> None:
        sandbox = await create_sandbox(memory="64MiB")
        result = await sandbox.run("head -c 100M /dev/zero >big && python3 -S -", input=_RESERVE_MEMORY)
        assert (result.stdout, result.stderr) == ("started\n", "")

    async def test_process_limit_is_per_sandbox(self, create_sandbox: CreateSandbox) -> None:
        sandbox, other = await create_sandbox(processes=16), await create_sandbox(processes=16)
        spawn = "import os\nfor n in range(100): os.posix_spawnp('sleep', ['sleep', '60'], {}); print(n, flush=True)"
        assert 4 <= len((await sandbox.run("exec python3 -S -", input=spawn)).stdout.split()) < 100
        assert (await other.run("true & true & wait; echo fine")).stdout == "fine\n"

    async def test_output_beyond_the_limit_is_truncated_in_the_middle(self, create_sandbox: CreateSandbox) -> None:
        sandbox = await create_sandbox(output=1024)
        result = await sandbox.run("echo first; head -c 1000000 /dev/zero | tr '\\0' x; echo last")
        assert result.stdout == f"first\n{'x' * 506}\n[... 998987 bytes of output were cut here ...]\n{'x' * 507}last\n"
        assert result.truncated

    async def test_blocked_event_loop_does_not_use_up_a_timeout(self, sandbox: Sandbox) -> None:
        running = asyncio.create_task(sandbox.run("sleep 0.2; until [ -e go ]; do :; done; seq 100000", timeout=3))
        await sandbox.run("touch go")
        time.sleep(3)
        result = await running
        assert (result.timed_out, len(result.stdout.split())) == (False, 100_000)

    async def test_each_sandbox_has_its_own_ports(self, create_sandbox: CreateSandbox) -> None:
        first, second = await create_sandbox(), await create_sandbox()
        await first.run(START_SERVER)
        assert (await second.run(CALL_SERVER)).exit_code == 1
        assert (await second.verify(f"{START_SERVER}; {CALL_SERVER}", timeout=30)).stdout == "served"
        with socket.create_server(("127.0.0.1", 0)) as server:
            assert (await first.run(f"echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]}")).exit_code == 1

    async def test_system_calls_are_filtered(self, sandbox: Sandbox) -> None:
        command = "grep ^Seccomp: /proc/self/status"
        assert (await sandbox.run(command)).stdout == (await sandbox.verify(command)).stdout == "Seccomp:\t2\n"
