"""Real agent programs on PATH, run through their examples and the model proxy against a scripted model."""

import asyncio
import json
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from gym_host.models.chat import to_chat
from gym_host.testing import ScriptedModel
from gym_host_command_agent.proxy.routes import KEEP_ALIVE_SECONDS
from helpers.commands import run_gym_host
from helpers.token_server import TokenServer

EXAMPLES = Path(__file__).parents[3] / "examples"
REAL_KEY = "sk-real-0123456789abcdefghij"
OVERFLOW = ScriptedModel.http(400, {"error": {"message": "This model's maximum context length is 4096 tokens."}})
OUTAGE = ScriptedModel.http(502, "down")
TWO_TURNS = """
from gym_host import environment

async def mix(first: str, second: str) -> str:
    "Mix two colours."
    return "Brown."

@environment(tasks=[{"prompt": "Say a colour."}])
async def colours(episode):
    agent = await episode.agent(tools=[mix])
    first, second = await agent.respond(), await agent.respond("And another.")
    return float((first.text, second.text) == ("Red.", "Blue."))
"""
SLOW_TOOL = """
import asyncio
from gym_host import environment

async def increment_counter(count: int) -> str:
    "Wait for `count` seconds."
    await asyncio.sleep(count)
    return "The tool has finished."

@environment(tasks=[{"prompt": "Call the tool."}])
async def slow_tool(episode):
    agent = await episode.agent(tools=[increment_counter])
    return float((await agent.respond()).text == "Done.")
"""


def build_shell_call(command):
    return ScriptedModel.call("bash", {"command": command})


@dataclass
class Program:
    command: str
    add: Callable[[int], object]
    """The model's reply that adds to the counter."""
    answer: Callable[[str], object] = str


def make_mcp_call_builder(prefix):
    return lambda count: ScriptedModel.call(f"{prefix}increment_counter", {"count": count})


def build_curl_call(count):
    url, header = '"$GYM_HOST_TOOLS_URL/increment_counter"', '"Authorization: Bearer $GYM_HOST_TOKEN"'
    return build_shell_call(f"""curl -s {url} -H {header} -d '{{"count": {count}}}'""")


def build_submit_call(text):
    return build_shell_call(f"echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo {text}")


def get_example_path(path):
    return shlex.quote(str(EXAMPLES / path))


PROGRAMS = {
    "codex": Program(get_example_path("codex/play.sh"), make_mcp_call_builder("mcp__gym__")),
    "claude_code": Program(get_example_path("claude_code/play.sh"), make_mcp_call_builder("mcp__gym__")),
    "mini_swe_agent": Program(get_example_path("mini_swe_agent/play.sh"), build_curl_call, build_submit_call),
    "openai_agents": Program(
        f"{shlex.quote(sys.executable)} {get_example_path('openai_agents/play.py')}", make_mcp_call_builder("")
    ),
}


@pytest.fixture(params=PROGRAMS)
def program(request):
    return PROGRAMS[request.param]


@pytest.fixture
def run(tmp_path):
    async def run(*arguments):
        env = {"OPENAI_API_KEY": REAL_KEY, "HOME": str(tmp_path)}
        return await asyncio.to_thread(run_gym_host, *arguments, cwd=tmp_path, env=env)

    return run


@pytest.fixture
def evaluate(run, tmp_path):
    async def evaluate(program, url, *flags, plugin="example_counter", model="org/scripted", output="out.jsonl"):
        """Return the first task's rollout."""
        agent = ("--agent", "command", "--agent-command", program.command, "--model-proxy")
        model_flags = ("--model", model, "--model-url", url, "--model-retries", 0, "--retries", 0)
        process = await run("eval", "--plugin", plugin, *agent, *model_flags, *flags, "--limit", 1, "-o", output)
        assert process.returncode in (0, 1), process.stderr
        text = (tmp_path / output).read_text()
        assert not any(secret in text for secret in (REAL_KEY, "ghm_", "ghe_"))
        return json.loads(text)

    return evaluate


