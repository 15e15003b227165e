"""How rollouts end, and what TRL makes of that. The trainer is real, in vLLM's server mode; the model is scripted."""

import json
import queue
from collections import defaultdict
from contextlib import ExitStack, suppress
from itertools import cycle
from uuid import uuid4

import pytest
import trl
from datasets import Dataset
from transformers import AutoTokenizer

from gym_host import ConfigurationError, Grade, TaskToolset
from gym_host.trl import environment_factory, episode_reward, rollout_func
from helpers.environments import define_environment
from interop.trl.fake_vllm import serve_fake_vllm
from interop.trl.paint_shop import OPENING, QUESTION, TASKS, build_tool_definition, make_paint_shop
from interop.trl.tiny_model import build_grpo_config, pretrain_model

pytestmark = pytest.mark.timeout(900)

END = "<|im_end|>"


def call(arguments="{}", name="see_door"):
    return f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {arguments}}}\n</tool_call>'


def make_script(*messages):
    return lambda prompt: messages[min(prompt.count("<|im_start|>assistant"), len(messages)) - 1] + END


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return pretrain_model([f"{OPENING} {QUESTION} Red. Seen. {call()}"], tmp_path_factory.mktemp("model"), steps=0)


@pytest.fixture
def server(model):
    with serve_fake_vllm(AutoTokenizer.from_pretrained(model)) as server:
        yield server


@pytest.fixture
def events():
    events = []
    yield events
    assert sum(events) == 0


@pytest.fixture
def stack(events):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def create_trainer(model, server, tmp_path):
    def build(adapter, config=None, *, reward_funcs=episode_reward, group=2, **arguments):
        options = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url, **(config or {})}
        dataset = Dataset.from_list(adapter.rows()[:1])
        return trl.GRPOTrainer(model, reward_funcs, build_grpo_config(tmp_path, group, **options), dataset, **arguments)

    return build


@pytest.fixture
def play(create_trainer, server, events, stack):
    def play(script, config=None, *, shop=None, tasks=(0,), **options):
        rollouts = stack.enter_context(rollout_func([shop or make_paint_shop(events)], **options))
        server.script, rows = script, rollouts.rows()
        try:
            trainer = create_trainer(rollouts, config, rollout_func=rollouts)
            return rollouts([rows[task]["prompt"] for task in tasks], trainer)
        finally:
            assert sum(events) == 0, "an episode outlived its batch"

    return play


def test_sampled_ids_are_kept_with_their_logprobs_and_the_settings_reach_vllm(play, server):
    output = play(
        make_script(f"<think>\nHm.\n</think>\n\n{call()}", "Seen.", "Red."), {"temperature": 0.7}, tasks=(0, 1)
    )
    door, roof = output["environments"]
    assert [message["role"] for message in door.messages] == ["assistant", "tool", "assistant", "user", "assistant"]
    assert (door.result.reward, door.stop_reason, door.messages[0]["reasoning_content"]) == (1, "completed", "Hm.")
    assert door.messages[1]["content"] == "It is red." and "see_roof" in roof.messages[1]["content"]
    ids, logprobs, mask = (output[key][0] for key in ("completion_ids", "logprobs", "env_mask"))
    assert logprobs == [-1 / (1 + token) if sampled else 0 for token, sampled in zip(ids, mask, strict=True)]
    sampled = [token for token, bit in zip(ids, mask, strict=True) if bit]
    text = server.tokenizer.decode(sampled)
    assert text == f"<think>\nHm.\n</think>\n\n{call()}{END}Seen.{END}Red.{END}"
    assert len(sampled) > len(server.tokenizer.encode(text)), "tokenising the text again would give other ids"
    assert server.requests[-1]["prompt"][0] == output["prompt_ids"][0] + ids[: -len("Red.") - 1]
    assert [(request["temperature"], request["n"]) for request in server.requests] == [(0.7, 1)] * 3


