"""The `sft` format. `tests/interop/trl/test_sft.py` trains on it."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host.models.chat import from_chat
from gym_host.models.items import function_call, function_output, message
from gym_host_eval.export.files import RolloutSkippedError
from gym_host_eval.export.sft import SftFormat

GO, DONE, SILENCE = message("user", "Go."), message("assistant", "Done."), message("assistant", "")
CALL, RESULT = function_call("add", '{"n": 1}', "same"), function_output("same", "1")
THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "x"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def build_rollout(output, opening=(GO,), request=None, **fields):
    parameters = {"input": list(opening), **(request or {})}
    return {"responses_create_params": parameters, "response": {"output": list(output)}, "tool_calls": [], **fields}


def export_line(*output, keep_reasoning=False, **fields):
    [line] = SftFormat(object_arguments=False, keep_reasoning=keep_reasoning)(build_rollout(output, **fields)).lines
    return line


def outline_messages(*output, **fields):
    """Return each message as its role, its content and its calls' arguments."""
    return [
        (
            chat_message["role"],
            chat_message["content"],
            *(call["function"]["arguments"] for call in chat_message.get("tool_calls", ())),
        )
        for chat_message in export_line(*output, **fields)["messages"]
    ]


def test_system_messages_are_merged_and_text_parts_are_joined():
    parts = [{"type": "input_text", "text": "One."}, {"type": "input_text", "text": "Two."}]
    opening = [message("system", "Own."), message("developer", "More."), {"role": "user", "content": parts}]
    assert outline_messages(DONE, opening=opening, request={"instructions": "First."}) == [
        ("system", "First.\n\nOwn.\n\nMore."),
        ("user", "One.\nTwo."),
        ("assistant", "Done."),
    ]


def test_tools_keep_only_chat_fields_and_the_key_is_omitted_without_tools():
    tool = {"type": "function", "name": "add", "description": None, "parameters": {"default": None}, "strict": True}
    tools = export_line(DONE, request={"tools": [{**tool, "defer_loading": True}, {"type": "web_search"}]})["tools"]
    assert tools == [{"type": "function", "function": {"name": "add", "parameters": {"default": None}, "strict": True}}]
    [line], notices = SftFormat()(build_rollout([DONE], request={"tools": [{"type": "web_search"}]}))
    assert list(line) == ["messages"] and "tools other than functions" in str(notices)


def test_vendor_fields_and_token_ids_are_omitted():
    call = {"id": "c" * 99, "function": {"name": "add", "arguments": ""}, "extra_content": {"signature": "x"}}
    chat_message = {
        "role": "assistant",
        "content": None,
        "tool_calls": [call],
        "generation_token_ids": [1],
        "refusal": None,
    }
    written = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    assert export_line(*from_chat(chat_message), opening=[{**GO, "cache_control": {}}])["messages"] == [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [written]},
    ]


@pytest.mark.parametrize(
    "output",
    [
        [THOUGHT, DONE],
        from_chat({"role": "assistant", "content": "Done.", "reasoning_content": "Hm."}),
        from_chat({"role": "assistant", "content": "Done.", "reasoning": "Hm.", "reasoning_details": [{}]}),
        from_chat(
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Done."}],
            }
        ),
    ],
)
def test_reasoning_is_kept_only_with_keep_reasoning(output):
    plain = {"role": "assistant", "content": "Done."}
    assert export_line(*output)["messages"][1:] == [plain]
    assert "--keep-reasoning" in str(SftFormat()(build_rollout(output)).notices)
    assert export_line(*output, keep_reasoning=True)["messages"][1:] == [{**plain, "reasoning_content": "Hm."}]


@pytest.mark.parametrize("ending", [[], [RESULT], [RESULT, SILENCE], [RESULT, SILENCE, GO], [RESULT, GO, THOUGHT]])
def test_line_ends_with_the_last_assistant_output(ending):
    assert outline_messages(CALL, *ending) == [("user", "Go."), ("assistant", "", '{"n": 1}')]


def test_empty_assistant_message_is_kept_only_between_user_messages():
    roles = [role for role, *_ in outline_messages(CALL, RESULT, SILENCE, GO, SILENCE, GO, DONE)]
    assert roles == ["user", "assistant", "tool", "user", "assistant", "user", "assistant"]


def test_results_follow_their_calls_in_order():
    calls = [function_call("add", f'{{"n": {n}}}', str(n)) for n in (1, 2)]
    results = [function_output(str(n), f"got {n}") for n in (2, 1)]
    assert outline_messages(message("assistant", "A."), *calls, message("assistant", "B."), *results, DONE)[1:] == [
        ("assistant", "A.\n\nB.", '{"n": 1}', '{"n": 2}'),
        ("tool", "got 1"),
        ("tool", "got 2"),
        ("assistant", "Done."),
    ]