@pytest.fixture
def run_program(evaluate):
    async def run_program(program, script, *flags, context_length=None, **options):
        """Return the rollout and the model's requests."""
        async with ScriptedModel(script, context_length=context_length) as model:
            return await evaluate(program, model.url, *flags, **options), model.requests

    return run_program


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def get_call_names(conversation):
    return [item["name"] for item in conversation["items"] if item["type"] == "function_call"]


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_an_episode_is_recorded_exported_and_replayed(run_program, run, program, api, tmp_path):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "One first."}]}
    script = [[thought, "Adding.", program.add(1)], program.add(2), program.answer("Added.")]
    rollout, requests = await run_program(
        program, script, "--model-api", api, "--temperature", 0.25, "--max-tokens", 77
    )
    assert rollout.get("reward") == 1, rollout.get("failure")
    assert rollout["response"]["output"][-1]["content"][0]["text"] == "Added."
    limit = "max_tokens" if api == "chat" else "max_output_tokens"
    sampling = {(request["model"], request["temperature"], request[limit]) for request in requests}
    assert sampling == {("org/scripted", 0.25, 77)}
    assert not any(request.get("stream") for request in requests)
    (conversation,) = rollout["response"]["agent_conversations"]
    assert (conversation["model_calls"], rollout["response"]["usage"]["total_tokens"]) == (3, 45)
    assert "rewrites" not in conversation

    exported = await run("export", "out.jsonl", "-o", "sft.jsonl", "--keep-reasoning")
    assert exported.returncode == 0, exported.stderr
    ((messages, tools),) = ((line["messages"], line["tools"]) for line in read_jsonl(tmp_path / "sft.jsonl"))
    answers = [message for message in messages if message["role"] == "assistant"]
    assert (messages[0]["role"], len(answers), answers[0]["reasoning_content"]) == ("system", 3, "One first.")
    assert answers[0]["tool_calls"][0]["function"]["name"] in {tool["function"]["name"] for tool in tools}
    replayed = await run("replay", "out.jsonl", "--plugin", "example_counter")
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr


async def test_one_eval_and_one_export_give_training_sequences(run_program, run, program, tmp_path):
    steps = iter(
        [[{"role": "assistant", "content": "Adding."}, program.add(1)], program.add(2), program.answer("Added.")]
    )
    server = TokenServer(lambda messages: next(steps))
    rollout, _ = await run_program(program, server, "--token-ids")
    assert rollout.get("reward") == 1, rollout.get("failure")
    exported = await run("export", "out.jsonl", "--format", "tokens", "-o", "sequences.jsonl")
    assert exported.returncode == 0, exported.stderr
    (sequence,) = read_jsonl(tmp_path / "sequences.jsonl")  # one sequence, so each prompt extended the previous ids
    last_prompt, last_output = server.sampled[-1]
    assert sequence["prompt_ids"] + sequence["completion_ids"] == last_prompt + last_output
    trained = [
        token_id for token_id, mask in zip(sequence["completion_ids"], sequence["env_mask"], strict=True) if mask
    ]
    assert (trained, sequence["reward"]) == ([token_id for _, output in server.sampled for token_id in output], 1)


@pytest.mark.parametrize("reason", ["context_length_exceeded", "max_steps"])
async def test_an_agent_that_is_stopped_is_graded(run_program, program, reason):
    steps = iter([program.add(1), program.add(2)])
    limit = ("--max-steps", 2) if reason == "max_steps" else ()
    rollout, _ = await run_program(program, lambda _: next(steps, OVERFLOW), "--model-api", "chat", *limit)
    assert (rollout.get("reward"), rollout.get("stop_reason")) == (1, reason), rollout.get("failure")


async def test_an_outage_is_a_retryable_failure_whatever_the_exit_status(run_program, program):
    steps, always_succeeding = iter([program.add(1)]), Program(f"{program.command}; true", program.add)
    rollout, _ = await run_program(always_succeeding, lambda _: next(steps, ScriptedModel.http(500, "down")))
    assert (rollout["failure"]["cause"], rollout["failure"]["terminal"]) == ("outage", False)
    assert rollout["response"]["agent_conversations"][0]["model_calls"] == 1


async def test_second_turn_includes_the_first_in_its_history(run_program, program, tmp_path):
    (tmp_path / "colours.py").write_text(TWO_TURNS)
    rollout, requests = await run_program(program, map(program.answer, ["Red.", "Blue."]), plugin="colours.py")
    assert rollout.get("reward") == 1, rollout.get("failure")
    assert all(phrase in json.dumps(requests[1]) for phrase in ("Say a colour.", "Red.", "And another."))


