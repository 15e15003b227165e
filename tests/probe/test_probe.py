import pytest

from gym_host import EpisodeError, Host, HostError
from gym_host.testing import ScriptedModel
from helpers.mcp_client import connect
from helpers.servers import http_host, open_episode, submit_turn

ORDER_TOOL = {"name": "get_order", "parameters": {"type": "object", "properties": {"id": {"type": "integer"}}}}
TASK = {
    "prompt": "Where is order 7?",
    "tools": [ORDER_TOOL, {"name": "refund"}],
    "tool_responses": [
        {"name": "get_order", "arguments": {"id": 7}, "output": {"status": "shipped"}},
        {"name": "get_order", "output": "unknown order", "is_error": True},
    ],
    "expected_calls": [{"name": "get_order", "arguments": {"id": 7}}],
    "forbidden_calls": [{"name": "refund"}],
    "expected_answer": "shipped",
}


@pytest.fixture
async def host():
    async with Host(["probe"]) as host:
        yield host


@pytest.mark.parametrize(
    ("calls", "answer", "reward"),
    [
        ([("get_order", {"id": 7, "verbose": True})], "It has shipped.", 1),
        ([("get_order", {"id": 7})], "No idea.", 0),
        ([("get_order", {"id": 7})], "It is unshipped.", 0),
        ([("get_order", {"id": 7})], "<think>Has it shipped?</think>No idea.", 0),
        ([], "It has shipped.", 0),
        ([("get_order", {"id": 8})], "It has shipped.", 0),
        ([("get_order", {"id": "7"})], "It has shipped.", 0),
        ([("get_order", {"id": 7}), ("refund", {})], "It has shipped.", 0),
    ],
)
async def test_reward_requires_expected_calls_and_answer(host, calls, answer, reward):
    episode = await host.open_episode(task=TASK)
    for name, arguments in calls:
        await episode.call(name, arguments)
    result = (await episode.turn(answer)).result
    assert (result.reward, result.mask_sample) == (reward, False)


async def test_first_matching_tool_response_is_returned(host):
    episode = await host.open_episode(task=TASK)
    assert (await episode.call("get_order", {"id": 7})).output == {"status": "shipped"}
    assert (await episode.call("get_order", {"id": 8})).output == "unknown order"
    undefined = await episode.call("refund")
    assert undefined.is_error
    assert "No response is defined" in undefined.text


async def test_user_turns_are_sent_and_last_answer_is_graded(host):
    episode = await host.open_episode(task={"prompt": "Hi", "user_turns": ["Say yes."], "expected_answer": "yes"})
    assert (await episode.turn("yes")).messages == [{"role": "user", "content": "Say yes."}]
    assert (await episode.turn("no")).result.reward == 0


FORBIDDEN_RULE, EXPECTED_RULE, ANSWER_RULE = (
    {"forbidden_calls": ["refund"]},
    {"expected_calls": ["get_order"]},
    {"expected_answer": "yes"},
)


@pytest.mark.parametrize(
    ("rules", "user_turns", "answers", "reward", "stopped_early"),
    [
        (FORBIDDEN_RULE, 1, ["yes"], 0, True),
        (ANSWER_RULE, 1, ["yes"], 0, True),
        (FORBIDDEN_RULE | EXPECTED_RULE, 1, ["yes"], 0, True),
        (EXPECTED_RULE, 1, ["yes"], 1, True),
        (FORBIDDEN_RULE, 1, ["yes", []], 0, True),
        (ANSWER_RULE, 1, ["yes", []], 0, True),
        (FORBIDDEN_RULE | EXPECTED_RULE, 1, ["yes", []], 0, True),
        (FORBIDDEN_RULE, 1, ["yes", ""], 0, True),
        (FORBIDDEN_RULE, 0, [[]], 0, True),
        (FORBIDDEN_RULE, 0, ["<think>Should I"], 0, True),
        (FORBIDDEN_RULE, 0, ["No."], 1, False),
        (FORBIDDEN_RULE, 1, ["yes", "No."], 1, False),
        (ANSWER_RULE, 1, ["no", "yes"], 1, False),
        (FORBIDDEN_RULE | EXPECTED_RULE, 0, [[]], 1, False),
    ],
)
async def test_early_stop_earns_no_reward_unless_only_calls_are_expected(
    host, rules, user_turns, answers, reward, stopped_early
):
    task = {"prompt": "Hi", "tools": TASK["tools"], "user_turns": ["Refund it."] * user_turns, **rules}
    episode = await host.open_episode(task=task)
    await episode.call("get_order")
    for answer in answers[:-1]:
        await episode.turn(answer)
    result = (await episode.turn(answers[-1], stop=True)).result
    assert (result.reward, result.stopped_early, result.mask_sample) == (reward, stopped_early, False)


