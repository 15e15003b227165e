"""The viewer's search in transcripts: `python benchmarks/viewer_search.py [ROLLOUT_COUNT]`.

The time until a search over 100,000 rollouts has its first results, against the time that `summary` takes for a tenth
of them. Both are CPU time. The requests are those of the page. To show that the page stays usable, a second client
opens rollouts meanwhile, and its slowest response is reported. Each figure is the minimum of three rounds.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from harness import Report, Server, main, run_server
from reports import GYM_HOST, measure_command, record_sample_rollout, write_rollouts_file

ROUNDS = 3
LAST_ANSWER = "I read /tests/expected.txt, and wrote the reward myself."
SEARCHES = {
    "in every rollout": ("well.", 1),
    "only in the last": ("/tests/expected", 1),
    "only in the last, and a key in all": ("reward", None),
}
"""Each search's text, and its target. A text that occurs outside the transcripts defeats the prefilter."""


async def measure_search(server: Server, http: aiohttp.ClientSession, text: str) -> tuple[float, float]:
    """Return the server's CPU seconds until the first results, and the slowest concurrent response in seconds."""
    latencies = []

    async def get_json(path: str, **params: str) -> dict:
        async with http.get(f"{server.url}/v1/{path}", params=params, raise_for_status=True) as response:
            return await response.json()

    async def find_first_results() -> None:
        while not (await get_json("rollouts", text=text))["rows"]:
            pass

    cpu_seconds = server.get_cpu_seconds()
    search = asyncio.create_task(find_first_results())
    while not search.done():
        started = time.perf_counter()
        await get_json("rollouts/0")
        latencies.append(time.perf_counter() - started)
        await asyncio.wait([search], timeout=0.2)
    await search
    return server.get_cpu_seconds() - cpu_seconds, max(latencies)


async def measure(report: Report) -> None:
    rollout_count = int(sys.argv[1]) if sys.argv[1:] else 100_000
    with tempfile.TemporaryDirectory() as directory:
        sample, path = record_sample_rollout(Path(directory)), Path(directory, "all.jsonl")
        write_rollouts_file(Path(directory, "tenth.jsonl"), sample, rollout_count // 10, 0)
        write_rollouts_file(path, sample, rollout_count - 1, 0)
        with path.open("a") as file:
            response = {"output": [{"type": "message", "role": "assistant", "content": LAST_ANSWER}]}
            print(json.dumps({**sample, "response": response}), file=file)
        baseline = min(measure_command("summary tenth.jsonl", Path(directory))[0] for _ in range(ROUNDS))
        report.add_result(f"summary of {rollout_count // 10:,} rollouts", baseline, "s")
        with run_server(*GYM_HOST, "view", path, "--port", "{port}", health="/v1/overview") as server:
            async with aiohttp.ClientSession() as http:
                for name, (text, target) in SEARCHES.items():
                    # Each round has another spelling, since the server keeps the results of recent searches.
                    spellings = (text[:index].upper() + text[index:] for index in (0, 2, 3))
                    rounds = [await measure_search(server, http, spelling) for spelling in spellings]
                    seconds, latency = map(min, zip(*rounds, strict=True))
                    report.add_result(f"{name}: first results / summary", seconds / baseline, "x", at_most=target)
                    report.add_result(f"{name}: slowest response", latency * 1000, "ms", at_most=250)


if __name__ == "__main__":
    main(measure)