@pytest.mark.parametrize(
    ("name", "tool", "arguments"),
    [
        ("claude_code", "Agent", {"description": "Check", "prompt": "Is 1 + 2 right?", "run_in_background": False}),
        ("openai_agents", "check_plan", {"input": "Is 1 + 2 right?"}),
    ],
)
async def test_a_subagent_has_a_conversation_of_its_own(run_program, run, tmp_path, name, tool, arguments):
    program = PROGRAMS[name]
    rollout, _ = await run_program(
        program, [ScriptedModel.call(tool, arguments), "It is right.", program.add(3), "Added."]
    )
    assert rollout.get("reward") == 1, rollout.get("failure")
    main, subagent = rollout["response"]["agent_conversations"]
    assert (main["model_calls"], get_call_names(main)[0], subagent["model_calls"]) == (3, tool, 1)
    assert "Is 1 + 2 right?" in json.dumps(subagent["items"]) and "It is right." in json.dumps(main["items"])
    await run("export", "out.jsonl", "-o", "sft.jsonl")
    assert [line["messages"][-1]["content"] for line in read_jsonl(tmp_path / "sft.jsonl")] == [
        "Added.",
        "It is right.",
    ]


async def test_the_agents_own_shell_has_the_episodes_key_and_not_the_real_one(run_program):
    program = PROGRAMS["mini_swe_agent"]
    rollout, requests = await run_program(
        program, [build_shell_call("env | grep -e KEY= -e TRACE_ID"), build_submit_call("Done.")]
    )
    assert REAL_KEY not in json.dumps(requests) and "OPENAI_API_KEY=ghm_" in json.dumps(requests)
    assert f"GYM_HOST_TRACE_ID={rollout['response']['trace_id']}" in json.dumps(requests)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("model", ["gpt-5.5", "gpt-6-sol"])
async def test_codex_calls_tools_with_openai_model_names(run_program, run, tmp_path, api, model):
    """With the first, the model has to search for the episode's tools. With the second, it calls them from a script."""
    program = PROGRAMS["codex"]
    if model == "gpt-5.5":
        calls = [ScriptedModel.call("tool_search", {"query": "increment counter"}), program.add(3)]
    else:
        calls = [ScriptedModel.call("exec", {"input": "text(await tools.mcp__gym__increment_counter({count: 3}))"})]
    rollout, requests = await run_program(program, [*calls, "Added."], "--model-api", api, model=model)
    assert rollout.get("reward") == 1, rollout.get("failure") or json.dumps(requests[-1])[-1000:]
    for call, request in zip(calls, requests, strict=False):
        assert call["name"] in [tool.get("function", tool).get("name") for tool in request["tools"]]

    exported = await run("export", "out.jsonl", "-o", "sft.jsonl")
    (line,) = read_jsonl(tmp_path / "sft.jsonl")
    exported_calls = [
        call["function"]["name"] for message in line["messages"] for call in message.get("tool_calls", ())
    ]
    assert exported_calls == [call["name"] for call in calls], exported.stderr
    assert set(exported_calls) <= {tool["function"]["name"] for tool in line["tools"]}
    assert line["messages"][-1]["content"] == "Added."


@pytest.mark.timeout(300)
async def test_tool_call_outlasts_the_programs_default_timeouts(run_program, tmp_path):
    """Those are 5 s for openai-agents, 30 s for mini-swe-agent and 60 s for Claude Code. The next test has Codex's."""
    (tmp_path / "slow_tool.py").write_text(SLOW_TOOL)
    runs = (
        run_program(program, [program.add(62), program.answer("Done.")], plugin="slow_tool.py", output=f"{name}.jsonl")
        for name, program in PROGRAMS.items()
    )
    for name, (rollout, requests) in zip(PROGRAMS, await asyncio.gather(*runs), strict=True):
        assert (rollout.get("reward"), "The tool has finished." in json.dumps(requests[-1])) == (1, True), name


@pytest.mark.parametrize("name", ["codex", "claude_code"])
@pytest.mark.parametrize("is_scaled_down", [False, True])
async def test_hosts_tool_timeout_replaces_the_programs(run_program, tmp_path, name, is_scaled_down):
    (tmp_path / "slow_tool.py").write_text(SLOW_TOOL)
    program = PROGRAMS[name]
    if is_scaled_down:
        program = Program(f"GYM_HOST_TOOL_TIMEOUT_MS=1000 GYM_HOST_EPISODE_TIMEOUT_MS=0 {program.command}", program.add)
    _, requests = await run_program(program, [program.add(4), "Done."], plugin="slow_tool.py")
    assert ("The tool has finished." in json.dumps(requests[1])) != is_scaled_down