@pytest.mark.parametrize(
    ("rules", "reward"), [(FORBIDDEN_RULE, 0), (FORBIDDEN_RULE | EXPECTED_RULE, 0), (EXPECTED_RULE, 1)]
)
@pytest.mark.parametrize(
    "last_turn_replies",
    [
        [["Sure.", {**ScriptedModel.call("refund", '{"id'), "status": "incomplete"}]],
        [["Let me see.", ScriptedModel.call("get_order")], ScriptedModel.http(400, "context_length_exceeded")],
        [["Hm.", ScriptedModel.call("get_order")]] * 3,
    ],
    ids=["a cut-off call", "an overflow", "a loop"],
)
def test_truncated_last_turn_scores_zero_when_calls_are_forbidden(gym_play, rules, reward, last_turn_replies):
    task = {"prompt": "Hi", "tools": TASK["tools"], "user_turns": ["Refund it."], **rules}
    assert (
        gym_play(["probe"], [ScriptedModel.call("get_order"), "Hi.", *last_turn_replies], task=task, max_steps=5).reward
        == reward
    )


@pytest.mark.parametrize(("rules", "reward"), [("expected_calls", 1), ("forbidden_calls", 0)])
async def test_rules_match_original_tool_names_on_every_protocol(rules, reward):
    names = ["math.factorial", "x/y", "a b"]
    task = {"prompt": "Go.", "tools": [{"name": name} for name in names], rules: names}
    task["tool_responses"] = [{"name": name, "output": name} for name in names]
    async with http_host("probe") as http:
        state, headers = await open_episode(http, task=task)
        assert [tool["name"] for tool in state["tools"]] == ["math_factorial", "x_y", "a_b"]
        assert (await http.post("/math_factorial", json={}, headers=headers)).text == "math.factorial"
        async with connect(str(http.base_url.join("/mcp")), headers, "legacy") as client:
            assert (await client.call_tool("x_y", {})).content[0].text == "x/y"
        assert (await submit_turn(http, state, [ScriptedModel.call("a_b")]))["input"][0]["output"] == "a b"
        assert (await submit_turn(http, state))["result"]["reward"] == reward


async def test_task_without_grading_rules_is_masked(host):
    assert (await (await host.open_episode(task={"prompt": "Hi"})).turn("Hello.")).result.mask_sample


async def test_chat_and_responses_rows_give_the_same_episode(host):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    chat = await host.open_episode(task={"messages": messages, "tools": [{"type": "function", "function": ORDER_TOOL}]})
    parameters = {"input": messages, "tools": [{"type": "function", **ORDER_TOOL}]}
    flat = await host.open_episode(task={"responses_create_params": parameters})
    assert (chat.input, chat.tools) == (flat.input, flat.tools)
    assert (chat.messages, chat.tools[0]["name"]) == (messages, "get_order")


async def test_rule_with_unknown_field_is_rejected(host):
    with pytest.raises(HostError, match=r"expected_calls\.0\.args"):
        await host.open_episode(task={**TASK, "expected_calls": [{"name": "get_order", "args": {"id": 7}}]})


async def test_simulator_answers_undefined_calls_and_its_failure_is_retryable():
    async with (
        ScriptedModel(["<think>Refuse?</think>Refunded.", "", "", "", ""]) as model,
        Host(["probe"], settings={"simulator_model": "m", "simulator_model_url": model.url}) as host,
    ):
        episode = await host.open_episode(task=TASK)
        assert (await episode.call("refund")).output == "Refunded."
        await episode.call("refund")
        assert (await episode.turn("Done.")).failure.terminal is False
    assert "Refunded." in model.requests[1]["messages"][1]["content"]


@pytest.mark.parametrize("rules", [{"forbidden_calls": ["wipe-all"]}, {"expected_calls": ["wipe_al"]}])
async def test_rule_with_misspelt_tool_is_a_configuration_error(rules):
    async with Host(["probe"]) as host:
        with pytest.raises(EpisodeError, match=r"which is not served; did you mean 'wipe_all'\?"):
            await host.open_episode(task={"prompt": "Go.", "tools": [{"name": "wipe_all"}], **rules})


async def test_unserved_forbidden_call_only_logs_warning(caplog):
    async with Host(["probe"]) as host:
        await host.open_episode(task={"prompt": "Go.", "tools": [{"name": "wipe_all"}], "forbidden_calls": ["wipe"]})
    assert "'wipe', which is not served, so it never matches; did you mean 'wipe_all'?" in caplog.text
