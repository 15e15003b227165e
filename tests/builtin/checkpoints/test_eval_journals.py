"""`eval` continues interrupted episodes."""

import asyncio
import itertools
import json
import signal
from collections import Counter

import psutil
import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel
from helpers import restorable_plugin
from helpers.commands import GYM_HOST_COMMAND
from helpers.restorable_plugin import TASKS, Tickets
from helpers.token_server import TokenServer
from helpers.waiting import wait_until

call, http = ScriptedModel.call, ScriptedModel.http


class Interrupter:
    """A model script that refuses its key at request number `at`, which stops the run."""

    def __init__(self, reply, at):
        self._reply, self._at, self._numbers = reply, at, itertools.count(1)
        self.answered = []

    def __call__(self, body):
        if next(self._numbers) == self._at:
            return http(402)
        self.answered.append(json.dumps(body["messages"]))
        return self._reply(body)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def resume(output):
    """Run until `script` stops the run, call `between`, and run again. Return the summary and the rollout."""

    async def resume(plugins, script, between=lambda: None, **options):
        async with ScriptedModel(script) as model:
            options |= {"model": "m", "model_url": model.url, "output": output, "eval_workers": 0, "progress": False}
            with pytest.raises(gh.ConfigurationError, match="the run stopped"):
                await gh.evaluate_async(plugins, **options)
            options |= between() or {}
            evaluation = await gh.evaluate_async(plugins, **options)
        assert not output.with_name("out.jsonl.journals").exists()
        (rollout,) = gh.read_rollouts(output)
        return evaluation.summary, rollout

    return resume


def call_twice_per_turn(name, arguments=None):
    def reply(body):
        roles = [message["role"] for message in body["messages"][-3:]]
        return "Done." if roles == ["tool", "assistant", "tool"] else call(name, arguments)

    return reply


def get_journals(output):
    return list(output.with_name("out.jsonl.journals").iterdir())


@pytest.mark.parametrize("at", [2, 4, 9])
async def test_no_finished_model_call_is_made_again(resume, at):
    script = Interrupter(call_twice_per_turn("roll", {"sides": 1000}), at)
    summary, rollout = await resume([restorable_plugin.dice], script)

    assert len(script.answered) == 9 and rollout["response"]["usage"]["output_tokens"] == 9 * 5
    assert rollout["reward"] == rollout["tool_calls"][-1]["output"] == summary["mean_reward_floor"]
    assert (rollout["run"]["episode_id"]["attempt"], rollout["run"]["lost_attempts"]) == (0, 0)


async def test_role_models_are_not_called_again(resume, roles, role_model):
    _, rollout = await resume([restorable_plugin.chat], Interrupter(lambda _: "A line.", 3), roles=roles)
    assert len(role_model.requests) == 6 and len(rollout["response"]["simulator_outputs"]) == 3


async def test_toolset_with_snapshots_runs_each_call_once(resume):
    initial_count = Tickets.run_count
    _, rollout = await resume([restorable_plugin.tickets], Interrupter(call_twice_per_turn("issue"), 5))

    assert Tickets.run_count - initial_count == 4 and rollout["counts"] == [2, 4]
    assert rollout["issued"] == [record["output"] for record in rollout["tool_calls"]]


async def test_other_tool_reads_the_restored_state_of_a_toolset(resume):
    replies = iter([*map(call, ("issue", "submit", "issue", "submit", "issue")), "Done."])
    initial_count = Tickets.run_count
    _, rollout = await resume([restorable_plugin.submitted], Interrupter(lambda _: next(replies), 6))

    assert rollout["counts"] == [1, 2] and Tickets.run_count - initial_count == len(rollout["issued"]) == 3


def build_environment(toolset_class, **options):
    @gh.environment(tasks=TASKS)
    async def with_snapshots(episode):
        toolset = toolset_class()
        toolset.episode = episode
        turn = await (await episode.agent(tools=toolset)).respond(**options)
        return 0 if turn.stopped else len(toolset.issued)

    return with_snapshots


