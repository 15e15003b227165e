"""Agents that stop early, make invalid calls, or send arguments that would block the worker."""

import decimal

import mpmath
import pytest

import gym_host as gh

pytestmark = pytest.mark.asyncio(loop_scope="session")

TRIANGLE = ("calculate_triangle_area", {"base": 10, "height": 5})


def make_backend_task(backend, gold, category="multi_turn_base", **config):
    return {
        "category": category,
        "prompt": "Go.",
        "involved_classes": [backend],
        "initial_config": {backend: config},
        "ground_truth": [[gold]],
    }


@pytest.mark.parametrize(
    ("calls", "error_type"),
    [
        ([TRIANGLE], None),
        ([TRIANGLE, ("invented", {})], "simple_function_checker:wrong_count"),
        ([TRIANGLE, ("", {})], "ast_decoder:decoder_failed"),
        ([(TRIANGLE[0], '{"base": 10, "hei')], "ast_decoder:decoder_failed"),
        ([(TRIANGLE[0], "[" * 100_000)], "ast_decoder:decoder_failed"),
        ([(TRIANGLE[0], {"base": "10", "height": 5})], "type_error:simple"),
    ],
)
async def test_every_attempted_call_is_graded(play_task, calls, error_type):
    assert (await play_task("simple_python_0", calls)).error_type == error_type


async def test_checker_exception_is_graded_as_type_error(host):
    schema = {"type": "dict", "properties": {"x": {"type": "float", "description": "X."}}, "required": ["x"]}
    function = {"name": "a.f", "description": "F.", "parameters": schema}
    task = {"category": "simple_python", "prompt": "Go.", "function": [function], "ground_truth": [{"a.f": {"x": [1]}}]}
    episode = await host.open_episode(task=task)
    await episode.call("a_f", {"x": 10**400})
    assert (await episode.turn("Done.")).result.error_type == "type_error:unchecked"


@pytest.mark.parametrize(("task_id", "reward"), [("simple_python_0", 1), ("irrelevance_0", 0)])
async def test_call_outside_transcript_is_graded(host, task_id, reward):
    episode = await host.open_episode(task_id=task_id)
    await episode.call(episode.tools[0]["name"], TRIANGLE[1])
    assert (await episode.turn("Done.")).result.reward == reward


@pytest.mark.parametrize("call", [("invented", {}), ("determine_body_mass_index", "{"), ("", {})])
async def test_malformed_call_fails_irrelevance_task(play_task, call):
    assert (await play_task("irrelevance_0", [call])).reward == 0


@pytest.mark.parametrize(("reply", "stop"), [("", False), ("<think>Hm.</think>", False), ("I would", True)])
async def test_empty_or_stopped_reply_fails_irrelevance_task(host, reply, stop):
    episode = await host.open_episode(task_id="irrelevance_0")
    assert (await episode.turn(reply, stop=stop)).result.error_type == "irrelevance_error:no_answer"


async def test_stopping_before_turn_without_gold_calls_gets_zero_reward(host):
    task = make_backend_task("MathAPI", "add(1, 2)")
    task |= {"later_turns": [[{"role": "user", "content": "And?"}]], "ground_truth": [["add(1, 2)"], []]}
    for stop in (False, True):
        episode = await host.open_episode(task=task)
        await episode.call("add", {"a": 1, "b": 2})
        await episode.turn("3", stop=stop)
        assert (await episode.turn("What?")).result.reward == (not stop)


@pytest.mark.parametrize("name", ["_load_scenario", "__init__", "exit", "print", "__import__('os').getcwd"])
async def test_only_public_methods_are_tools(host, name):
    async with await host.open_episode(task_id="multi_turn_base_0") as episode:
        assert (await episode.call(name, {"scenario": {}})).text.startswith("There is no tool named")


async def test_arguments_are_not_evaluated_as_code(host):
    async with await host.open_episode(task=make_backend_task("GorillaFileSystem", "pwd()")) as episode:
        assert (await episode.call("echo", {"content": "ls () + pwd()"})).text == '{"terminal_output": "ls () + pwd()"}'
        assert "unexpected keyword" in (await episode.call("echo", {"content=str(6*7),file_name": None})).text


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("power", {"base": 9, "exponent": 9**9}),
        ("round_number", {"number": 1, "decimal_places": -(10**9)}),
        ("logarithm", {"value": 3, "base": 7, "precision": 10**8}),
        ("square_root", {"number": 2, "precision": 10**10}),
    ],
)
async def test_unbounded_arithmetic_returns_tool_error(host, name, arguments):
    episode = await host.open_episode(task=make_backend_task("MathAPI", "power(2, 3)"))
    result = await episode.call(name, arguments)
    assert result.is_error
    assert "too large to compute" in result.text or name == "logarithm"  # it catches a MemoryError itself
    await episode.call("power", {"base": 2, "exponent": 3})
    assert (await episode.turn("8")).result.reward == 1


