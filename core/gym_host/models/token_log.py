"""The token ids of an episode's model calls. Each prompt repeats much of an earlier call, so only the rest is kept.

A call's ids are its prompt's and then its output's. Its record has `prompt_tokens`, `prompt`, `output` and `logprobs`,
and may name an earlier call by its index:

- With `extends`, the prompt is all of that call's ids, and then `prompt`. No call is extended twice.
- With `copies`, each `[start, stop]` in `prompt` stands for that slice of that call's ids.

It may also have `policy_version`; `version_changes`, with `[version, index]` for each weight update during the output;
and `step`, its index in `step_rewards` if that is not its own index.

In memory, ids are the code points of a `str`, which is compact and has fast searches.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gym_host.models.token_ids import Versions

_MIN_COPY_LENGTH = 8
_MAX_SOURCES = 64

_Parts = list[int | list[int]]


@dataclass(slots=True)
class _Source:
    ids: str
    uncopied_count: int
    """The number of `ids` that no later call has copied."""


class TokenLog:
    def __init__(self) -> None:
        self.calls: list[dict[str, Any]] = []
        self.by_conversation: dict[str, int] = {}
        """Each call's index, by the digest of its messages and output. For servers that require the ids back."""
        self._sources: dict[int, _Source] = {}
        """The calls that a prompt may extend or copy, oldest first."""

    def add(
        self,
        prompt_ids: Sequence[int],
        output_ids: list[int],
        logprobs: list[float],
        versions: Versions | None = None,
        step: int | None = None,
    ) -> int:
        """Record a call and return its index."""
        prompt, index = "".join(map(chr, prompt_ids)), len(self.calls)
        stored = self._encode_extension(prompt) or self._encode_copy(prompt) or {"prompt": list(prompt_ids)}
        call = {"prompt_tokens": len(prompt), **stored, "output": output_ids, "logprobs": logprobs}
        if versions:
            call["policy_version"] = versions[0][0]
            if len(versions) > 1:
                call["version_changes"] = list(map(list, versions[1:]))
        if step not in (None, index):
            call["step"] = step
        self.calls.append(call)
        ids = prompt + "".join(map(chr, output_ids))
        self._sources[index] = _Source(ids, len(ids))
        if len(self._sources) > _MAX_SOURCES:
            older = list(self._sources)[: _MAX_SOURCES // 2]
            del self._sources[min(older, key=lambda source_index: self._sources[source_index].uncopied_count)]
        return index

    def get_prompt(self, index: int) -> list[int] | None:
        """Return the full prompt of the call at `index`, or `None` if it can no longer be extended."""
        source = self._sources.get(index)
        return list(map(ord, source.ids[: self.calls[index]["prompt_tokens"]])) if source else None

    def _encode_extension(self, prompt: str) -> dict[str, Any] | None:
        extended = [index for index, source in self._sources.items() if prompt.startswith(source.ids)]
        if not extended:
            return None
        index = max(extended, key=lambda source_index: len(self._sources[source_index].ids))
        return {"extends": index, "prompt": list(map(ord, prompt[len(self._sources.pop(index).ids) :]))}

    def _encode_copy(self, prompt: str) -> dict[str, Any] | None:
        best: tuple[int, _Parts] | None = None
        for index, source in reversed(self._sources.items()):
            part_limit = len(best[1] if best else prompt)
            if len(prompt) - len(source.ids) < part_limit and (parts := _encode_parts(prompt, source.ids, part_limit)):
                best = index, parts
        if best is None:
            return None
        index, parts = best
        source, copied = self._sources[index], sum(part[1] - part[0] for part in parts if isinstance(part, list))
        source.uncopied_count = min(source.uncopied_count, len(source.ids) - copied)
        return {"copies": index, "prompt": parts}


def _encode_parts(prompt: str, source: str, part_limit: int) -> _Parts | None:
    """Encode `prompt` as ids and slices of `source`, if that takes fewer than `part_limit` entries."""
    parts: _Parts = []
    offset = literal_start = 0
    while offset < len(prompt) and len(parts) < part_limit:
        start, length = _find_longest_match(prompt, offset, source)
        if length:
            parts.append([start, start + length])
            offset = literal_start = offset + length
        else:  # each search scans the whole source, so the step grows within a long run of new ids
            step = max(_MIN_COPY_LENGTH, (offset - literal_start) // 8)
            parts += map(ord, prompt[offset : offset + step])
            offset += step
    return parts if len(parts) < part_limit else None


def _find_longest_match(prompt: str, offset: int, source: str) -> tuple[int, int]:
    """Return the start in `source` and the length of the longest match for `prompt[offset:]`."""
    start, length, min_length = 0, 0, _MIN_COPY_LENGTH
    while (
        offset + min_length <= len(prompt)
        and (match_start := source.find(prompt[offset : offset + min_length], start)) >= 0
    ):
        start, length = match_start, _get_common_prefix_length(prompt[offset:], source[match_start:])
        min_length = length + 1
    return start, length


def _get_common_prefix_length(first: str, second: str) -> int:
    return bisect_left(range(len(first)), True, key=lambda last: not second.startswith(first[: last + 1]))
