"""`gym-host suite --executor slurm` on a real Slurm."""

import asyncio
import json
import signal
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import pytest

from gym_host import ConfigurationError, ShardJob, read_rollouts
from gym_host.testing import ScriptedModel
from gym_host_slurm import SlurmExecutor

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.timeout(600)]

BENCHMARKS = ("first", "second", "third")
OUTPUT_DIRECTORY = "it's 100%a $HOME"
SLURM_TABLE = '[slurm]\npartition = "batch"\ntime = 00:30:00\ncpus_per_task = 2\n'


def list_jobs(fields="%i", states="pending,running,completing"):
    return subprocess.check_output(["squeue", "-h", "-r", "-t", states, "-o", fields], text=True).splitlines()


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.2)


async def start_suite(*arguments):
    command = (sys.executable, "-m", "gym_host", "suite", "suite.toml", "--json", *arguments)
    return await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


async def read_report(process):
    stdout, stderr = await process.communicate()
    assert process.returncode == 0, stderr.decode()
    return json.loads(stdout)


class GatedModel:
    """Blocks each request for the benchmark `second` until `gate` is set."""

    def __init__(self):
        self.gate, self.blocked_count, self.prompts = asyncio.Event(), 0, []

    async def answer(self, body):
        benchmark, number = body["messages"][-1]["content"].split()[:2]
        self.prompts.append((body["model"], benchmark, number))
        if benchmark == "second" and not self.gate.is_set():
            self.blocked_count += 1
            await self.gate.wait()
        return f"Answer: {number if body['model'] == 'tuned' or int(number) % 2 else -1}"


@pytest.fixture
async def model(tmp_path, monkeypatch):
    """Write `suite.toml`, with two models and three benchmarks."""
    monkeypatch.chdir(tmp_path)
    model = GatedModel()
    async with ScriptedModel(model.answer) as server:
        text = f'model = ["base", "tuned"]\nmodel_url = "{server.url}"\nplugin = "qa"\neval_workers = 0\n{SLURM_TABLE}'
        for name in BENCHMARKS:
            rows = ({"prompt": f"{name} {number} ?", "answer": number} for number in range(8))
            Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
            text += f'[[benchmark]]\nname = "{name}"\ntasks = "{name}.jsonl"\n'
        Path("suite.toml").write_text(text)
        yield model
        model.gate.set()


async def test_suite_with_a_killed_job_gives_the_same_figures_as_a_local_run(model):
    process = await start_suite("-o", OUTPUT_DIRECTORY, "--executor", "slurm", "--shards", "2")
    await wait_until(lambda: model.blocked_count == 8 or process.returncode is not None)
    assert list_jobs("%P %l %C") == ["batch 30:00 2"] * 2
    killed_id = next(job_id for job_id in list_jobs() if job_id.endswith("_1"))
    subprocess.run(["scancel", "--full", "--signal=KILL", killed_id], check=True)
    await wait_until(lambda: killed_id not in list_jobs())
    model.gate.set()
    report = await read_report(process)
    log = Path(OUTPUT_DIRECTORY, ".gym-host/shards/1-of-2/output.log").read_text()
    assert log.count("Slurm job") == 2 and log.endswith("ended: COMPLETED\n")
    assert model.prompts.count(("base", "first", "0")) == 1 and len(model.prompts) > 48
    assert sum(benchmark != "second" for _, benchmark, _ in model.prompts) == 32
    assert [result["mean_reward"] for result in report["results"]] == [0.5] * 3 + [1] * 3
    assert report == await read_report(await start_suite("-o", "local"))


async def test_interrupt_cancels_running_and_pending_jobs_and_the_suite_resumes(model, monkeypatch):
    monkeypatch.setenv("SCANCEL_PARTITION", "urgent")
    process = await start_suite("-o", "out", "--executor", "slurm", "--shards", "3")
    await wait_until(lambda: model.blocked_count or process.returncode is not None)
    assert "PENDING" in list_jobs("%T")
    process.send_signal(signal.SIGINT)
    _, stderr = await process.communicate()
    assert (process.returncode, list_jobs()) == (130, []), stderr.decode()
    model.gate.set()
    await read_report(await start_suite("-o", "out"))
    assert len(list(read_rollouts("out/base/first.jsonl"))) == 8


async def test_preempted_job_is_reported_and_not_requeued(tmp_path):
    job = ShardJob(3, ("sleep", "300"), tmp_path / "output.log")
    async with aclosing(SlurmExecutor({"exclusive": True}).run([job])) as ended_jobs:
        ended = asyncio.ensure_future(anext(ended_jobs))
        await wait_until(job.log_path.exists)
        subprocess.run(["sbatch", "-p", "urgent", "-c", "4", "-o", "/dev/null", "--wrap", "true"], check=True)
        assert await ended == job
    assert job.log_path.read_text().endswith("_3 ended: PREEMPTED\n")
    await wait_until(lambda: not list_jobs())


async def test_pending_reason_is_logged_and_jobs_cancelled_while_pending_are_reported(tmp_path, caplog):
    jobs = [ShardJob(index, ("true",), tmp_path / f"{index}.log") for index in range(3)]

    async def collect_jobs():
        return [job async for job in SlurmExecutor({"time": "2:00:00", "max_parallel": 1}).run(jobs)]

    ended = asyncio.create_task(collect_jobs())
    await wait_until(lambda: "is pending: PartitionTimeLimit" in caplog.text or ended.done())
    subprocess.run(["scancel", list_jobs("%F")[0]], check=True)
    assert await ended == jobs


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"partition": "absent"}, "invalid partition"),
        ({"partiton": "batch"}, "unrecognized option '--partiton"),
        ({"array": "0-9"}, "cannot set array"),
        ({"gres": ["gpu"]}, "must be a string"),
        ({"max_parallel": 0}, "positive integer"),
    ],
)
async def test_invalid_table_submits_nothing(tmp_path, table, expected):
    with pytest.raises(ConfigurationError, match=expected):
        await anext(SlurmExecutor(table).run([ShardJob(0, ("true",), tmp_path / "output.log")]))
    assert list_jobs() == []
