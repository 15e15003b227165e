"""`--token-ids` from the server's answer to the exported line."""

import asyncio
import json
import tracemalloc

import pytest

import gym_host as gh
from gym_host.agents.model import create_agent_model
from gym_host.concurrency.context import EpisodeContext, current_episode
from gym_host.models.token_log import TokenLog
from gym_host.testing import ScriptedModel, serve
from helpers.rollout_lines import make_rollout, write_rollouts
from helpers.token_server import END, TokenServer, compute_logprobs, encode_ids

PLUGIN = """
import gym_host as gh

def add(a: int, b: int) -> int:
    "Add two numbers."
    return a + b

@gh.environment(tasks=[{"task_id": "sum", "prompt": "Add."}])
async def sums(episode):
    agent = await episode.agent(tools=[add])
    await agent.respond()
    if judge := episode.model("judge", required=False):
        await judge.text("Is it right?")
    return 0.5 if (await agent.respond("Sure?")).text else 0
"""
CALL = '[add{"a": 1, "b": 2}]'


def adder(messages):
    return ScriptedModel.call("add", {"a": 1, "b": 2}) if len(messages) == 1 else "3, café"


def thinker(messages):
    (item,) = [adder(messages)] if len(messages) == 1 else [{"role": "assistant", "content": "3"}]
    return {**item, "reasoning_content": "Let me think."}


@pytest.fixture
def play(command, background, tmp_path):
    (tmp_path / "sums.py").write_text(PLUGIN)

    def run(server, *flags):
        run.model = background(ScriptedModel(server))
        model = ["--model", "m", "--model-url", run.model.url]
        return command("eval", "--plugin", "sums.py", *model, "-o", "out.jsonl", *flags)

    return run


@pytest.fixture
def export(command):
    return lambda *flags, file="out.jsonl": command("export", file, "--format", "tokens", "-o", "tokens.jsonl", *flags)


@pytest.mark.parametrize(
    ("shape", "flags"), [("vllm", ()), ("sglang", ()), ("nemo", ()), ("nemo", ("--model-api", "responses"))]
)
def test_an_episode_becomes_one_sequence_in_which_only_sampled_tokens_count(play, export, rows, shape, flags):
    done = play(TokenServer(adder, shape), "--token-ids", *flags)
    assert "3 model calls in 1 training sequence, with 0 breaks" in done.out, done.err
    assert "1 training sequence, with 0 breaks" in export().err
    (rollout,), (line,) = rows(), rows("tokens.jsonl")
    assert gh.training_sequences(rollout) == [line]
    texts = [CALL + END, f"<tool>3{END}<assistant>", f"3, café{END}", f"<user>Sure?{END}<assistant>", f"3, café{END}"]
    parts = [(encode_ids(text), 1 - at % 2) for at, text in enumerate(texts)]
    assert line == {
        **{"environment": "sums", "task_id": "sum", "rollout_index": 0, "response_id": "answer-3"},
        **{"sequence_index": 0, "sequence_count": 1, "reward": 0.5, "stop_reason": "completed"},
        "prompt_ids": encode_ids(f"<user>Add.{END}<assistant>"),
        "completion_ids": encode_ids("".join(texts)),
        "logprobs": [each * mask for ids, mask in parts for each in compute_logprobs(ids)],
        "env_mask": [mask for ids, mask in parts for _ in ids],
        "spans": [
            {"start": start, "end": end, "policy_version": "m", "reward": 0}
            for start, end in [(0, 22), (41, 50), (73, 82)]
        ],
    }
    del rollout["response"]["token_ids"], rollout["run"]
    sent = json.dumps([request.get("messages", request.get("input")) for request in play.model.requests])
    assert "token_ids" not in json.dumps(rollout) and "logprob" not in json.dumps(rollout)
    assert sent.count("prompt_token_ids") == (2 if shape == "nemo" else 0)