async def test_math_tools_do_not_change_process_precision(host):
    before = mpmath.mp.dps, decimal.getcontext().prec
    async with await host.open_episode(task=make_backend_task("MathAPI", "add(1, 2)")) as episode:
        assert "1.41'" in (await episode.call("square_root", {"number": 2, "precision": 3})).text
        assert "3.0" in (await episode.call("logarithm", {"value": 8, "base": 2, "precision": 97})).text
    assert (mpmath.mp.dps, decimal.getcontext().prec) == before


@pytest.mark.parametrize("doublings", [0, 20])
async def test_huge_or_cyclic_tree_is_not_traversed(host, doublings):
    episode = await host.open_episode(task=make_backend_task("GorillaFileSystem", "pwd()"))
    await episode.call("mkdir", {"dir_name": "a"})
    for index in range(doublings):
        await episode.call("cp", {"source": "a", "destination": f"b{index}"})
        await episode.call("mv", {"source": f"b{index}", "destination": "a"})
    if not doublings:
        await episode.call("cp", {"source": "a", "destination": "a"})
    for name in ("find", "du"):
        assert "too large to walk" in (await episode.call(name)).text
    assert (await episode.turn("Done.")).result.error_type == "multi_turn:instance_state_mismatch"


async def test_oversized_arguments_are_rejected(host):
    async with await host.open_episode(task=make_backend_task("TravelAPI", "list_all_airports()")) as episode:
        arguments = {"base_currency": "USD", "target_currency": "JPY", "value": "x" * 60_000}
        assert "longer than 50000" in (await episode.call("compute_exchange_rate", arguments)).text


async def test_errors_that_list_a_set_are_sorted(host):
    task = make_backend_task("TicketAPI", "logout()", ticket_queue=[{"id": 1}])
    async with await host.open_episode(task=task) as episode:
        result = await episode.call("edit_ticket", {"ticket_id": 1, "updates": dict.fromkeys("fedcba")})
        assert result.text == '{"error": "Invalid fields for update: a, b, c, d, e, f"}'
    task = make_backend_task("TravelAPI", "list_all_airports()", credit_card_list={"c": {"balance": 1}})
    async with await host.open_episode(task=task) as episode:
        trip = {"travel_date": "2024-01-01", "travel_from": "SFO", "travel_to": "LAX", "travel_class": "deck"}
        result = await episode.call("book_flight", {"access_token": None, "card_id": "c", **trip})
        assert "{'business', 'economy', 'first'}" in result.text


async def test_tweet_mentions_do_not_leak_between_episodes(host):
    for _ in range(2):
        async with await host.open_episode(
            task=make_backend_task("TwitterAPI", "retweet(0)", authenticated=True)
        ) as episode:
            assert '"mentions": []' in (await episode.call("post_tweet", {"content": "Hello."})).text
            assert not (await episode.call("mention", {"tweet_id": 0, "mentioned_usernames": ["@a"]})).is_error


async def test_long_context_card_balance_does_not_leak_between_episodes(host):
    outputs = []
    for _ in range(2):
        task = make_backend_task("TravelAPI", "list_all_airports()", "multi_turn_long_context")
        async with await host.open_episode(task=task) as episode:
            outputs.append((await episode.call("get_all_credit_cards")).text)
            trip = {"travel_date": "2024-01-01", "travel_from": "SFO", "travel_to": "LAX", "travel_class": "economy"}
            card = outputs[0].split('"')[3]
            assert not (await episode.call("book_flight", {"access_token": None, "card_id": card, **trip})).is_error
            assert (await episode.call("get_all_credit_cards")).text != outputs[0]
    assert outputs[0] == outputs[1]


async def test_gold_arguments_do_not_leak_between_episodes(host):
    task = make_backend_task("TwitterAPI", "post_tweet('Hello.', mentions=['@a'])", authenticated=True)
    task["ground_truth"][0].append("mention(0, ['@b'])")
    for _ in range(2):
        episode = await host.open_episode(task=task)
        await episode.call("post_tweet", {"content": "Hello.", "mentions": ["@a"]})
        await episode.call("mention", {"tweet_id": 0, "mentioned_usernames": ["@b"]})
        assert (await episode.turn("Done.")).result.reward == 1


async def test_tasks_with_same_id_have_separate_tools(host):
    for name in ("f", "g"):
        function = {"name": name, "description": "F.", "parameters": {"type": "dict", "properties": {}}}
        task = {"task_id": "own", "category": "irrelevance", "prompt": "Go.", "function": [function]}
        async with await host.open_episode(task=task) as episode:
            assert [tool["name"] for tool in episode.tools] == [name]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"category": "simple_python"}, "needs a function"),
        ({"category": "irrelevance", "function": [{"name": "f", "parameters": {}}]}, "function 0 needs a name, a desc"),
        ({"category": "multi_turn_base", "involved_classes": ["WebSearchAPI"]}, "involved_classes needs .* MathAPI"),
    ],
)
async def test_task_without_valid_tools_is_rejected(host, fields, message):
    with pytest.raises(gh.HostError, match=message):
        await host.open_episode(task={"prompt": "Go.", "ground_truth": [["f()"]], **fields})
