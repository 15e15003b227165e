"""A rollout's recorded token ids as training sequences. `models/token_log.py` describes the record."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, FiniteFloat, NonNegativeInt, PositiveInt, Strict, ValidationError

from gym_host.errors import describe_invalid
from gym_host.failures import Failure
from gym_host.models.items import Item
from gym_host.runtime.connection import EpisodeState, OpenEpisode, Result
from gym_host_eval.rollouts.item_token_ids import collect_item_token_ids
from gym_host_eval.rollouts.migrations import has_unredacted_token_ids


class NoTokenIdsError(ValueError):
    pass


class _Call(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    extends: int | None = None
    copies: int | None = None
    prompt_tokens: int
    prompt: list[NonNegativeInt | list[int]]
    output: list[NonNegativeInt]
    logprobs: list[FiniteFloat]
    policy_version: str | None = None
    version_changes: list[Annotated[tuple[str, PositiveInt], Strict(False)]] = []
    step: NonNegativeInt = 0


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    token_ids: list[_Call]
    step_rewards: list[FiniteFloat]


def training_sequences(result: object) -> list[dict[str, Any]]:
    """Return the lines that `gym-host export --format tokens` writes for `result`.

    It may be a rollout, a `Result`, an `EpisodeState`, an `OpenEpisode`, a `Group`, an `Evaluation`, or the JSON form
    of one, such as a response of `/run`. A rollout has no lines if it failed, is masked, or has a secret in its
    transcript. Raises `ValueError` if it has no token ids, or damaged ones.
    """
    return [line for rollout in _iter_rollouts(result) for line in iter_training_sequences(rollout)]


def _iter_rollouts(result: object) -> Iterator[Mapping[str, Any]]:
    """Yield the rollouts in any result of the public API."""
    match result:
        case None | Failure() | {"failure": dict()} | {"_ng_failure_class": _}:
            return  # `None` is the `result` of a failed episode
        case {"response": dict()} if isinstance(result, Mapping):
            yield result
        case {"status": "waiting" | "working"}:
            raise ValueError("the episode has not ended, so it has no training sequences yet.")
        case {"result": dict(inner), "task_id": {"taskset": environment, "task_id": task_id}}:
            yield {"environment": environment, "task_id": task_id, **inner}
        case {"result": inner} | OpenEpisode(state=inner):
            yield from _iter_rollouts(inner)
        case {"rollouts": list(rollouts)} | object(rollouts=list(rollouts)) | list(rollouts):
            for rollout in rollouts:
                yield from _iter_rollouts(rollout)
        case Result() | EpisodeState():
            yield from _iter_rollouts(dict(result))
        case Mapping():
            yield result
        case _:
            raise TypeError(f"training_sequences() takes a rollout, a result or a group, not {type(result).__name__}.")


def iter_training_sequences(rollout: Mapping[str, Any], *, is_trusted: bool = False) -> Iterator[dict[str, Any]]:
    """Yield one rollout's lines, building one at a time. An error is raised before the first.

    `is_trusted` skips the validation, for a record that this process made.
    """
    if rollout.get("failure") or rollout.get("mask_sample") or has_secret_in_token_ids(rollout):
        return
    response, run = rollout.get("response") or {}, rollout.get("run", {})
    # Only step rewards from `add_reward()` have `steps`. A grade's own field of that name counts other steps.
    has_steps = any("steps" in turn for turn in rollout.get("turns") or ())
    step_rewards = rollout.get("step_rewards", []) if has_steps else []
    try:
        calls: Any = response.get("token_ids")
        if "token_ids" not in response and not (calls := collect_item_token_ids(rollout) if response else []):
            if run.get("setup", {}).get("token_ids") and (is_trusted or not response.get("usage")):
                return  # the agent never called its model
            raise NoTokenIdsError("the rollout has no token ids; play it with --token-ids, or submit them in turn().")
        if not is_trusted:
            _check_calls(_Record.model_validate({"token_ids": calls, "step_rewards": step_rewards}).token_ids)
    except NoTokenIdsError:
        raise
    except ValueError as error:
        reason = describe_invalid(error) if isinstance(error, ValidationError) else error
        raise ValueError(f"the rollout's token ids are damaged: {reason}.") from None
    chains = _split_into_chains(calls)
    keys = {key: rollout.get(key) for key in ("environment", "task_id", "rollout_index")}
    if "group_id" in run:
        keys["group_id"] = run["group_id"]
    for index, sequence in enumerate(_build_sequences(calls, chains, _get_call_rewards(calls, step_rewards))):
        yield {
            **keys,
            "response_id": response.get("id"),
            "sequence_index": index,
            "sequence_count": len(chains),
            "reward": rollout["reward"],
            "stop_reason": rollout.get("stop_reason"),
            **sequence,
        }


def has_secret_in_token_ids(rollout: Mapping[str, Any]) -> bool:
    """Return whether the ids of `rollout` were withheld, or may encode a secret that is redacted in its transcript."""
    return bool((rollout.get("response") or {}).get("token_ids_withheld")) or has_unredacted_token_ids(rollout)


def count_sequences(calls: Any) -> Counter[str]:
    """Count the calls, sequences and breaks in one rollout's `response.token_ids`, without reading the ids."""
    if not (calls and isinstance(calls, list)):
        return Counter()
    sequences = sum(not (isinstance(call, dict) and "extends" in call) for call in calls)
    return Counter(calls=len(calls), sequences=sequences, breaks=max(sequences - 1, 0))


