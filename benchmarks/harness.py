"""Shared benchmark code: server processes on loopback, a lightweight load generator, and the report.

A cost is the server's CPU time (user and system, including child processes) divided by its request count. The servers
of one comparison are measured in interleaved rounds, so that noise affects them equally, and the median is reported.
"""

import asyncio
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from pydantic_core import to_json

BENCHMARK_DIRECTORY = Path(__file__).parent
MIB = 1024 * 1024
NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    process: psutil.Process
    port: int
    startup_seconds: float

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def get_cpu_seconds(self) -> float:
        """Read Linux's per-process CPU clocks, which have a much higher resolution than the ticks that psutil reads."""
        processes = self._get_process_tree()
        reaped_seconds = sum(sum(process.cpu_times()[2:4]) for process in processes)
        return reaped_seconds + sum(time.clock_gettime((~process.pid << 3) | 2) for process in processes)

    def get_rss_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._get_process_tree())

    def _get_process_tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def run_server(
    *command: object, env: Mapping[str, str] | None = None, health: str = "/health", port: int | None = None
) -> Iterator[Server]:
    """Run `command` with `{port}` substituted, yield once the `health` path responds, and terminate it on exit."""
    port = port or find_free_port()
    started = time.perf_counter()
    argv = [str(argument).replace("{port}", str(port)) for argument in command]
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, env={**os.environ, **(env or {})})
    try:
        while not _is_responding(f"http://127.0.0.1:{port}{health}"):
            if process.poll() is not None:
                raise SystemExit(f"{' '.join(argv)} exited with status {process.returncode}")
            time.sleep(0.005)
        yield Server(psutil.Process(process.pid), port, time.perf_counter() - started)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()
        process.wait()


def run_gym_host(*arguments: object, env: Mapping[str, str] | None = None) -> Any:
    """Return a context manager that runs `gym-host ARGUMENTS`."""
    return run_server(sys.executable, "-m", "gym_host", *arguments, "--port", "{port}", "--grace-period", 0, env=env)


def run_baseline(name: str) -> Any:
    """Return a context manager that runs a server from `baselines.py`: `floor`, `fastapi` or `model`."""
    return run_server(sys.executable, BENCHMARK_DIRECTORY / "baselines.py", name, "{port}")


def _is_responding(url: str) -> bool:
    try:
        with NO_PROXY_OPENER.open(url, timeout=5):
            return True
    except OSError:
        return False


def build_post_request(path: str, body: Any, headers: Mapping[str, str] | None = None) -> bytes:
    """Serialize a complete HTTP POST request."""
    content = to_json(body)
    fields = {"Host": "127.0.0.1", "Content-Type": "application/json", "Content-Length": len(content)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in {**fields, **(headers or {})}.items())
    return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + content


async def read_response(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    """Return the status code and body of the next response."""
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0])
    return int(head[9:12]), await reader.readexactly(length)


async def send_requests(
    port: int,
    requests: Sequence[bytes],
    total: int,
    *,
    connections: int = 32,
    on_response: Callable[[bytes], object] | None = None,
) -> int:
    """Send `total` requests, cycling through `requests`, over keep-alive connections. Raise on a non-2xx status."""
    indexes = iter(range(total))

    async def run_connection() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index in indexes:
            writer.write(requests[index % len(requests)])
            status, body = await read_response(reader)
            if status // 100 != 2:
                raise RuntimeError(f"the server returned status {status}: {body[:500]!r}")
            if on_response is not None:
                on_response(body)
        writer.close()

    await asyncio.gather(*(run_connection() for _ in range(connections)))
    return total


Workload = Callable[[], Awaitable[int]]
"""Sends requests to a server and returns the request count."""


async def measure_cpu_costs(candidates: Mapping[str, tuple[Server, Workload]], rounds: int = 5) -> dict[str, float]:
    """Return each candidate's median CPU seconds per request, excluding one warm-up round."""
    costs: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds + 1):
        for name, (server, workload) in candidates.items():
            before = server.get_cpu_seconds()
            count = await workload()
            costs[name].append((server.get_cpu_seconds() - before) / count)
    return {name: statistics.median(measured[1:]) for name, measured in costs.items()}


class Report:
    """Prints figures, and records whether any missed its target."""

    def __init__(self) -> None:
        self.missed = False

    def add_result(
        self, label: str, value: float, unit: str = "", *, at_most: float | None = None, at_least: float | None = None
    ) -> None:
        missed = (at_most is not None and value > at_most) or (at_least is not None and value < at_least)
        self.missed = self.missed or missed
        bound = f"at most {at_most:g}" if at_most is not None else f"at least {at_least:g}" if at_least else None
        target = f"  ({bound}: {'MISSED' if missed else 'met'})" if bound else ""
        print(f"{label:<62}{value:>12,.2f} {unit}{target}", flush=True)


def main(measure: Callable[[Report], Awaitable[None]]) -> None:
    """Run a benchmark. The exit status is 1 if it missed a target."""
    import uvloop

    report = Report()
    uvloop.run(measure(report))
    sys.exit(report.missed)
