"""verl's own worker, dataset and advantage code plays a real host. Only the model server is scripted."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import byte_tokenizer
import hydra
import pytest
import torch
import transfer_queue
import transformers
import verl
from omegaconf import OmegaConf
from verl.experimental.agent_loop.tool_parser import ToolParser
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.replica import TokenOutput

from gym_host_verl import agent_loop, client
from gym_host_verl.messages import to_parser_schema

CALL = '<tool_call>\n{"name": "add", "arguments": {"amount": 3}}\n</tool_call><|im_end|>'
DONE = "Done.<|im_end|>"
ABORT = TokenOutput(token_ids=[], stop_reason="aborted")
THINKING_TEMPLATE = byte_tokenizer.CHAT_TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")


class ScriptedServer:
    """Answers with the next reply, or raises it. Each call has a later weight version."""

    def __init__(self, tokenizer, replies):
        self.tokenizer, self.replies, self.prompts = tokenizer, list(replies), []

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        self.prompts.append(self.tokenizer.decode(prompt_ids))
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        if isinstance(reply, TokenOutput):
            return reply
        all_ids = self.tokenizer.encode(reply)
        token_ids = all_ids[: sampling_params["max_tokens"]]
        return TokenOutput(
            token_ids=token_ids,
            log_probs=[-0.5] * len(token_ids) if sampling_params["logprobs"] else None,
            stop_reason="completed" if token_ids == all_ids else "length",
            extra_fields=dict.fromkeys(("min_global_steps", "max_global_steps"), len(self.prompts)),
        )


@pytest.fixture(scope="module")
def url():
    """A host in its own process, since it needs a later Python. `GYM_HOST_COMMAND` is its executable."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    plugin = Path(byte_tokenizer.__file__).with_name("trainer_plugin.py")
    environment = dict(os.environ)
    with subprocess.Popen(
        [environment.pop("GYM_HOST_COMMAND"), "--plugin", plugin, f"--port={port}"], env=environment
    ) as host:
        try:
            while host.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            host.terminate()


@pytest.fixture(scope="module")
def setup(url, tmp_path_factory):
    """verl's default configuration, and the dataset that the README's command writes."""
    directory = tmp_path_factory.mktemp("verl")
    tokenizer = byte_tokenizer.save_tokenizer(directory)
    transformers.Qwen2Config(architectures=["Qwen2ForCausalLM"]).save_pretrained(directory)
    overrides = [
        f"actor_rollout_ref.model.path={directory}",
        "actor_rollout_ref.rollout.name=vllm",
        "actor_rollout_ref.rollout.calculate_log_probs=true",
        f"actor_rollout_ref.rollout.agent.agent_loop_config_path={directory}/loop.yaml",
        "data.max_prompt_length=2000",
        "data.max_response_length=1000",
    ]
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        config = hydra.compose("ppo_trainer", overrides)
    subprocess.run([sys.executable, "-m", "gym_host_verl", url, directory / "tasks.parquet"], check=True)
    dataset = RLHFDataset(str(directory / "tasks.parquet"), tokenizer, config.data)
    rows = {row["extra_info"]["task_id"]: row for row in map(dataset.__getitem__, range(len(dataset)))}
    return SimpleNamespace(config=config, tokenizer=tokenizer, rows=rows, loop_path=directory / "loop.yaml")


@pytest.fixture
def play(setup, url, monkeypatch):
    monkeypatch.setattr(agent_loop, "RETRY_DELAY_SECONDS", 0)
    monkeypatch.setattr(client, "RETRY_DELAY_SECONDS", 0)

    async def play(task_id, replies, rollout=None, use_v1=True, template=None, **options):
        """Return what the worker puts in the trainer's queue for one prompt."""
        loop_config = {"name": "gym_host", "_target_": "gym_host_verl.agent_loop.GymHostAgentLoop", "url": url}
        OmegaConf.save([loop_config | options], setup.loop_path)
        overrides = {"actor_rollout_ref": {"rollout": rollout or {}}, "trainer": {"use_v1": use_v1}}
        overrides["actor_rollout_ref"]["model"] = {"custom_chat_template": template}
        server = ScriptedServer(setup.tokenizer, replies)
        transfer_queue.async_kv_put, transfer_queue.async_kv_batch_put = AsyncMock(), AsyncMock()
        worker = AgentLoopWorkerTQ(OmegaConf.merge(setup.config, overrides), server)
        batch = tensordict_utils.get_tensordict(collate_fn([setup.rows[task_id] | {"uid": "uid"}]))
        tensordict_utils.assign_non_tensor_data(batch, "global_steps", 1)
        await worker.generate_sequences(batch)
        await asyncio.gather(*worker.background_tasks)
        assert not server.replies
        puts = [call.kwargs for call in transfer_queue.async_kv_batch_put.call_args_list]
        return SimpleNamespace(
            status=transfer_queue.async_kv_put.call_args.kwargs["tag"]["status"],
            keys=[key for put in puts for key in put["keys"]],
            tags=[tag for put in puts for tag in put["tags"]],
            samples=[put["fields"][index] for put in puts for index in range(len(put["keys"]))],
            prompts=server.prompts,
        )

    yield play
    with urllib.request.urlopen(f"{url}/metrics") as response:
        assert not re.search(r"^gym_host_episodes_open\S* [1-9]", response.read().decode(), re.MULTILINE)