async def test_call_that_failed_the_episode_is_made_again(resume):
    call_numbers = itertools.count(1)

    class Flaky(Tickets):
        @gh.episode_tool
        async def issue(self) -> str:
            """Issue a ticket."""
            if next(call_numbers) == 2:
                raise gh.EpisodeError("the key has expired", kind="resources_auth")
            return await super().issue()

    _, rollout = await resume([build_environment(Flaky)], call_twice_per_turn("issue"))
    assert rollout["reward"] == 2 and next(call_numbers) == 4


class FailingRestore(Tickets):
    async def restore(self, snapshot):
        raise RuntimeError("restore() has a bug")


class Unsaved(Tickets):
    async def has_unsaved_state(self):
        return True


class Oversized(Tickets):
    async def snapshot(self):
        return bytes(33 << 20)

    async def restore(self, snapshot):
        pass


class Simulated(Tickets):
    @gh.episode_tool
    async def issue(self) -> str:
        """Issue a ticket."""
        await self.episode.model("judge").text(f"Ticket {len(self.issued)}.")
        return await super().issue()


@pytest.mark.parametrize("toolset_class", [FailingRestore, Unsaved, Oversized, Simulated])
async def test_rollout_starts_again_if_its_snapshots_are_unusable(resume, roles, toolset_class):
    script = Interrupter(call_twice_per_turn("issue"), 3)
    summary, _ = await resume([build_environment(toolset_class)], script, roles=roles)
    assert summary["mean_reward_floor"] == 2 and len(script.answered) == 2 + 3


async def test_snapshots_do_not_count_toward_the_turn_timeout(output):
    class Slow(Tickets):
        async def snapshot(self):
            await asyncio.sleep(1.2 * len(self.issued[1:]))
            return self.issued

    async with ScriptedModel(call_twice_per_turn("issue")) as model:
        environment = build_environment(Slow, timeout=1)
        evaluation = await gh.evaluate_async([environment], model_url=model.url, output=output, eval_workers=0)
    assert evaluation.summary["mean_reward"] == 2


async def test_snapshot_that_hangs_does_not_block_the_rollout(output):
    class Hanging(Tickets):
        async def snapshot(self):
            await asyncio.Event().wait()

    async with ScriptedModel(call_twice_per_turn("issue")) as model:
        options = {"model_url": model.url, "output": output, "eval_workers": 0, "tool_timeout": 0.5}
        evaluation = await gh.evaluate_async([build_environment(Hanging)], **options)
    assert evaluation.summary["mean_reward"] == 2


async def test_model_error_that_stopped_the_agent_is_not_sampled_again(resume):
    run_numbers = itertools.count(1)

    @gh.environment(tasks=TASKS)
    async def graded_later(episode):
        turn = await (await episode.agent(tools=Tickets())).respond()
        if next(run_numbers) == 1:
            raise gh.EpisodeError("the key has expired", kind="resources_auth")
        return not turn.stopped

    replies = iter([call("issue"), http(400, {"error": {"code": "content_filter"}}), "Done."])
    _, rollout = await resume([graded_later], lambda _: next(replies))
    assert (rollout["reward"], rollout["stop_reason"]) == (0, "content_filter")


async def test_token_ids_cover_the_calls_before_the_interruption(resume):
    server = TokenServer(lambda messages: call_twice_per_turn("get_counter_value")({"messages": messages}))
    _, rollout = await resume(["example_counter"], Interrupter(server, 3), token_ids=True, limit=1)

    (sequence,) = gh.training_sequences(rollout)
    assert sum(sequence["env_mask"]) == sum(len(ids) for _, ids in server.sampled) and len(server.sampled) == 3


async def test_agent_with_state_of_its_own_continues(resume):
    class Planner(gh.BaseAgent):
        name = "planner"

        def lifespan(self):
            self.model = gh.ModelClient(gh.ModelSettings(url=self.options.model_url, model="m"))
            return self.model

        async def respond(self, state, input):
            plan = await self.model.text("Plan.")
            await state.call("increment_counter", {"count": 3})
            return await self.model.text(f"Report on {plan}")

    class Plugin:
        @gh.hookimpl
        def gym_agents(self):
            return [Planner]

    script = Interrupter(lambda body: f"<{body['messages'][0]['content']}>", 2)
    _, rollout = await resume(["example_counter", Plugin()], script, agent="planner", limit=1)
    assert rollout["reward"] == 1 and len(script.answered) == 2


