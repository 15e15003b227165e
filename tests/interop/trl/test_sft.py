"""Real SFT steps on the CPU, on what `gym-host export` makes of real `eval` runs."""

import json
import os
import re
from pathlib import Path

import pytest

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", TRL_EXPERIMENTAL_SILENCE="1")

import torch
import trl
from datasets import Features, Json, List, load_dataset
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

from helpers.commands import run_gym_host
from interop.trl.tiny_model import create_network, create_tokenizer

pytestmark = pytest.mark.timeout(900)

FEATURES = Features(messages=List(Json()), tools=List(Json()))
GREETING = """
import gym_host as gh

@gh.environment(tasks=[{"prompt": "Greet me."}])
async def greeting(episode):
    turn = await (await episode.agent()).respond()
    return "Hello" in turn.answer

@greeting.solution
async def solve(task, turn):
    return "Hello, café."
"""


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """A file for each form of arguments. It pools a run without tools and two whose tools differ."""
    directory = tmp_path_factory.mktemp("sft")
    (directory / "greeting.py").write_text(GREETING, encoding="utf-8")
    runs = {"greeting": "greeting.py", "counter": "example_counter", "weather": "example_weather"}
    commands = [["eval", "--plugin", plugin, "--agent", "reference", "-o", name] for name, plugin in runs.items()]
    export = ["export", *runs, "--format", "sft", "--min-reward", "1"]
    commands += [[*export, "--arguments", "text", "-o", "text.jsonl"], [*export, "-o", "object.jsonl"]]
    for command in commands:
        process = run_gym_host(*command, cwd=directory)
        assert process.returncode == 0, process.stderr
    return {form: directory / f"{form}.jsonl" for form in ("text", "object")}


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def load_export(path, tmp_path, **options):
    return load_dataset("json", data_files=str(path), split="train", cache_dir=str(tmp_path / "cache"), **options)


@pytest.mark.parametrize(("form", "features"), [("text", None), ("object", None), ("object", FEATURES)])
def test_sft_export_trains_model(exports, tmp_path, form, features):
    set_seed(0)
    torch.set_num_threads(1)
    lines, tokenizer = read_jsonl(exports[form]), create_tokenizer([exports[form].read_text(encoding="utf-8")])
    config = SFTConfig(
        output_dir=str(tmp_path / "out"),
        use_cpu=True,
        bf16=False,
        max_steps=5,
        per_device_train_batch_size=len(lines),
        learning_rate=5e-3,
        assistant_only_loss=True,
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    dataset = load_export(exports[form], tmp_path, features=features)
    trainer = SFTTrainer(create_network(tokenizer), config, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == 5 and losses[-1] < losses[0] - 0.3

    texts = [tokenizer.decode(row["input_ids"]) for row in trainer.train_dataset]
    label_texts = [
        tokenizer.decode([label for label in row["labels"] if label != -100]) for row in trainer.train_dataset
    ]
    for line, text in zip(lines, texts, strict=True):
        tool_lines = "".join(re.findall("<tools>\n(.*)\n</tools>", text, re.DOTALL)).splitlines()
        assert [json.loads(tool) for tool in tool_lines] == line.get("tools", [])
    assert "# Tools" not in texts[0] and "Hello, café." in label_texts[0]
    assert any('<tool_call>\n{"name": "get_weather", "arguments": {"city": "' in text for text in label_texts)
    [add_index] = [index for index, text in enumerate(texts) if "Add 1, then 2." in text]
    assert '{"name": "get_counter_value", "arguments": {}}' in label_texts[add_index]
    assert '{"name": "increment_counter", "arguments": {"count": 3}}' in label_texts[add_index]
    assert (
        "<tool_response>\n6\n</tool_response>" in texts[add_index] and "The counter is at 6." in label_texts[add_index]
    )
    assert "<tool_response>" not in label_texts[add_index] and "Add 1" not in label_texts[add_index]


@pytest.mark.parametrize("form", ["text", "object"])
def test_chunked_export_round_trips_with_features(exports, tmp_path, form):
    rows = load_export(exports[form], tmp_path, features=FEATURES, chunksize=10)
    assert list(rows) == [{"tools": None, **line} for line in read_jsonl(exports[form])]


@pytest.mark.parametrize(
    ("template", "call", "with_text"),
    [
        ("qwen3", '"arguments": {"count": 3}', "right"),
        ("qwen2_5", '"arguments": {"count": 3}', "encoded twice"),
        ("llama3_1", '"parameters": {"count": 3}', "encoded twice"),
        ("gptoss", '<|message|>{"count": 3}', "encoded twice"),
        ("qwen3_5_think", "<parameter=count>\n3\n", "an error"),
        ("glm4moe", "<arg_key>count</arg_key>\n<arg_value>3<", "an error"),
    ],
)
def test_templates_accept_documented_argument_formats(exports, template, call, with_text):
    source = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text(encoding="utf-8")

    def render_export(form):
        [line] = [line for line in read_jsonl(exports[form]) if "Add 1, then 2." in str(line)]
        return create_tokenizer([]).apply_chat_template(
            line["messages"], tools=line["tools"], chat_template=source, tokenize=False
        )

    assert call in render_export("object")
    if with_text == "an error":
        with pytest.raises(Exception, match=r"mapping|items"):
            render_export("text")
    else:
        assert (call if with_text == "right" else json.dumps('{"count": 3}')) in render_export("text")