def test_a_template_that_drops_thinking_breaks_the_sequence(play, export, rows):
    done = play(server := TokenServer(thinker), "--token-ids", "--json")
    assert done.json["token_ids"] == {"calls": 3, "sequences": 2, "breaks": 1}
    assert "2 training sequences, with 1 break." in export().err
    lines = rows("tokens.jsonl")
    assert [line["prompt_ids"] + line["completion_ids"] for line in lines] == [a + b for a, b in server.sampled[1:]]
    assert [(line["sequence_index"], line["sequence_count"], line["reward"]) for line in lines] == [
        (0, 2, 0.5),
        (1, 2, 0.5),
    ]


def test_nemo_server_receives_its_ids_and_avoids_the_sequence_break(play):
    assert play(TokenServer(thinker, "nemo"), "--token-ids", "--json").json["token_ids"]["breaks"] == 0
    assert ["return_token_ids" in request for request in play.model.requests] == [True, False, False, False]


async def test_nemo_ids_are_not_sent_for_changed_messages():
    async with ScriptedModel(server := TokenServer(lambda _: "Yes.", "nemo")) as model:
        current_episode.set(EpisodeContext(""))
        async with create_agent_model(gh.AgentOptions(model_url=model.url, token_ids=True)) as client:
            answer = (await client.create("One?"))["output"]
            for first in ("Two?", "One?"):
                await client.create([{"role": "user", "content": first}, *answer, {"role": "user", "content": "Why?"}])
    assert bytes(server.sampled[1][0]).startswith(b"<user>Two?")
    assert ["prompt_token_ids" in request["messages"][1] for request in model.requests[-2:]] == [False, True]


async def test_concurrent_calls_are_recorded_in_their_own_episodes():
    async def talk(client, name):
        history = []
        for _ in range(3):
            history += [{"role": "user", "content": name}]
            history += (await client.create(history, n=2, include_reasoning=False, top_logprobs=None))["output"]

    async def episode(client, names):
        current_episode.set(context := EpisodeContext(""))
        await asyncio.gather(*(talk(client, name) for name in names))
        lines = gh.training_sequences({"reward": 1, "response": {"token_ids": context.usage.token_log.calls}})
        return sorted(bytes(line["prompt_ids"] + line["completion_ids"]).decode() for line in lines)

    async with (
        ScriptedModel(TokenServer(lambda messages: messages[0]["content"].upper())) as model,
        create_agent_model(gh.AgentOptions(model_url=model.url, token_ids=True)) as client,
    ):
        played = await asyncio.gather(episode(client, "ab"), episode(client, "cd"))
    combined = [f"<user>{name}{END}<assistant>{name.upper()}{END}" * 3 for name in "abcd"]
    assert played == [combined[:2], combined[2:]]
    assert all(
        request.keys() == {"messages", "logprobs", "return_token_ids", "return_weight_versions"}
        for request in model.requests
    )


def build_choice(answer):
    return answer["choices"][0]


def build_logprob_entries(answer):
    return build_choice(answer)["logprobs"]["content"]


UNKNOWN = ScriptedModel.http(400, {"error": {"message": "Unknown parameter: 'return_token_ids'."}})
INEXACT_RESPONSES = {
    "has no token ids for its prompt": lambda answer: answer.update(prompt_token_ids=None),
    "has no token ids for its output": lambda answer: build_choice(answer).update(token_ids=None),
    "has 22 token ids for its prompt, but its usage counts 9": lambda answer: answer["usage"].update(prompt_tokens=9),
    "has 1 token ids for its output, but its usage counts 22": lambda answer: build_choice(answer).update(
        token_ids=[1]
    ),
    "has something other than token ids": lambda answer: build_choice(answer).update(token_ids=["token_id:1"] * 22),
    "has no usage": lambda answer: answer.update(usage=None),
    "has no log-probabilities": lambda answer: build_choice(answer).update(logprobs=None),
    "has 21 log-probabilities for 22": lambda answer: build_logprob_entries(answer).__delitem__(0),
    "lacks the log-probability": lambda answer: build_logprob_entries(answer)[0].update(logprob=-9999.0),
    "Unknown parameter: 'return_token_ids'": lambda answer: UNKNOWN if "prompt_token_ids" in answer else None,
}