@pytest.mark.parametrize(
    "fault",
    [
        [function_call("add", '{"n":', "same"), function_output("same", "rejected")],
        [function_call("add", "[1]", "same"), function_output("same", "rejected")],
        [function_call("add<|channel|>", "{}", "same"), function_output("same", "no such tool")],
        [function_call("add", "{}", "unanswered")],
        [function_output("no call has this id", "1")],
    ],
)
def test_a_call_that_never_ran_is_removed(fault):
    assert export_line(*fault, CALL, RESULT, DONE) == export_line(CALL, RESULT, DONE)


def test_a_tools_images_follow_in_a_user_message():
    [line], notices = SftFormat()(build_rollout([CALL, function_output("same", [IMAGE]), DONE]))
    result, shown = line["messages"][2:4]
    assert (result["content"], shown["role"]) == ("[image 1: see the next user message]", "user")
    assert shown["content"][1] == {"type": "image_url", "image_url": {"url": IMAGE["image_url"], "detail": "auto"}}
    assert "had images" in str(notices)


@pytest.mark.parametrize(
    ("rollout", "reason"),
    [
        (build_rollout([]), "said nothing"),
        (build_rollout([THOUGHT, message("assistant", "\n")]), "said nothing"),
        (build_rollout([SILENCE], opening=[GO, DONE, GO]), "said nothing"),
        (build_rollout([function_call("add", "{"), SILENCE]), "said nothing"),
        (build_rollout([DONE], stop_reason="max_output_tokens"), "cut off"),
        (build_rollout([DONE], stop_reason="context_length_exceeded"), "cut off"),
        (build_rollout([DONE], stop_reason="turn_timeout"), "cut off"),
        (build_rollout([DONE], stop_reason="time_limit"), "cut off"),
        (build_rollout([{**DONE, "status": "incomplete"}, GO, DONE]), "cut off"),
        (build_rollout([DONE], tool_calls=[{"name": "add"}]), "calls that the transcript lacks"),
        (build_rollout([{"type": "web_search_call"}, DONE]), "no Chat form"),
        (build_rollout([DONE], opening=[{"role": "user", "content": [{"type": "input_audio"}]}]), "no Chat form"),
    ],
)
def test_rollout_without_a_faithful_chat_form_is_skipped(rollout, reason):
    with pytest.raises(RolloutSkippedError, match=reason):
        SftFormat()(rollout)


def test_context_overflow_does_not_count_as_a_truncated_message():
    assert outline_messages(DONE, GO, stop_reason="context_length_exceeded") == [
        ("user", "Go."),
        ("assistant", "Done."),
    ]


IDS = st.sampled_from(["a", "b", None, 7])
ITEMS = st.one_of(
    st.sampled_from([GO, DONE, SILENCE, THOUGHT, message("developer", "Mind."), {"role": "user", "content": [IMAGE]}]),
    st.fixed_dictionaries(
        {"type": st.just("function_call"), "call_id": IDS, "name": st.sampled_from(["add", "add", "", None])},
        optional={"arguments": st.sampled_from(["{}", '{"n": "é"}', "", "{", "1", '{"n": NaN}', '{"n": "\ud800"}', 1])},
    ),
    st.builds(function_call, st.just("add"), st.just("{}"), st.just("a")),
    st.builds(function_output, IDS, st.sampled_from(["1", "", None, [IMAGE]])),
).map(copy.deepcopy)


@given(st.lists(ITEMS, max_size=3), st.lists(ITEMS, min_size=3, max_size=14), st.booleans())
def test_any_transcript_gives_a_valid_conversation(opening, output, as_objects):
    rollout = build_rollout(output, opening)
    before = copy.deepcopy(rollout)
    try:
        [line] = SftFormat(as_objects)(rollout).lines
    except RolloutSkippedError:
        assert DONE not in output
        return
    assert rollout == before
    waiting, ids, role = [], [], None
    for chat_message in line["messages"]:
        assert not chat_message["role"] == role == "assistant"
        role = chat_message["role"]
        assert isinstance(chat_message["content"], str) or role == "user"
        assert set(chat_message) <= {"role", "content", "tool_calls", "tool_call_id"}
        assert chat_message["tool_call_id"] == waiting.pop(0) if role == "tool" else not waiting
        for call in chat_message.get("tool_calls", ()):
            arguments = call["function"]["arguments"]
            assert (
                call["function"]["name"] == "add" and type(arguments if as_objects else json.loads(arguments)) is dict
            )
            waiting.append(call["id"])
            ids.append(call["id"])
    assert role == "assistant" and (chat_message["content"] or chat_message["tool_calls"]) and len(set(ids)) == len(ids)
    assert json.dumps(line).count("Done.") == (opening + output).count(DONE)
