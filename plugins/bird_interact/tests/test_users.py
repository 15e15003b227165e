import asyncio

import pytest

from gym_host.testing import ScriptedModel
from gym_host_bird_interact.users.base import REFUSAL
from gym_host_bird_interact.users.leak_detection import leaks_gold_sql
from helpers.fake_clock import LIMIT

GOLD = "SELECT i.name FROM items i WHERE i.price * 1.19 - ABS(i.shelf) / 10 < 5 ORDER BY i.price"
TASK = {
    "amb_user_query": "List the cheap things, sorted.",
    "query": "List the names of the items whose gross price is under five euros.",
    "sol_sql": [GOLD],
    "user_query_ambiguity": {
        "critical_ambiguity": [{"term": "cheap things", "sql_snippet": "< 5"}, {"term": "list", "sql_snippet": GOLD}],
        "non_critical_ambiguity": [{"term": "sorted", "sql_snippet": "ORDER BY i.price"}],
    },
    "follow_up": {"query": "And the shelves?", "sol_sql": "SELECT count(*) FROM shelves"},
}
LABELED = 'labeled("cheap things")'


async def ask_user(episode, question="What is cheap?"):
    return (await episode.call("ask_user", {"question": question})).text.rpartition("\n\n")[0]


async def test_the_deterministic_user_explains_one_term_at_a_time(open_shop_host):
    async with open_shop_host(TASK, patience=9) as host:
        episode = await host.open_episode()
        assert await ask_user(episode, "Sorted how? And which THING is cheap?") == 'By "cheap things" I mean: < 5'
        assert await ask_user(episode, "Sorted how?") == 'By "sorted" I mean: ORDER BY i.price'
        assert await ask_user(episode, "What is the SQL?") == await ask_user(episode, "What list?") == REFUSAL
        await episode.call("submit_sql", {"sql": GOLD})
        assert "nothing to add" in await ask_user(episode, "Sorted how?")


async def test_model_based_user_classifies_then_replies(open_shop_host):
    script = [
        f"<think>unanswerable()</think>{LABELED}",
        "Under five euros.",
        'unlabeled("FROM shelves")',
        "All of them.",
    ]
    async with (
        ScriptedModel(script) as model,
        open_shop_host(TASK, limits={"roles": {"user": {"model": "m", "url": model.url}}}) as host,
    ):
        episode = await host.open_episode()
        assert await ask_user(episode, "What is {cheap}?") == "Under five euros."
        await episode.call("submit_sql", {"sql": GOLD})
        assert await ask_user(episode) == "All of them."
        result = (await episode.turn()).result
        assert (result.user, result.response["role_usage"]["user"]["total_tokens"]) == ("model:m", 60)
    assert [set(body) for body in model.requests] == [{"model", "messages"}] * 4
    first, second, _, later = (body["messages"][0]["content"] for body in model.requests)
    assert model.requests[0]["messages"][1:] == [{"role": "user", "content": "What is {cheap}?"}]
    assert "- FROM items i\n" in first and "sorted" in first and "gross price" not in first
    assert all(part in second for part in (GOLD, LABELED, "gross price", "CREATE TABLE items"))
    assert "FROM shelves" in later and "cheap" not in later


@pytest.mark.parametrize(
    ("script", "reply"),
    [
        (["unanswerable()"], REFUSAL),
        (["Hm."], "Sorry, I didn't follow that. Could you put it another way?"),
        ([LABELED, f"Run `{GOLD}`.", "Under five."], "Under five."),
        ([LABELED, GOLD.lower(), TASK["query"]], REFUSAL),
    ],
)
async def test_model_based_user_withholds_leaks_and_unanswerable_replies(open_shop_host, script, reply):
    async with ScriptedModel(script) as model, open_shop_host(TASK, user_model_url=model.url) as host:
        episode = await host.open_episode()
        assert (await episode.call("ask_user", {"question": "?"})).text == f"{reply}\n\nBudget left: 14"