@pytest.mark.parametrize("reason", INEXACT_RESPONSES)
def test_ids_that_are_not_exact_stop_the_run_with_the_reason(play, reason):
    done = play(TokenServer(adder, mutate=INEXACT_RESPONSES[reason]), "--token-ids")
    assert done.status == 2 and reason in " ".join(done.err.split()) and "--token-ids needs vLLM" in done.err


def test_aborted_run_resumes_without_lost_attempts_and_only_with_token_ids(play, command, rows):
    assert "needs --model-api chat" in play(TokenServer(adder), "--token-ids", "--model-api", "responses").err
    assert play(TokenServer(adder, "nemo"), "--token-ids", "--model-api", "responses", "--json").json["graded"] == 1
    assert "token_ids was true and is now false" in play(TokenServer(adder)).err


def test_file_without_the_token_ids_key_counts_as_run_without_the_flag(play, export, rows, tmp_path):
    assert "token_ids" not in play(TokenServer(adder, "nemo"), "--model-api", "chat", "--json").json
    assert not any("logprobs" in request for request in play.model.requests)
    (rollout,) = rows()
    assert "prompt_token_ids" in rollout["response"]["output"][0]
    del rollout["run"]["setup"]["token_ids"]
    (tmp_path / "out.jsonl").write_text(json.dumps(rollout) + "\n")
    assert "token_ids was false and is now true" in play(TokenServer(adder), "--token-ids").err
    assert play(TokenServer(adder), "--model-api", "chat").status == 0
    assert "1 training sequence" in export().err  # from the ids that NeMo's server put on the items
    for item in rollout["response"]["output"]:
        item.pop("generation_token_ids", None)
    (tmp_path / "out.jsonl").write_text(json.dumps(rollout) + "\n")
    assert "1 played without --token-ids" in export().err
    with pytest.raises(ValueError, match="--token-ids"):
        gh.training_sequences(rollout)


def test_retried_responses_and_judge_responses_are_not_recorded(play, background, rows):
    outages = [ScriptedModel.http(503, "busy", {"Retry-After": "0"})]
    judge = background(ScriptedModel(TokenServer(lambda _: "Right.")))
    server = TokenServer(adder, mutate=lambda _: outages.pop() if outages else None)
    assert play(server, "--token-ids", "--role", f"judge.url={judge.url}", "--json").json["token_ids"]["calls"] == 3
    assert len(server.sampled) == 4 and [request.keys() for request in judge.requests] == [{"messages"}]


def test_a_full_context_is_graded_and_a_failure_keeps_its_ids_unexported(play, export, rows):
    full = ScriptedModel.http(400, {"error": {"code": "context_length_exceeded"}})
    answers = [full, None, full, None, ScriptedModel.http(400, {"message": "no", "input": {"logprobs": True}})]
    flags = ["--token-ids", "--repeats", 3, "--concurrency", 1, "--max-failure-rate", 1]
    assert play(TokenServer(adder, mutate=lambda _: answers.pop(0)), *flags).status == 0
    assert [len(row["response"]["token_ids"]) for row in rows()] == [0, 1, 1]
    assert [len(gh.training_sequences(row)) for row in rows()] == [0, 1, 0]
    assert "left out 2: 1 in which the model sampled nothing, 1 failed" in export().err


def test_regrading_keeps_the_ids_and_other_formats_still_work(play, command, export, rows):
    play(TokenServer(thinker), "--token-ids")
    assert command("replay", "out.jsonl", "--plugin", "sums.py", "-o", "again.jsonl").status == 0
    assert export(file="again.jsonl").status == 0
    assert rows("tokens.jsonl") == gh.training_sequences(rows()[0])
    assert rows("again.jsonl")[0]["run"]["setup"]["token_ids"] is True
    assert command("export", "out.jsonl", "-o", "sft.jsonl").status == 0
    assert "are for --format sft" in export("--keep-reasoning").err


