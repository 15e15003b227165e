"""Separation of a model's answer from its thinking, where the server returns both in one text."""

import re
from collections.abc import Sequence
from typing import Any

from gym_host.models.items import Item, extract_text, get_last_message

_TAG = "(?:think|thinking|thought|seed:think|mm:think)"
_HARMONY_START = r"(?:<\|start\|>assistant)?<\|channel\|>"
_OPEN = (
    rf"<{_TAG}>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|begin_of_thought\|>|<\|channel>thought"
    rf"|{_HARMONY_START}analysis<\|message\|>"
)
_CLOSE = (
    rf"</{_TAG}>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<\|end_of_thought\|>|<channel\|>"
    rf"|(?:<\|end\|>)?{_HARMONY_START}final<\|message\|>|\[BEGIN FINAL RESPONSE\]"
    r"|assistantfinal"  # Harmony's final channel, once a server has removed the special tokens
)
_THINKING_TAG = re.compile(f"(?P<open>{_OPEN})|{_CLOSE}")
_ANSWER_DELIMITER = re.compile(
    r"<\|(?:return|(?:START|END)_RESPONSE|(?:begin|end)_of_solution)\|>|\[END FINAL RESPONSE\]"
)
"""The delimiters that some models put around the answer after their thinking."""
_THINKING_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text", "thought")


def strip_thinking(text: str) -> str:
    """Return `text` without its thinking. Text that has none is returned unchanged."""
    segments: list[str] = []
    position = 0
    open_tag: re.Match[str] | None = None
    for tag in _THINKING_TAG.finditer(text):
        if tag["open"]:
            open_tag = open_tag or tag
            continue
        # With no opening tag, the tag was in the chat template, so all preceding text is thinking.
        if open_tag is None:
            segments.clear()
        else:
            segments.append(text[position : open_tag.start()])
        position, open_tag = tag.end(), None
    end = len(text)
    if open_tag is not None and (position or not _is_mentioned(text, open_tag)):
        end = open_tag.start()  # truncated thinking
    if (position, end) == (0, len(text)):
        return text
    return _ANSWER_DELIMITER.sub("", "".join(segments) + text[position:end]).strip()


def _is_mentioned(text: str, tag: re.Match[str]) -> bool:
    """Return whether `tag` is used as a word within a line, as in "the <think> tag"."""
    return bool(text[: tag.start()].rpartition("\n")[2].strip()) and text[tag.end() :][:1] in " `'\".,)"


def get_last_answer(items: Sequence[Item]) -> str:
    """Return the text of the last assistant message, without its thinking."""
    reply = get_last_message(items) or {}
    content = reply.get("chat_content") or reply.get("content")
    if isinstance(content, list):
        content = [part for part in content if not is_thinking(part)]
    return strip_thinking(extract_text(content))


def is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") in _THINKING_PARTS or part.get("thought") is True)