def _check_calls(calls: list[_Call]) -> None:
    """Raise `ValueError` if the record is inconsistent."""
    lengths: dict[int | None, int] = {}  # of each call's ids: its prompt and its output
    last_calls: set[int] = set()  # of each sequence so far
    for index, call in enumerate(calls):
        if call.extends is not None:
            if call.extends not in last_calls:
                raise ValueError(f"call {index} extends a call that ends no sequence")
            last_calls.remove(call.extends)
        prompt_length = lengths.get(call.extends, 0)
        source_length = lengths.get(call.copies, 0) if call.extends is None else 0
        for part in call.prompt:
            if isinstance(part, int):
                prompt_length += 1
            elif len(part) == 2 and 0 <= part[0] < part[1] <= source_length:
                prompt_length += part[1] - part[0]
            else:
                raise ValueError(f"call {index} copies ids that no earlier call has")
        if prompt_length != call.prompt_tokens or not 0 < len(call.output) == len(call.logprobs):
            raise ValueError(f"the ids of call {index} do not add up")
        lengths[index] = prompt_length + len(call.output)
        last_calls.add(index)


def _split_into_chains(calls: Sequence[Item]) -> list[list[int]]:
    """Return the indexes of each sequence's calls."""
    chains: list[list[int]] = []
    chain_by_last_call: dict[int | None, list[int]] = {}
    for index, call in enumerate(calls):
        if (chain := chain_by_last_call.pop(call.get("extends"), None)) is None:
            chains.append(chain := [])
        chain.append(index)
        chain_by_last_call[index] = chain
    return chains


def _get_call_rewards(calls: Sequence[Item], step_rewards: Sequence[float]) -> list[float]:
    """Credit each step's reward to the latest call at that step. A step that precedes all calls has none."""
    rewards = [0.0] * len(calls)
    steps = [call.get("step", index) for index, call in enumerate(calls)]
    for step, reward in enumerate(step_rewards):
        if call_count := bisect_right(steps, step):
            rewards[call_count - 1] += reward
    return rewards


def _build_sequences(
    calls: Sequence[Item], chains: list[list[int]], rewards: list[float]
) -> Iterator[dict[str, list[Any]]]:
    """Yield each sequence's token fields. Its ids are kept only while a later sequence copies them."""
    sequence_by_call = {call_index: index for index, chain in enumerate(chains) for call_index in chain}
    sources = [sequence_by_call.get(calls[chain[0]].get("copies", -1), -1) for chain in chains]
    last_uses = {source: index for index, source in enumerate(sources)}
    retained: dict[int, list[int]] = {}
    for index, (chain, source) in enumerate(zip(chains, sources, strict=True)):
        source_ids = retained.pop(source, []) if last_uses[source] == index else retained.get(source, [])
        prompt = calls[chain[0]]["prompt"]
        prompt_ids = _expand_copies(prompt, source_ids) if source_ids else list(prompt)
        ids: list[int] = []
        logprobs: list[float] = []
        mask: list[int] = []
        spans: list[dict[str, Any]] = []
        for call_index in chain:
            call = calls[call_index]
            unsampled_ids = call["prompt"] if spans else []
            ids += unsampled_ids
            spans.append(_build_span(call, len(ids), rewards[call_index]))
            ids += call["output"]
            logprobs += [0.0] * len(unsampled_ids) + call["logprobs"]
            mask += [0] * len(unsampled_ids) + [1] * len(call["output"])
        if last_uses.get(index, index) > index:
            retained[index] = prompt_ids + ids
        yield {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": logprobs, "env_mask": mask, "spans": spans}


def _expand_copies(parts: list[int | list[int]], source_ids: list[int]) -> list[int]:
    ids: list[int] = []
    for part in parts:
        ids += [part] if isinstance(part, int) else source_ids[part[0] : part[1]]
    return ids


def _build_span(call: Item, start: int, reward: float) -> dict[str, Any]:
    end = start + len(call["output"])
    span = {"start": start, "end": end, "policy_version": call.get("policy_version"), "reward": reward}
    if changes := call.get("version_changes"):
        starts = [(span["policy_version"], start), *((version, start + index) for version, index in changes)]
        span["policy_versions"] = [
            {"version": version, "start": first, "end": last}
            for (version, first), (_, last) in pairwise([*starts, (None, end)])
        ]
    return span