@pytest.mark.parametrize(("shape", "flags"), [("vllm", ["--token-ids"]), ("nemo", ["--token-ids"]), ("nemo", [])])
def test_a_rollout_with_a_secret_stores_no_ids(play, export, rows, tmp_path, monkeypatch, shape, flags):
    monkeypatch.setenv("SOME_API_KEY", secret := "sk-9f8e7d6c5b4a39281706")
    replies = iter([secret, "Yes.", "The text [secret] is no secret.", "Yes."])
    play(TokenServer(lambda _: next(replies), shape), *flags, "--repeats", 2, "--concurrency", 1)
    leaky, harmless = rows()
    assert json.dumps(encode_ids(secret))[1:-1] not in json.dumps(leaky)
    assert json.dumps(encode_ids("no secret"))[1:-1] in json.dumps(harmless)
    if flags:
        assert gh.training_sequences(leaky) == []
        assert "wrote 1 rollout to tokens.jsonl, and left out 1: 1 with [secret] in the text" in export().err


def test_ids_of_an_earlier_file_with_a_secret_are_withheld(play, export, command, rows, tmp_path):
    play(TokenServer(lambda _: "[secret]"), "--token-ids")
    (rollout,) = rows()
    del rollout["run"]["setup"]["sources"]
    (tmp_path / "out.jsonl").write_text(json.dumps(rollout))
    command("replay", "out.jsonl", "--plugin", "sums.py", "-o", "new.jsonl")
    assert "token_ids" not in rows("new.jsonl")[0]["response"]
    assert all("1 with [secret]" in export(file=file).err for file in ("out.jsonl", "new.jsonl"))


def test_export_holds_one_sequence_at_a_time(export, tmp_path):
    log, history = TokenLog(), []
    for step in range(200):
        history += range(300 + step, 320 + step)
        log.add([step, *history], [7], [-0.5])
    write_rollouts(tmp_path / "out.jsonl", make_rollout("t", 1, response={"output": [], "token_ids": log.calls}))
    export("--min-reward", 2)  # imports the command
    tracemalloc.start()
    try:
        assert "200 training sequences" in export().err
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2_000_000 < 8 * sum(call["prompt_tokens"] for call in log.calls)
    assert json.loads((tmp_path / "tokens.jsonl").read_bytes().splitlines()[-1])["prompt_ids"] == [199, *history]


def test_export_skips_a_damaged_record(play, export, rows, tmp_path):
    play(TokenServer(adder), "--token-ids", "--repeats", 2)
    combined, damaged = rows()
    del damaged["response"]["token_ids"][0]
    (tmp_path / "out.jsonl").write_text(f"{json.dumps(combined)}\n{json.dumps(damaged)}\n")
    assert "left out 1: 1 with damaged token ids" in export().err


@pytest.mark.parametrize("has_flag", [True, False])
def test_remote_run_uses_the_token_ids_flag_of_the_host(command, background, rows, tmp_path, has_flag):
    (tmp_path / "sums.py").write_text(PLUGIN)
    model = background(ScriptedModel(TokenServer(adder)))
    url = background(serve([tmp_path / "sums.py"], model_url=model.url, token_ids=has_flag))
    done = command("eval", "--url", url, "--token-ids", "-o", "out.jsonl")
    if has_flag:
        assert len(gh.training_sequences(rows()[0])) == 1
    else:
        assert done.status == 2 and "give --token-ids to the host" in done.err


def test_eval_workers_record_token_ids(play, rows):
    assert play(TokenServer(adder), "--token-ids", "--eval-workers", 1).status == 0
    assert sum(gh.training_sequences(rows()[0])[0]["env_mask"]) == 22 + 9 + 9


@pytest.mark.parametrize(
    "arguments",
    [
        ("eval", "--plugin", "example_counter", "--agent", "reference"),
        ("eval", "--plugin", "example_counter", "--agent", "command", "--agent-command", "true"),
        ("agent", "--model", "m", "--port", "0"),
    ],
)
def test_token_ids_flag_is_rejected_if_no_ids_would_be_recorded(command, arguments):
    done = command(*arguments, "--token-ids")
    assert done.status == 2 and "--token-ids" in done.err