@pytest.mark.parametrize("name", ["codex", "claude_code"])
async def test_keep_alive_events_prevent_the_programs_idle_timeout(run_program, name):
    timeout = 3 * KEEP_ALIVE_SECONDS
    variables = f"GYM_HOST_MODEL_TIMEOUT_MS={timeout * 1000} GYM_HOST_EPISODE_TIMEOUT_MS=0"
    program = Program(f"{variables} {PROGRAMS[name].command}", PROGRAMS[name].add)
    replies = iter([(2 * timeout, program.add(3)), (0, "Added.")])
    rollout, requests = await run_program(program, lambda _: asyncio.sleep(*next(replies)))
    assert (rollout.get("reward"), rollout.get("stop_reason"), len(requests)) == (1, "completed", 2), rollout.get(
        "failure"
    )


@pytest.mark.parametrize("name", ["codex", "claude_code"])
async def test_outage_after_the_stream_has_started_is_a_retryable_failure(run_program, name):
    replies = iter([(0, PROGRAMS[name].add(1)), (KEEP_ALIVE_SECONDS + 1, OUTAGE)])
    rollout, _ = await run_program(PROGRAMS[name], lambda _: asyncio.sleep(*next(replies, (0, OUTAGE))))
    assert (rollout["failure"]["cause"], rollout["failure"]["terminal"]) == ("outage", False)


@pytest.mark.parametrize("delay", [0, KEEP_ALIVE_SECONDS + 1])
async def test_claude_code_compacts_after_an_overflow(run_program, delay):
    program = PROGRAMS["claude_code"]
    replies = iter([program.add(1), program.add(1)])

    async def script(body):
        if "The summary." in json.dumps(body["messages"]):
            return "Added." if "Last call." in json.dumps(body["messages"]) else ["Last call.", program.add(1)]
        if "summary" in json.dumps(body["messages"][-1]):
            return "<summary>The summary.</summary>"
        return next(replies, None) or await asyncio.sleep(delay, OVERFLOW)

    rollout, _ = await run_program(program, script)
    assert (rollout.get("reward"), rollout.get("stop_reason")) == (1, "completed"), rollout.get("failure")


@pytest.mark.parametrize(("source", "delay"), [("server", 0), ("flag", KEEP_ALIVE_SECONDS + 1)])
async def test_codex_compacts_before_the_context_length(run_program, source, delay):
    """Its first request for a summary overflows, after `delay` seconds, and it tries a shorter one."""
    program, summaries = PROGRAMS["codex"], iter([(delay, OVERFLOW), (0, "The summary.")])

    def script(body):
        history = json.dumps(body["messages"])
        if "The summary." in history:
            return "Added."
        if "summary" in json.dumps(body["messages"][-1]).lower():
            return asyncio.sleep(*next(summaries))
        if "tool_call_id" in history:
            return OVERFLOW
        choice = {"message": to_chat([program.add(3)])[0], "finish_reason": "tool_calls"}
        return ScriptedModel.http(
            200, {"choices": [choice], "usage": {"prompt_tokens": 62_000, "completion_tokens": 5}}
        )

    flags = ("--context-length", 65_536) if source == "flag" else ()
    rollout, _ = await run_program(program, script, *flags, context_length=65_536 if source == "server" else None)
    assert (rollout.get("reward"), rollout.get("stop_reason")) == (1, "completed"), rollout.get("failure")


async def test_codexs_subagent_gets_its_task_and_returns_its_result(run_program):
    def script(body):
        history = json.dumps(body["messages"])
        if "NEW_TASK\\nTask name: /root/check" in history:
            return "It is right." if "Is 1 + 2 right?" in history else "No task."
        if "tool_call_id" not in history:
            arguments = {"task_name": "check", "message": "Is 1 + 2 right?", "fork_turns": "none"}
            return ScriptedModel.call("collaboration__spawn_agent", arguments)
        return "Checked." if "It is right." in history else ScriptedModel.call("collaboration__wait_agent")

    rollout, requests = await run_program(PROGRAMS["codex"], script, "--max-steps", 5, model="gpt-6-sol")
    assert rollout["response"]["output"][-1]["content"][0]["text"] == "Checked."
    assert '"encrypted"' not in json.dumps(requests)