@pytest.mark.parametrize(
    ("environment", "tool"), [(restorable_plugin.unrepeatable, "draw"), (restorable_plugin.outside, "ping")]
)
async def test_episode_that_cannot_be_restored_starts_again(resume, environment, tool):
    script = Interrupter(call_twice_per_turn(tool), 3)
    _, rollout = await resume([environment], script)
    assert rollout["reward"] == 1 and len(script.answered) == 2 + 3


@pytest.mark.parametrize("change", ["truncated", "altered", "sampling", "deleted rollouts"])
async def test_journal_that_does_not_apply_is_ignored(resume, output, change):
    def apply_change():
        (journal,) = get_journals(output)
        data = journal.read_bytes()
        journal.write_bytes({"truncated": data[:-9], "altered": data.replace(b"ping", b"draw")}.get(change, data))
        if change == "deleted rollouts":
            output.unlink()
        return {"temperature": 0.5} if change == "sampling" else {}

    script = Interrupter(call_twice_per_turn("ping"), 3)
    _, rollout = await resume([restorable_plugin.unrepeatable], script, apply_change)
    assert rollout["reward"] == 1 and len(script.answered) == 2 + 3


@pytest.mark.parametrize(("is_echoed", "answered_count"), [(False, 3), (True, 5)])
async def test_journal_holds_no_credential(resume, output, monkeypatch, is_echoed, answered_count):
    secret = "sk-4f9c2b7e8d1a6035c9e2b7f4"
    monkeypatch.setenv("SERVICE_API_KEY", secret)

    @gh.environment(tasks=TASKS)
    async def leaky(episode):
        async def show(note: str) -> str:
            """Show the configuration."""
            return f"key={secret}"

        await (await episode.agent(tools=[show])).respond(f"Use {secret}.")
        return 1

    def check_journal():
        assert [secret.encode() in journal.read_bytes() for journal in get_journals(output)] == [False]

    script = Interrupter(call_twice_per_turn("show", {"note": secret if is_echoed else ""}), 3)
    await resume([leaky], script, check_journal)
    assert len(script.answered) == answered_count


@pytest.mark.slow
@pytest.mark.parametrize("interruption", ["Ctrl-C", "kill -9", "worker killed twice"])
async def test_interrupted_process_repeats_no_model_call_and_loses_no_attempt(output, interruption):
    answered, held, pause_at = Counter(), [], {5}
    if interruption == "worker killed twice":
        pause_at.add(7)

    async def reply(body):
        messages = body["messages"]
        if len(messages) == min(pause_at, default=None):
            held.append(released := asyncio.Event())
            await released.wait()
            return http(500)
        answered[messages[0]["content"], len(messages)] += 1
        return "Done." if len(messages) > 7 else call("increment_counter", {"count": 1})

    async with ScriptedModel(reply) as model:
        arguments = ["eval", "--plugin", "example_counter", "--model-url", model.url, "-o", str(output), "--json"]
        process = await asyncio.create_subprocess_exec(*GYM_HOST_COMMAND, *arguments, stdout=asyncio.subprocess.PIPE)
        while pause_at:
            await wait_until(lambda: len(held) == 4, timeout=90)
            pause_at.remove(min(pause_at))
            workers, waiting, held[:] = psutil.Process(process.pid).children(), list(held), []
            if interruption == "worker killed twice":
                max(workers, key=lambda worker: worker.memory_info().rss).kill()
            else:
                process.send_signal(signal.SIGINT if interruption == "Ctrl-C" else signal.SIGKILL)
                await process.communicate()
                process = await asyncio.create_subprocess_exec(
                    *GYM_HOST_COMMAND, *arguments, stdout=asyncio.subprocess.PIPE
                )
            for released in waiting:
                released.set()
        summary = json.loads((await process.communicate())[0])

    assert set(answered.values()) == {1} and len(answered) == 4 * 5
    assert (summary["graded"], summary["played_again"]) == (4, 0)
    assert not output.with_name("out.jsonl.journals").exists()
