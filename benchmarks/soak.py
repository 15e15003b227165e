"""A soak test with faulty clients: `python benchmarks/soak.py [steady|kill|state-dir] [EPISODES] [KILL_INTERVAL]`.

64 clients run 200,000 episodes of three calls each through the shared port of two workers, so about half of the
requests are forwarded. In one episode in ten the client abandons it after the first call, in one it disconnects during
a call and retries, and in one it sends every request twice. With `kill`, a worker is also killed every three seconds,
and its episodes are retried. `state-dir` is `kill` with `--state-dir`, where no episode may be lost. Each cleanup
appends its episode's notes to a ledger file, and `audit_ledger` compares them with the notes that the clients sent.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from harness import BENCHMARK_DIRECTORY, MIB, Report, Server, build_post_request, main, read_response, run_gym_host

CLIENT_COUNT = 64
IDLE_TIMEOUT = 10
KILL_INTERVAL = float(sys.argv[3]) if sys.argv[3:] else 3
"""On a loaded machine a worker may need longer than this to start."""
BEHAVIORS = ["normal"] * 7 + ["abandon", "disconnect", "duplicate"]


class EpisodeLostError(Exception):
    """The host returned status 410: the episode is not running."""


@dataclass
class SoakState:
    sent_notes: dict[tuple[int, str], list[str]] = field(default_factory=dict)
    """Each episode's notes, by its process id and rollout id."""
    killed_pids: set[int] = field(default_factory=set)
    lost_episode_pids: list[int] = field(default_factory=list)
    """The process id of each episode that was lost."""
    wrong_response_count: int = 0


class SoakClient:
    def __init__(self, port: int, soak_state: SoakState) -> None:
        self._port = port
        self._soak_state = soak_state
        self._connection: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def run_episode(self, rollout_id: str, behavior: str) -> None:
        soak_state, send_count = self._soak_state, 2 if behavior == "duplicate" else 1
        for _ in range(send_count):
            state = await self._request_json(
                build_post_request("/v1/episodes", {"episode_id": rollout_id}, {"Idempotency-Key": rollout_id})
            )
        owner_pid, auth_headers = int(state["input"][0]["content"]), state["tool_accesses"][0]["headers"]
        notes = soak_state.sent_notes[owner_pid, rollout_id] = []
        try:
            for number in range(1, 2 if behavior == "abandon" else 4):
                notes.append(f"{rollout_id}/{number}")
                should_disconnect = behavior == "disconnect" and number == 2
                arguments = {"text": notes[-1], "pause": 0.02 * should_disconnect}
                call = build_post_request("/note", arguments, {**auth_headers, "Idempotency-Key": str(number)})
                if should_disconnect:
                    await self._send(call)
                    await asyncio.sleep(0.01)
                    self.disconnect()
                for _ in range(send_count):
                    soak_state.wrong_response_count += await self._request_json(call) != number
            for _ in range(0 if behavior == "abandon" else send_count):
                turn = build_post_request(
                    f"/v1/episodes/{state['id']}/turns", {"output": "Done."}, {"Idempotency-Key": "turn"}
                )
                calls = (await self._request_json(turn))["result"]["tool_calls"]
                soak_state.wrong_response_count += [call["arguments"]["text"] for call in calls] != notes
        except EpisodeLostError:
            soak_state.lost_episode_pids.append(owner_pid)
            await self.run_episode(f"{rollout_id}-again", behavior)

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection[1].close()
        self._connection = None

    async def _send(self, request: bytes) -> asyncio.StreamReader:
        if self._connection is None or self._connection[1].is_closing():
            self._connection = await asyncio.open_connection("127.0.0.1", self._port)
        self._connection[1].write(request)
        return self._connection[0]

    async def _request_json(self, request: bytes) -> Any:
        """Return the decoded response. Retry connection errors and status 502, but only if a worker was killed."""
        for _ in range(10):
            try:
                status, body = await read_response(await self._send(request))
            except ConnectionError, asyncio.IncompleteReadError:
                self.disconnect()
                status, body = 0, b"connection lost"
            if status // 100 == 2:
                return json.loads(body)
            if status == 410:
                raise EpisodeLostError
            if not self._soak_state.killed_pids or status not in (0, 502):
                break
        raise RuntimeError(f"the host returned status {status}: {body[:500]!r}")