def decode_trained_texts(outcome, tokenizer):
    return [tokenizer.decode(sample["responses"][sample["loss_mask"].bool()]) for sample in outcome.samples]


def get_rewards(outcome):
    return [sample["rm_scores"].sum().item() for sample in outcome.samples]


async def test_only_sampled_tokens_carry_loss(play, setup):
    outcome = await play("dialogue", [CALL, "Yes.<|im_end|>", DONE])
    (sample,) = outcome.samples
    assert decode_trained_texts(outcome, setup.tokenizer) == [CALL + "Yes.<|im_end|>" + DONE]
    assert setup.tokenizer.decode(sample["input_ids"]) == outcome.prompts[2] + DONE
    assert all(text in outcome.prompts[2] for text in ("You add numbers.", '"subtract"', "total=3", "Is that all?"))
    assert sample["rollout_log_probs"].tolist() == (-0.5 * sample["loss_mask"]).tolist()
    assert (outcome.tags[0]["min_global_steps"], outcome.tags[0]["max_global_steps"]) == (1, 3)
    expected = {"grade/reward": 1, "grade/is_answer_exact": 1, "step_reward": 0.5, "stop_reason": "completed"}
    assert sample["extra_fields"]["reward_extra_info"] == expected


@pytest.mark.parametrize(("weight", "reward"), [(0, 1), (2, 2)])
async def test_step_rewards_belong_to_their_model_call(play, weight, reward):
    outcome = await play("tools", [CALL, DONE], {"calculate_log_probs": False}, step_reward_weight=weight)
    assert outcome.samples[0]["extra_fields"]["turn_scores"] == [0.5, 0]
    assert get_rewards(outcome) == [reward]


async def test_xml_parser_gets_the_argument_types(play):
    call = (
        "<tool_call><function=add><parameter=amount>3</parameter><parameter=note>7</parameter></function></tool_call>"
    )
    assert get_rewards(await play("tools", [f"{call}<|im_end|>", DONE], {"multi_turn": {"format": "qwen3_coder"}})) == [
        1
    ]


@pytest.mark.parametrize("schema", [{"type": "array"}, {"anyOf": [{"type": "null"}, {"type": "array"}]}])
async def test_xml_parser_reads_an_array_as_json(setup, schema):
    tool = to_parser_schema({"function": {"name": "set", "parameters": {"properties": {"flags": schema}}}})
    text = "<tool_call><function=set><parameter=flags>[true, null]</parameter></function></tool_call>"
    parser = ToolParser.get_tool_parser("qwen3_coder", setup.tokenizer)
    _, (call,) = await parser.extract_tool_calls(setup.tokenizer.encode(text), [tool])
    assert call.arguments == '{"flags": [true, null]}'


@pytest.mark.parametrize(("template", "opening_tag"), [(None, "<think>\n"), (THINKING_TEMPLATE, "")])
async def test_call_in_thinking_is_trained_but_not_run(play, setup, template, opening_tag):
    thinking = f"{opening_tag}Perhaps {CALL.removesuffix('<|im_end|>')}\n</think>\n\n"
    outcome = await play("tools", [thinking + CALL, thinking + DONE], template=template)
    assert decode_trained_texts(outcome, setup.tokenizer) == [thinking + CALL + thinking + DONE]
    assert get_rewards(outcome) == [1]
    assert outcome.samples[0]["extra_fields"]["reward_extra_info"]["grade/is_answer_exact"] == 1


async def test_truncated_thinking_is_not_the_answer(play):
    outcome = await play("tools", ["Done. Or not"], {"response_length": 5}, template=THINKING_TEMPLATE)
    assert outcome.prompts[0].endswith("<think>\n")
    assert outcome.samples[0]["extra_fields"]["reward_extra_info"]["grade/is_answer_exact"] == 0