@pytest.mark.parametrize(
    ("reply", "quoted"),
    [
        ('It\'s:\n```sql\nselect "name"\n  from items i where price*1.19 - abs(shelf)\n```', True),
        ("1. FROM items i 2. and so on 3. ORDER BY i.price", True),
        ("Just use WHERE price * 1.19 - ABS(shelf).", True),
        ("The figure is price * 1.19 - ABS(shelf) / 10, and it's cheap below 5.", False),
        ("Select the name from the items, and order by price.", False),
    ],
)
def test_leak_detection_flags_sql_but_not_formulas(reply, quoted):
    assert leaks_gold_sql(reply, [GOLD], "PostgreSQL") is quoted


async def test_an_outage_is_a_retryable_failure_that_does_not_echo_the_prompt(open_shop_host):
    def respond_unavailable(body):
        return ScriptedModel.http(503, GOLD, {"Retry-After": "0"})

    async with (
        ScriptedModel(respond_unavailable) as model,
        open_shop_host(TASK, user_model_url=model.url, limits={"outage_timeout": 0}) as host,
    ):
        episode = await host.open_episode()
        await ask_user(episode)
        failure = (await episode.refresh()).failure
    assert (failure.failure_kind, failure.terminal) == ("user_outage", False)
    assert "items" not in failure.failure_reason


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({}, "max_tokens"),
        ({"user_token_limit_field": "max_completion_tokens"}, "max_completion_tokens"),
        ({"user_model_api": "responses"}, "max_output_tokens"),
    ],
)
async def test_user_sampling_settings_are_sent(open_shop_host, settings, field):
    settings = {"user_temperature": 0, "user_max_tokens": 900, **settings}
    async with (
        ScriptedModel([LABELED, "Five."]) as model,
        open_shop_host(TASK, user_model_url=model.url, **settings) as host,
    ):
        assert await ask_user(await host.open_episode()) == "Five."
    sent = [{key: body[key] for key in body.keys() - {"messages", "input"}} for body in model.requests]
    assert sent == [{"temperature": 0, field: 900}] * 2


def make_truncated_response(text):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "length"}
    return ScriptedModel.http(200, {"choices": [choice]})


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("random.uniform", lambda *_: 0)


async def test_truncated_or_reasoning_only_reply_is_retried(open_shop_host, no_backoff):
    script = [
        make_truncated_response("unanswerable()"),
        LABELED,
        make_truncated_response("Under fi"),
        "<think>Five?</think>",
        "Under five.",
    ]
    async with ScriptedModel(script) as model, open_shop_host(TASK, user_model_url=model.url) as host:
        assert await ask_user(await host.open_episode()) == "Under five."


@pytest.mark.parametrize(
    ("reply", "kind", "terminal"),
    [
        (make_truncated_response(LABELED), "user_outage", False),
        (ScriptedModel.http(400, {"error": {"code": "context_length_exceeded", "message": GOLD}}), "user_outage", True),
        (ScriptedModel.http(401, GOLD), "model_auth", True),
        (ScriptedModel.http(402, GOLD), "model_quota", True),
    ],
)
async def test_user_model_failures_keep_kind_and_terminal_flag(open_shop_host, no_backoff, reply, kind, terminal):
    async with ScriptedModel(lambda _: reply) as model, open_shop_host(TASK, user_model_url=model.url) as host:
        episode = await host.open_episode()
        await ask_user(episode)
        failure = (await episode.refresh()).failure
    assert (failure.failure_kind, failure.terminal) == (kind, terminal)
    assert "items" not in failure.failure_reason


async def test_user_model_exceeding_tool_timeout_is_an_outage(open_shop_host, clock):
    released = asyncio.Event()

    async def respond_slowly(body):
        clock.advance(LIMIT)
        await released.wait()
        return LABELED

    limits = {"tool_timeout": LIMIT}
    async with (
        ScriptedModel(respond_slowly) as model,
        open_shop_host(TASK, user_model_url=model.url, limits=limits) as host,
    ):
        episode = await host.open_episode()
        await ask_user(episode)
        released.set()
        failure = (await episode.turn()).failure
    assert (failure.failure_kind, failure.terminal) == ("user_outage", False)