async def kill_workers(host: Server, soak_state: SoakState) -> None:
    while True:
        await asyncio.sleep(KILL_INTERVAL)
        oldest = min(host.process.children(), key=lambda worker: worker.create_time())
        soak_state.killed_pids.add(oldest.pid)
        oldest.kill()


async def run_soak_test(report: Report, name: str, episode_count: int) -> None:
    soak_state, numbers, rng, rss_samples = SoakState(), iter(range(episode_count)), random.Random(0), []

    async def run_client(host: Server) -> None:
        client = SoakClient(host.port, soak_state)
        for number in numbers:
            if name == "steady" and number in (episode_count // 2, episode_count - 1):
                rss_samples.append(host.get_rss_bytes() / MIB)
            await client.run_episode(f"e{number}", rng.choice(BEHAVIORS))
        client.disconnect()

    with tempfile.TemporaryDirectory() as directory:
        ledger = Path(directory, "ledger")
        options = ("--workers", 2, "--idle-timeout", IDLE_TIMEOUT, "--set", f"ledger={ledger}")
        if name == "state-dir":
            options += ("--state-dir", Path(directory, "state"), "--set", "use_pid=false")
        with run_gym_host(
            "--plugin", BENCHMARK_DIRECTORY / "bench_plugin.py", *options, env={"GYM_HOST_LOG_LEVEL": "error"}
        ) as host:
            started = time.perf_counter()
            kill_task = asyncio.create_task(kill_workers(host, soak_state) if name != "steady" else asyncio.sleep(0))
            await asyncio.gather(*(run_client(host) for _ in range(CLIENT_COUNT)))
            kill_task.cancel()
            report.add_result(f"{name}: episodes", episode_count)
            report.add_result(f"{name}: rate", episode_count / (time.perf_counter() - started), "episodes/s")
            await asyncio.sleep(IDLE_TIMEOUT + 2)
            lines = [line.split() for line in ledger.read_text().splitlines()]  # before shutdown runs cleanups
    audit_ledger(report, name, soak_state, lines)
    if rss_samples:
        report.add_result(f"{name}: memory half way", rss_samples[0], "MiB")
        report.add_result(f"{name}: memory at the end / half way", rss_samples[1] / rss_samples[0], "x", at_most=1.05)


def audit_ledger(report: Report, name: str, soak_state: SoakState, lines: list[list[str]]) -> None:
    cleanup_counts = Counter((int(pid), rollout_id) for pid, rollout_id, *_ in lines)
    faults = {
        "wrong answers": soak_state.wrong_response_count,
        "episodes with a lost, doubled or foreign call": sum(
            notes != soak_state.sent_notes.get((int(pid), rollout_id), []) for pid, rollout_id, *notes in lines
        ),
        "cleanups that ran twice": sum(count > 1 for count in cleanup_counts.values()),
        "cleanups missed by a living worker": sum(
            key not in cleanup_counts and key[0] not in soak_state.killed_pids for key in soak_state.sent_notes
        ),
        "episodes lost by a living worker": sum(
            pid not in soak_state.killed_pids for pid in soak_state.lost_episode_pids
        ),
    }
    if soak_state.killed_pids:
        report.add_result(f"{name}: workers killed", len(soak_state.killed_pids))
        label, limit = f"{name}: episodes lost with them, and played again", 0 if name == "state-dir" else None
        report.add_result(label, len(soak_state.lost_episode_pids), at_most=limit)
    if name == "state-dir":  # each worker that restores an episode has its own cleanups, so only the first two apply
        faults = dict(islice(faults.items(), 2))
    for fault, count in faults.items():
        report.add_result(f"{name}: {fault}", count, at_most=0)


async def measure(report: Report) -> None:
    for name in sys.argv[1:2] or ("steady", "kill", "state-dir"):
        await run_soak_test(report, name, int(sys.argv[2]) if sys.argv[2:] else 200_000)


if __name__ == "__main__":
    main(measure)