@pytest.mark.parametrize(
    ("task_id", "replies", "rollout", "stop_reason", "reward"),
    [
        ("tools", [CALL, "<tool_call>{oops</tool_call><|im_end|>"], {}, "malformed_function_call", 1),
        ("tools", [CALL.replace("</tool_call>", "")], {}, "malformed_function_call", 0.25),
        ("tools", [CALL.replace("add", "")], {}, "malformed_function_call", 0.25),
        (
            "tools",
            [CALL.replace("add", "run"), CALL.replace('{"amount": 3}', "[]"), "<|im_end|>"],
            {},
            "completed",
            0.25,
        ),
        ("tools", [CALL, "a" * 2000], {}, "max_output_tokens", 1),
        ("tools", [CALL.replace("<|im_end|>", "a" * 2000)], {}, "max_output_tokens", 0.25),
        ("tools", [CALL, "a" * 2000], {"max_model_len": 1200}, "context_length_exceeded", 1),
        ("tools", [CALL], {"multi_turn": {"max_assistant_turns": 1}}, "max_steps", 1),
        ("long-output", [CALL], {}, "max_output_tokens", 1),
        ("long-output", [CALL], {"max_model_len": 1200}, "context_length_exceeded", 1),
        ("hidden-tool", [CALL, "a" * 1900 + DONE], {"response_length": 3000}, "context_length_exceeded", 1),
    ],
)
async def test_host_grades_a_model_that_misbehaves(play, task_id, replies, rollout, stop_reason, reward):
    outcome = await play(task_id, replies, rollout)
    (sample,) = outcome.samples
    assert (sample["extra_fields"]["reward_extra_info"]["stop_reason"], get_rewards(outcome)) == (stop_reason, [reward])
    assert sample["loss_mask"][-1] == 1 and len(sample["responses"]) <= rollout.get("response_length", 1000)


@pytest.mark.parametrize(("task_id", "removed"), [("new-conversation", "total=3"), ("hidden-tool", "subtract")])
async def test_changed_context_starts_a_new_sequence(play, setup, task_id, removed):
    outcome = await play(task_id, [CALL, DONE, DONE])
    assert removed in outcome.prompts[1] and removed not in outcome.prompts[2]
    assert "You add numbers." in outcome.prompts[2]
    assert decode_trained_texts(outcome, setup.tokenizer) == [CALL + DONE, DONE]
    assert get_rewards(outcome) == [1, 1]


async def test_tool_image_becomes_a_placeholder(play):
    with pytest.warns(UserWarning, match="only text"):
        assert "[not shown]" in (await play("image", [CALL, DONE])).prompts[1]


async def test_masked_episode_is_omitted(play):
    outcome = await play("masked", [DONE])
    assert (outcome.status, outcome.samples) == ("finished", [])


@pytest.mark.parametrize(
    ("task_id", "replies", "options", "message"),
    [
        ("broken", [DONE], {}, "environment_error"),
        ("down", [CALL] * 4, {}, "tool_unreachable (outage)"),
        ("misconfigured", [], {}, "set the judge's model"),
        ("tools", [], {"rollout": {"prompt_length": 10}}, "data.max_prompt_length is 10"),
        ("tools", [], {"use_v1": False}, "trainer.use_v1=true"),
        ("tools", [], {"rollout": {"enable_rollout_routing_replay": True}}, "support rollout.enable_rollout_routing"),
    ],
)
async def test_failed_episode_is_omitted_and_logged(play, caplog, task_id, replies, options, message):
    outcome = await play(task_id, replies, **options)
    assert (outcome.status, outcome.samples) == ("failure", [])
    assert message in caplog.text


async def test_unreachable_host_is_a_failure(play):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        outcome = await play("tools", [], url=f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert (outcome.status, outcome.samples) == ("failure", [])


@pytest.mark.parametrize(("task_id", "first_attempt"), [("flaky", [CALL]), ("tools", [CALL, ABORT])])
async def test_outage_is_retried_in_a_new_episode(play, setup, task_id, first_attempt):
    outcome = await play(task_id, [*first_attempt, CALL, DONE])
    assert (get_rewards(outcome), decode_trained_texts(outcome, setup.tokenizer)) == ([1], [CALL + DONE])


async def test_failed_episode_is_excluded_from_the_baseline(play):
    outcome = await play("tools", [ConnectionError("reset"), DONE, DONE], {"n": 3})
    assert get_rewards(outcome) == [0.25, 0.25]
    fields = {"token_level_rewards": "rm_scores", "response_mask": "response_mask"}
    tensors = {name: torch.stack([sample[key] for sample in outcome.samples]) for name, key in fields.items()}
    batch = verl.DataProto.from_dict(tensors, {"uid": ["uid", "uid"]})
    assert not compute_advantage_for_multi_trajectories(batch, outcome.keys, "grpo").batch["advantages"].any()
