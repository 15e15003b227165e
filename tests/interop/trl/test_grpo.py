"""Real GRPO steps on the CPU. The model is made here: a tiny one, taught to call the tool with one of two amounts."""

import json

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from transformers.utils import get_json_schema
from trl import GRPOTrainer

from gym_host.trl import environment_factory, episode_reward
from interop.trl.tiny_model import build_grpo_config, create_tokenizer, pretrain_model

pytestmark = pytest.mark.timeout(900)

CORRECT_COUNT, WRONG_COUNT = 3, 5
GROUP_SIZE, STEPS = 8, 20
RECORDER = """
import json, pathlib
from gym_host import hookimpl

@hookimpl
def gym_episode_finished(rollout):
    with pathlib.Path(__file__).with_suffix(".jsonl").open("a") as file:
        print(json.dumps(rollout), file=file)
"""


def build_conversation(prompt, count):
    call = {"type": "function", "function": {"name": "increment_counter", "arguments": {"count": count}}}
    return [
        *prompt,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "increment_counter", "content": str(3 + count)},
        {"role": "assistant", "content": "Done."},
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The directory of a model that is right half the time."""
    with environment_factory(["example_counter"]) as factory:
        prompt, instance = factory.rows()[0]["prompt"], factory()
    tools = [instance.get_counter_value, instance.increment_counter]
    render = create_tokenizer([]).apply_chat_template
    texts = [
        render(build_conversation(prompt, count), tools=tools, tokenize=False) for count in (CORRECT_COUNT, WRONG_COUNT)
    ]
    return pretrain_model(texts, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("protocol", ["in process", "over HTTP"])
def test_calls_reach_episodes_and_rewards_train_the_model(model, start_host, tmp_path, protocol):
    recorder = tmp_path / "recorder.py"
    recorder.write_text(RECORDER)
    if protocol == "in process":
        factory = environment_factory(["example_counter", recorder])
    else:
        factory = environment_factory(url=start_host("--plugin", "example_counter", "--plugin", recorder).url)
    limits = {"max_completion_length": 96, "max_tool_calling_iterations": 2}
    config = build_grpo_config(tmp_path / "out", GROUP_SIZE, max_steps=STEPS, learning_rate=2e-4, **limits)
    with factory:
        trainer = GRPOTrainer(
            model=model,
            args=config,
            train_dataset=Dataset.from_list(factory.rows()[:1]),
            environment_factory=factory,
            reward_funcs=episode_reward,
        )
        before = get_correct_count_probability(trainer, factory)
        trainer.train()
        after = get_correct_count_probability(trainer, factory)

    rollouts = [json.loads(line) for line in recorder.with_suffix(".jsonl").read_text().splitlines()]
    graded = [rollout for rollout in rollouts if "reward" in rollout]
    assert len(graded) == GROUP_SIZE * STEPS
    for rollout in graded:
        added = sum(call["arguments"]["count"] for call in rollout["tool_calls"] if not call["is_error"])
        assert rollout["reward"] == (added == CORRECT_COUNT)
    assert "Done." in json.dumps([rollout["response"]["output"] for rollout in graded])
    logged = [entry["rewards/episode_reward/mean"] for entry in trainer.state.log_history if "reward" in entry]
    host_means = [
        sum(item["reward"] for item in graded[step * GROUP_SIZE : (step + 1) * GROUP_SIZE]) / GROUP_SIZE
        for step in range(STEPS)
    ]
    assert logged == pytest.approx(host_means) and 0 < logged[0] < 1
    print(f"chance of the right call: {before:.2f} -> {after:.2f}; rewards by step: {logged}")
    assert after > before + 0.2


def get_correct_count_probability(trainer, factory):
    tokenizer = AutoTokenizer.from_pretrained(trainer.model.name_or_path)
    messages = build_conversation(factory.rows()[0]["prompt"], CORRECT_COUNT)
    text = tokenizer.apply_chat_template(messages, tools=trainer.tools, tokenize=False)
    ids = tokenizer(text[: text.index(f" {CORRECT_COUNT}}}")], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        return trainer.model(ids).logits[0, -1].softmax(-1)[tokenizer.encode(f" {CORRECT_COUNT}")[0]].item()


def test_generated_tool_schema_preserves_all_keywords():
    properties = {
        "from": {"type": "string", "description": "Where.\nReturns: nothing (choices: a or b)"},
        "unit": {"enum": ["C", "F"]},
        "days": {"type": ["integer", "null"], "minimum": 1},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}},
    }
    stop = {"type": "object", "properties": {"city": {"type": "string"}}}
    parameters = {"type": "object", "properties": properties, "required": ["from"], "$defs": {"Stop": stop}}
    tool = {"name": "plan-trip", "description": "Plan a trip.\n\nArgs: see below.", "parameters": parameters}
    with environment_factory(["probe"], tasks=[{"prompt": "Go.", "tools": [tool]}]) as factory:
        schema = get_json_schema(getattr(factory(), "plan-trip"))["function"]
    assert (schema["name"], schema["description"]) == ("plan-trip", "Plan a trip.\n\nArgs - see below.")
    assert schema["parameters"]["required"] == ["from_"]
    origin, unit, days, stops = schema["parameters"]["properties"].values()
    assert origin == {"type": "string", "description": "Where. Returns - nothing (choices - a or b)"}
    assert unit == {"type": "string", "enum": ["C", "F"], "description": "unit"}
    assert days == {"type": "integer", "nullable": True, "description": 'days (JSON Schema: {"minimum": 1})'}
    assert stops["type"] == "array" and json.dumps(stop) in stops["description"]