@pytest.mark.parametrize(
    ("script", "config", "stop_reason", "calls"),
    [
        (make_script('<tool_call>\n{"name": "see_door", "argu</tool_call>'), {}, "malformed_function_call", 0),
        (make_script('<tool_call>\n{"name": "see_door", "argu'), {}, "malformed_function_call", 0),
        (make_script('<tool_call>\n{"arguments": {}}\n</tool_call>'), {}, "malformed_function_call", 0),
        (make_script("<tool_call>\n[1]\n</tool_call>"), {}, "malformed_function_call", 0),
        (make_script(call(name=7)), {}, "malformed_function_call", 0),
        (make_script(call("[" * 1500 + "]" * 1500)), {"max_completion_length": 3300}, "malformed_function_call", 0),
        (make_script(call()), {"max_completion_length": len(call()) - 3}, "max_output_tokens", 0),
        (make_script(call()), {"generation_kwargs": {"max_tokens": 20}}, "max_output_tokens", 0),
        (make_script(call()), {"max_completion_length": len(call()) + 9}, "max_output_tokens", 1),
        (make_script(call()), {"max_tool_calling_iterations": 2}, "max_steps", 2),
        (make_script("La" * 5000), {"max_completion_length": None}, "context_length_exceeded", 0),
    ],
)
def test_malformed_or_truncated_output_is_graded_with_stop_reason(play, script, config, stop_reason, calls):
    output = play(script, config, failure_reward=-1)
    (played,), (ids,), (mask,) = output["environments"], output["completion_ids"], output["env_mask"]
    assert (played.stop_reason, played.result.reward, len(played.result.tool_calls)) == (stop_reason, 0, calls)
    assert played.result.stop_reason == stop_reason
    assert len(ids) == len(mask) <= (config.get("max_completion_length") or 4096) and mask[0] == mask[-1] == 1


@pytest.mark.parametrize(
    "first",
    [call("[1]"), call('{"x": NaN}'), call(name="\ud800<|im"), call('{"echo": "\\ud800"}'), call() + call(), ""],
)
def test_unusual_messages_do_not_end_episode(play, first):
    script = make_script(first, "Seen.", "Red.") if first else make_script("", "Red.")
    assert play(script)["environments"][0].result.reward == 1


def test_environment_step_limit_is_graded(play, events):
    (played,) = play(make_script(call()), shop=make_paint_shop(events, max_steps=2))["environments"]
    assert (played.stop_reason, len(played.result.tool_calls)) == ("max_steps", 2)


def test_context_overflow_does_not_affect_other_rollouts(play, server, events, caplog):
    tasks = [{"task_id": name, "prompt": "x" * size} for name, size in [("door", 1), ("roof", 400), ("wall", 2000)]]
    server.context = 1000
    output = play(
        lambda prompt: "Red." + END if QUESTION in prompt else "y" * 300 + END,
        shop=make_paint_shop(events, tasks),
        tasks=(0, 1, 2),
    )
    outcomes = [(item.stop_reason, item.result.reward) for item in output["environments"]]
    assert outcomes == [("completed", 1), ("context_length_exceeded", 0), ("context_length_exceeded", 0)]
    assert output["environments"][0].result.first == "y" * 300
    assert len(output["prompt_ids"][1]) + len(output["completion_ids"][1]) == 1000
    assert output["env_mask"][2] == [0] and "fills the model's context" in caplog.text


def test_batch_larger_than_max_episodes_runs_in_parts(play):
    output = play(make_script("Seen.", "Red."), tasks=(0, 1, 0, 1, 0), max_episodes=2, queue_timeout=0)
    assert [item.result.reward for item in output["environments"]] == [1] * 5


def test_auth_or_trainer_error_raises_and_closes_episodes(play, server):
    first_replies = cycle(["Seen.", "Fail model_auth"])
    with pytest.raises(ConfigurationError, match="the judge is gone"):
        play(lambda prompt: next(first_replies) + END, tasks=(0, 1))
    with pytest.raises(Exception, match="maximum context"):
        play(lambda prompt: setattr(server, "context", 1) or "Seen." + END, tasks=(0, 1))


