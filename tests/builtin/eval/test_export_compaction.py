"""After an agent program changes its history, each exported answer still follows the prompt that produced it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host.models.items import extract_text, function_call, function_output, message
from gym_host_command_agent.proxy.conversations import Conversations
from gym_host_eval.export.sft import SftFormat

SYSTEM, TASK = message("system", "Be brief."), message("user", "Go.")


def get_texts(items):
    """Return one text for each item or Chat message. A call's is its arguments."""
    calls = (item.get("tool_calls", [{}])[0].get("function", item) for item in items)
    return [call.get("arguments") or extract_text(call.get("content") or call.get("output")) for call in calls]


class Program:
    def __init__(self):
        self.record, self.history, self.calls = Conversations(), [SYSTEM, TASK], []

    def call_model(self, prompt, answer):
        self.record.add_answer(self.record.add_prompt(prompt, []), {"output": [answer]})
        self.calls.append(get_texts([*prompt, answer]))

    def run_step(self):
        call = function_call("shell", f'{{"step": {len(self.calls)}}}')
        self.call_model(self.history, call)
        self.history = [*self.history, call, function_output(call["call_id"], f"result {len(self.calls)}")]

    def edit_history(self, kind):
        if kind in ("claude_code", "codex"):
            summary = f"summary {len(self.calls)}"
            self.call_model([*self.history, message("user", "Summarise.")], message("assistant", summary))
            self.calls[-1].append("optional")
            kept = [message("user", summary)]
            self.history = [SYSTEM, TASK, *kept] if kind == "codex" else [SYSTEM, *kept, *self.history[-2:]]
        elif kind == "window":
            self.history = [SYSTEM, TASK, *self.history[-2:]]
        elif kind == "clock":
            self.history = [message("system", f"It is {len(self.calls)}."), *self.history[1:]]

    def export(self, conversations=None):
        """Return, for each answer that is trained on, the texts up to and including it."""
        rollout = {"response": {"agent_conversations": conversations or self.record.to_records()}}
        lines = [line["messages"] for line in SftFormat(object_arguments=False)(rollout).lines]
        return [
            get_texts(messages[: index + 1])
            for messages in lines
            for index, each in enumerate(messages)
            if each["role"] == "assistant" and each.get("weight", 1)
        ]


def play(edits):
    program = Program()
    program.run_step()
    for kind in edits:
        program.edit_history(kind)
        program.run_step()
    return program


@given(st.lists(st.sampled_from(["none", "none", "claude_code", "codex", "window", "clock"]), max_size=10))
def test_each_answer_is_exported_at_most_once_and_after_its_own_prompt(edits):
    program = play(edits)
    exported = program.export()
    assert all(each in program.calls or [*each, "optional"] in program.calls for each in exported)
    assert len({each[-1] for each in exported}) == len(exported)


@pytest.mark.parametrize("kind", ["claude_code", "codex", "window", "clock"])
@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 0)])
def test_no_step_is_lost_before_or_after_a_change(kind, before, after):
    program = play([*["none"] * before, kind, *["none"] * after, kind])
    exported = program.export()
    assert [each for each in program.calls if each[-1] != "optional" and each not in exported] == []


def test_an_earlier_file_is_exported_up_to_the_change():
    program = play(["none", "window", "none"])
    (conversation,) = program.record.to_records()
    del conversation["rewrites"][0]["history"]
    assert program.export([conversation]) == program.calls[:2]
