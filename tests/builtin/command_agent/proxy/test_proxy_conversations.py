"""The reconstruction of conversations from model calls, and their export as SFT data."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_host.models.items import extract_text, function_call, function_output, message
from gym_host_command_agent.proxy.conversations import Conversations
from helpers.rollout_lines import make_rollout, write_rollouts

TOOLS = [{"type": "function", "name": "shell", "parameters": {}}]
INITIAL_MESSAGES = [message("system", "Be brief."), message("user", "Go.")]


def record_call(record, history, *answer, tools=TOOLS, **fields):
    """Record a model call, and return `history` followed by `answer`."""
    output = [message("assistant", entry) if isinstance(entry, str) else entry for entry in answer]
    record.add_answer(record.add_prompt(history, tools), {"output": output, "usage": {"total_tokens": 2}, **fields})
    return [*history, *output]


def get_texts(items):
    return [extract_text(item.get("content") or item.get("output")) or item["name"] for item in items]


def get_full_history(conversations, index):
    conversation = conversations[index]
    if "continues" not in conversation:
        return conversation["items"]
    return (
        get_full_history(conversations, conversation["continues"]["conversation"])[
            : get_prefix_length(conversations, conversation)
        ]
        + conversation["items"]
    )


def get_prefix_length(conversations, branch):
    parent = conversations[branch["continues"]["conversation"]]
    return branch["continues"]["items"] + (get_prefix_length(conversations, parent) if "continues" in parent else 0)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.sampled_from("ab")), min_size=1, max_size=12))
def test_interleaved_and_forked_calls_can_be_reconstructed(steps):
    record, histories = Conversations(), [[]]
    for number, (history_index, question) in enumerate(steps):
        histories.append(
            record_call(record, [*histories[history_index % len(histories)], message("user", question)], f"{number}.")
        )
    conversations = record.to_records()
    recorded = [get_texts(get_full_history(conversations, index)) for index in range(len(conversations))]
    assert all(any(entry[: len(history)] == get_texts(history) for entry in recorded) for history in histories)
    assert sum(entry["model_calls"] for entry in conversations) * 2 == sum(
        entry["usage"]["total_tokens"] for entry in conversations
    )
    assert (
        sum(len(entry["items"]) for entry in conversations)
        <= 2 * len(steps)
        == 2 * sum(c["model_calls"] for c in conversations)
    )


def test_subagents_with_identical_answers_have_separate_conversations():
    record = Conversations()
    first, second = (record_call(record, [message("user", name)], "Yes.") for name in ("A", "B"))
    record_call(record, [*first, message("user", "More")], "No.")
    assert [get_texts(entry["items"]) for entry in record.to_records()] == [
        ["A", "Yes.", "More", "No."],
        get_texts(second),
    ]


EDITS = {
    "nothing": lambda history, step: history,
    "the time": lambda history, step: [message("system", f"It is {step}."), *history[1:]],
    "a window": lambda history, step: history[:2] + history[2:][-6:],
    "old results": lambda history, step: [
        {**item, "output": "(cut)"} if "output" in item and index < len(history) - 6 else item
        for index, item in enumerate(history)
    ],
    "thinking": lambda history, step: [
        message("assistant", extract_text(item["content"])[8:]) if item.get("role") == "assistant" else item
        for item in history
    ],
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_agent_that_edits_its_history_has_one_conversation_that_grows_linearly(edit):
    def record_steps(steps):
        record, history = Conversations(), INITIAL_MESSAGES
        for step in range(steps):
            answer = [message("assistant", f"</think>Step {step}."), function_call("shell", "{}")]
            record_call(record, EDITS[edit](history, step), *answer)
            history = [*history, *answer, function_output(answer[1]["call_id"], f"{step} " * 200)]
        return record.to_records()

    (short,), (long,) = record_steps(10), record_steps(100)
    assert len(json.dumps(long)) < 14 * len(json.dumps(short))
    assert (len(long["items"]), long["model_calls"], "rewrites" in long) == (301, 100, edit != "nothing")


def test_a_summary_that_replaces_the_history_is_kept():
    record = Conversations()
    history = record_call(record, INITIAL_MESSAGES, "Working.")
    record_call(record, [message("user", "A summary"), history[-1], message("user", "Go on.")], "Done.")
    (conversation,) = record.to_records()
    assert get_texts(conversation["items"]) == ["Be brief.", "Go.", "Working.", "Go on.", "Done."]
    rewrite = {"after_items": 3, "new_items": [message("user", "A summary")], "history": [0, [2, 3]]}
    assert conversation["rewrites"] == [rewrite]


def test_sft_has_a_line_for_each_whole_conversation(command, tmp_path):
    record, call = Conversations(), function_call("shell", "{}")
    record_call(record, INITIAL_MESSAGES, "An answer that the agent threw away.")
    history = record_call(record, INITIAL_MESSAGES, call)
    record_call(record, [message("user", "Check it.")], "Checked.", tools=[])
    record_call(record, [message("user", "A title?")], "Hal", incomplete_details={"reason": "max_output_tokens"})
    record_call(record, [*history, function_output(call["call_id"], "Checked.")], "Done.")
    record.add_prompt([message("user", "An example"), message("assistant", "of its own"), message("user", "?")], [])
    response = {"output": [message("assistant", "Printed.")], "agent_conversations": record.to_records()}
    result = command(
        "export", write_rollouts(tmp_path / "in.jsonl", make_rollout("t", 1, response=response)), "-o", "sft.jsonl"
    )
    main, subagent = map(json.loads, (tmp_path / "sft.jsonl").read_text().splitlines())
    assert [entry["content"] for entry in main["messages"]] == ["Be brief.", "Go.", "", "Checked.", "Done."]
    assert main["tools"][0]["function"]["name"] == "shell"
    assert subagent == {
        "messages": [{"role": "user", "content": "Check it."}, {"role": "assistant", "content": "Checked."}]
    }
    assert all(phrase in result.err for phrase in ("branched off", "cut off", "said nothing", "a line each"))


def test_export_error_names_the_invalid_conversation(command, tmp_path):
    response = {"output": [], "agent_conversations": [{"items": "none"}]}
    result = command(
        "export", write_rollouts(tmp_path / "in.jsonl", make_rollout("t", 1, response=response)), "-o", "sft.jsonl"
    )
    assert result.status == 2 and "agent_conversations.0.items" in result.err