def test_grader_sees_truncation_and_its_configuration_error_propagates(play):
    async def run(self, request, cleanup):
        turn = await (await self.seed_agent(request, None, cleanup)).respond()
        raise ConfigurationError(f"the grader saw {turn.text} {turn.stop_reason}")

    with pytest.raises(ConfigurationError, match="the grader saw Seen max_output_tokens"):
        play(make_script("Seen it."), {"max_completion_length": 4}, shop=define_environment(run))


def test_tool_added_in_later_turn_is_shown_and_callable(play, server):
    def see_door() -> str:
        """Look at the door."""
        return "Red."

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, [see_door], cleanup)
        agent = await self.seed_agent(request, served, cleanup)
        for hidden in (["see_door"], [], []):
            served.hide(hidden)
            await agent.respond("Go.")
        return Grade(reward=len(served.calls))

    def script(prompt):
        return (call() if "Look at the door." in prompt and "<tool_response>" not in prompt else "Seen.") + END

    output = play(script, shop=define_environment(run))
    assert output["environments"][0].result.reward == 1
    unsampled = [
        token for token, bit in zip(output["completion_ids"][0], output["env_mask"][0], strict=True) if not bit
    ]
    assert server.tokenizer.decode(unsampled).count("Look at the door.") == 1


@pytest.mark.parametrize(
    ("script", "config", "expected"),
    [
        (make_script(call(), "Red."), {}, None),
        (make_script("Red."), {"max_completion_length": 5}, None),
        (make_script("Red or blue."), {"max_completion_length": 4}, "max_output_tokens"),
        (make_script(call()), {"max_completion_length": len(call()) + 9}, "max_output_tokens"),
        (make_script(call()), {"max_tool_calling_iterations": 2, "max_completion_length": 2000}, "max_steps"),
    ],
)
def test_factory_reports_trl_limits_as_stop_reason(create_trainer, server, stack, script, config, expected):
    stop_reasons = []

    async def run(self, request, cleanup):
        served = await self.serve_tools(
            request, TaskToolset([build_tool_definition("door")], lambda *_: "It is red."), cleanup
        )
        stop_reasons.append((await (await self.seed_agent(request, served, cleanup)).respond()).stop_reason)
        return Grade(reward=0)

    server.script = script
    factory = stack.enter_context(environment_factory([define_environment(run)]))
    create_trainer(factory, config, environment_factory=factory).train()
    assert stop_reasons == [expected] * 2


def test_invalid_rollout_func_usage_is_reported(create_trainer, server, events, stack, caplog):
    def lookup() -> str:
        """Look."""

    rollouts = stack.enter_context(rollout_func([make_paint_shop(events)]))
    prompt, trainer = rollouts.rows()[0]["prompt"], create_trainer(rollouts, rollout_func=rollouts)
    with pytest.raises(ConfigurationError, match="names no task"):
        rollouts([[{"role": "user", "content": OPENING}]], trainer)
    with pytest.raises(ConfigurationError, match="leave them out"):
        rollouts([prompt], create_trainer(rollouts, rollout_func=rollouts, tools=[lookup]))
    server.script = make_script("Seen.")
    rollouts([[{"role": "system", "content": "Be brief."}, *prompt]], trainer)
    assert "differs from its episode's opening" in caplog.text
    trainer.processing_class.chat_template = "{{ messages }}"
    with pytest.raises(ConfigurationError, match="cannot read calls"):
        rollouts([prompt], trainer)


def constant_reward(completions, **columns):
    return [5] * len(completions)


