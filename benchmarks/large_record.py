"""The memory cost of a large episode record: `python benchmarks/large_record.py [MIB]`, by default 256.

Each interface runs one episode in a separate process, with a tool that returns 1 MiB of text. Reports the increase in
peak resident memory (Linux's `VmHWM`) during the episode, divided by the record size. Then times a turn whose tool
outputs are in reverse order, at two call counts.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from gym_host import Host
from gym_host.testing import ScriptedModel
from harness import BENCHMARK_DIRECTORY, MIB, Report, main, run_gym_host
from pages_plugin import Pages


def read_peak_rss(pid: int | str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def make_page_calls(count: int) -> list[dict[str, Any]]:
    return [ScriptedModel.call("page") for _ in range(count)]


@asynccontextmanager
async def measure_server_memory(report: Report, label: str, page_count: int, *flags: str) -> AsyncIterator[Any]:
    with run_gym_host(
        "--plugin", BENCHMARK_DIRECTORY / "pages_plugin.py", "--max-record-bytes", 2 * page_count * MIB, *flags
    ) as host:
        async with aiohttp.ClientSession(host.url, cookie_jar=aiohttp.CookieJar(unsafe=True)) as http:

            async def post_json(path: str, body: Any, headers: dict[str, str] | None = None) -> bytes:
                """Return the first bytes of the response body."""
                async with http.post(path, json=body, headers=headers, raise_for_status=True) as response:
                    chunks = [chunk[:10_000] async for chunk in response.content.iter_any()]
                return b"".join(chunks[:2])

            before = read_peak_rss(host.process.pid)
            yield post_json
        report.add_result(
            f"peak / record, {label}", (read_peak_rss(host.process.pid) - before) / (page_count * MIB), "x", at_most=2.5
        )


async def measure_host_memory(page_count: int, method: str) -> None:
    async with Host([Pages], max_record_bytes=2 * page_count * MIB) as host:
        episode, before = await host.open_episode(), read_peak_rss("self")
        for _ in range(page_count):
            await (episode.call("page") if method == "call" else episode.turn(make_page_calls(1)))
        result = (await episode.turn("Done.")).result
        assert result is not None and len(result.tool_calls) == page_count
        print((read_peak_rss("self") - before) / (page_count * MIB))


async def measure_eval_peak_rss(model_url: str, max_record_bytes: int) -> int:
    with tempfile.TemporaryDirectory() as directory:
        flags = (
            "--plugin",
            BENCHMARK_DIRECTORY / "pages_plugin.py",
            "--model-url",
            model_url,
            "--model",
            "m",
            "--max-steps",
            1,
        )
        flags += ("--max-record-bytes", max_record_bytes, "-o", Path(directory, "out.jsonl"))
        command = [sys.executable, "-m", "gym_host", "eval", *map(str, flags)]
        pid = os.posix_spawn(sys.executable, command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
        _, status, usage = await asyncio.to_thread(os.wait4, pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


async def time_reversed_turn(count: int) -> float:
    tool_calls = make_page_calls(count)
    outputs = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": ""} for call in reversed(tool_calls)
    ]
    async with Host([Pages]) as host:
        episode, started = await host.open_episode(), time.process_time()
        await episode.turn(tool_calls + outputs)
        return time.process_time() - started


async def measure(report: Report) -> None:
    page_count = int(sys.argv[1]) if sys.argv[1:] else 256
    async with measure_server_memory(report, "/v1/episodes, calls with the token", page_count) as post_json:
        state = json.loads(await post_json("/v1/episodes", {}))
        for _ in range(page_count):
            await post_json("/page", {}, state["tool_accesses"][0]["headers"])
        await post_json(f"/v1/episodes/{state['id']}/turns", {"output": "Done."})
    async with measure_server_memory(report, "/v1/episodes, calls in a turn", page_count) as post_json:
        state = json.loads(await post_json("/v1/episodes", {}))
        for output in (make_page_calls(page_count), "Done."):
            await post_json(f"/v1/episodes/{state['id']}/turns", {"output": output})
    async with measure_server_memory(report, "/verify", page_count) as post_json:
        await post_json("/seed_session", {"task_id": "t"})
        for _ in range(page_count):
            await post_json("/page", {})
        await post_json("/verify", {"response": {"output": []}})
    async with (
        ScriptedModel([make_page_calls(page_count)]) as model,
        measure_server_memory(
            report, "/run", page_count, "--model-url", model.url, "--model", "m", "--max-steps", "1"
        ) as post_json,
    ):
        await post_json("/run", {"task_id": "t"})
    async with ScriptedModel([make_page_calls(page_count)]) as model:
        ratio = await measure_eval_peak_rss(model.url, 2 * page_count * MIB) / (page_count * MIB)
    report.add_result("whole peak / record, the larger of eval's two processes", ratio, "x", at_most=2.5)
    for method in ("call", "turn"):
        ratio = float(subprocess.check_output([sys.executable, __file__, str(page_count), method]))
        report.add_result(f"peak / record, Host, {method}()", ratio, "x", at_most=2.5)
    short_seconds, long_seconds = [min([await time_reversed_turn(count) for _ in range(3)]) for count in (2_000, 8_000)]
    report.add_result(
        "turn with outputs in reverse order, 8,000 / 2,000 calls", long_seconds / short_seconds, "x", at_most=8
    )


if __name__ == "__main__":
    if sys.argv[2:]:
        asyncio.run(measure_host_memory(int(sys.argv[1]), sys.argv[2]))
    else:
        main(measure)