@pytest.mark.parametrize("adapter", [rollout_func, environment_factory])
@pytest.mark.parametrize("others", [[], [constant_reward]], ids=["alone", "beside another"])
@pytest.mark.parametrize(("failure_reward", "expected"), [(None, [0.5, -0.5, 0, 0]), (-4, [2, 1, -3, 0])])
def test_failed_or_masked_rollout_has_no_advantage_without_failure_reward(
    create_trainer, server, events, stack, caplog, adapter, others, failure_reward, expected
):
    async def run(self, request, cleanup):
        message = (await (await self.seed_agent(request, None, cleanup)).respond()).text
        return Grade(reward=1 / (message != "Fail") * (message == "Right"), mask_sample=message == "Mask")

    answers = cycle(["Right", "Wrong", "Fail", "Mask"])
    server.script = lambda prompt: next(answers) + END
    played = stack.enter_context(adapter([define_environment(run)], failure_reward=failure_reward))
    options = {"reward_funcs": [episode_reward, *others], adapter.__name__: played}
    trainer = create_trainer(played, {"scale_rewards": "none"}, group=4, **options)
    trainer.train()
    assert list(trainer._logs["advantages"]) == pytest.approx(expected)
    assert ("gets its group's mean" in caplog.text) == bool(others)


def test_batch_of_only_failures_has_zero_gradient(create_trainer, server, events, stack):
    server.script = make_script("Fail")
    rollouts = stack.enter_context(rollout_func([make_paint_shop(events)]))
    lengths = [episode_reward, lambda completions, **columns: list(range(len(completions)))]
    trainer = create_trainer(rollouts, rollout_func=rollouts, reward_funcs=lengths)
    trainer.train()
    assert trainer.state.log_history[0]["grad_norm"] == 0


def test_async_worker_matches_each_answer_to_its_episode(server, tmp_path):
    from trl.trainer.async_grpo_trainer import AsyncRolloutWorker

    log = tmp_path / "log"

    async def run(self, request, cleanup):
        async def on_cleanup():
            with log.open("a") as file:
                file.write("-")

        with log.open("a") as file:
            file.write("+")
        cleanup.register_cleanup("leave", on_cleanup)
        secret = request.task.task_id + str(uuid4())
        served = await self.serve_tools(
            request, TaskToolset([build_tool_definition("door")], lambda *_: secret), cleanup
        )
        message = (await (await self.seed_agent(request, served, cleanup)).respond()).text
        return Grade(reward=1 / (message != "Fail") * {secret: 4, request.task.task_id: 2}.get(message, 0))

    def script(prompt):
        if "<tool_response>\ndoor" in prompt or "<tool_response>\nroof" in prompt:
            return prompt.rpartition("<tool_response>\n")[2].partition("\n")[0] + END
        return (call() if "unknown tool" in prompt else next(first_replies)) + END

    server.script, first_replies = script, cycle([call(), "door", call(name="other"), "Fail"])
    config = trl.AsyncGRPOConfig(
        output_dir=str(tmp_path), use_cpu=True, bf16=False, num_generations=4, vllm_server_base_url=server.url
    )
    with environment_factory([define_environment(run, rows=TASKS)]) as factory:
        worker = AsyncRolloutWorker(
            config,
            model_name="tiny",
            dataset=Dataset.from_list(factory.rows()),
            reward_funcs=[factory.group_reward],
            processing_class=server.tokenizer,
            eos_token_ids=[server.tokenizer.eos_token_id],
            environment_factory=factory,
        )
        worker.token_allowance.value = 20_000
        worker.start()
        samples = []
        try:
            while len(samples) < 8:
                worker.check_health(300)
                with suppress(queue.Empty):
                    samples.append(worker.rollout_buffer.get(timeout=1))
            with suppress(queue.Empty):  # the worker cannot end while its queue is unread
                while True:
                    samples.append(worker.rollout_buffer.get(timeout=1))
        finally:
            worker.stop()
    rewards = defaultdict(set)
    for sample in samples:
        message, reward = sample.completion[-1]["content"], sample.metrics["reward_trained"]
        rewards[message if len(message) == 4 else "secret"].add(
            round(sample.advantage, 6) if message == "Fail" else reward
        )
    assert rewards == {"secret": {4}, "door": {0, 2}, "Fail": {0}}
    assert log.read_text().count("+") == log.read_text().count("-")
