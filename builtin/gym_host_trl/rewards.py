"""The reward function, and the workaround for TRL counting a missing reward as 0."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from gym_host.errors import ConfigurationError
from gym_host.failures import Stop
from gym_host.models.items import Item
from gym_host_trl.attempt import Attempt
from gym_host_trl.rollout import Rollout
from gym_host_trl.source import gather_all


class PlayedEpisode:
    """One of the `environments` that reward functions get from `rollout_func`."""

    def __init__(self, attempt: Attempt, messages: list[Item]) -> None:
        self.messages = messages
        self.result = attempt.result
        self.stop_reason = None if self.result is None else self.result.stop_reason
        self._reward = attempt.reward

    def __repr__(self) -> str:
        return f"PlayedEpisode(stop_reason={self.stop_reason!r})"


async def episode_reward(
    *,
    completions: Sequence[Sequence[Item]],
    completion_ids: Sequence[Sequence[int]] | None = None,
    environments: Sequence[object] | None = None,
    **columns: Any,
) -> list[float | None]:
    """The reward function for `GRPOTrainer`. A factory's episodes get the model's answer, and are graded at once.

    A failed or masked episode gets `None`, or its group's mean where TRL would count `None` as 0. TRL's `get_reward()`
    is not used, since it is not told the answer.
    """
    trainer = getattr(columns.get("log_metric"), "__self__", None)  # TRL does not pass itself, but one of its methods
    if environments is None:
        raise ConfigurationError(
            "TRL gave episode_reward no episodes; give GRPOTrainer rollout_func= or environment_factory=, or give "
            "AsyncGRPOTrainer reward_funcs=factory.group_reward."
        )

    async def grade_rollout(environment: object, completion: Sequence[Item], token_ids: Sequence[int]) -> float | None:
        if not isinstance(environment, Rollout):
            return environment._reward if isinstance(environment, PlayedEpisode) else None
        attempt = environment._attempt
        if getattr(trainer, "_is_vlm", None) is False:
            attempt.source.accepts_images = False
        await attempt.source.run_in_host_loop(attempt.grade, completion, detect_stop(completion, token_ids, trainer))
        return attempt.reward

    rollouts = zip(environments, completions, completion_ids or [()] * len(completions), strict=True)
    rewards = await gather_all(grade_rollout(*rollout) for rollout in rollouts)
    pairs = list(zip(environments, rewards, strict=True))
    unrewarded = [item for item, reward in pairs if isinstance(item, Rollout) and reward is None]
    if not unrewarded or trainer is None or not counts_none_as_zero(trainer):
        return rewards
    warn = unrewarded[0]._source.warn_once
    # This runs in a thread of TRL's, where it is not safe to ask the other processes for the rest of a group.
    size, start = get_group_size(trainer), trainer.accelerator.process_index * len(rewards)
    warn(
        "TRL counts a missing reward as 0 beside another reward function, so such a rollout gets its group's mean. The "
        "other functions still score it, and the model is trained on that score; rollout_func leaves it out."
    )
    filled = fill_group_means(rewards, size, start)
    if len(rewards) % size and None in filled:
        warn(
            "A rollout without a reward may COUNT AS 0: its group is split over processes, and this one has no graded "
            "rollout of it. Make each process's generation batch a multiple of num_generations, or use rollout_func."
        )
    return [mean if isinstance(item, Rollout) else reward for (item, reward), mean in zip(pairs, filled, strict=True)]


def detect_stop(completion: Sequence[Item], token_ids: Sequence[int] = (), trainer: Any = None) -> Stop:
    """Return the limit at which TRL's own loop ended `completion`, or `False`. TRL does not report it."""
    if completion and completion[-1].get("tool_calls"):  # TRL did not return the outputs of these calls
        round_count = sum(bool(message.get("tool_calls")) for message in completion)
        is_step_limit = trainer is None or round_count > trainer.max_tool_calling_iterations
        return "max_steps" if is_step_limit else "max_output_tokens"
    if trainer is None or not token_ids or token_ids[-1] in trainer.eos_token_ids:
        return False
    has_custom_stop = {"stop", "stop_strings", "stop_token_ids"} & (trainer.args.generation_kwargs or {}).keys()
    if has_custom_stop and len(token_ids) != trainer.max_completion_length:
        return False
    return "max_output_tokens"


def counts_none_as_zero(trainer: Any) -> bool:
    """TRL adds up a rollout's rewards with `nansum`, and leaves out only a rollout whose rewards are all `None`."""
    return len(trainer.reward_funcs) > 1


def get_group_size(trainer: Any) -> int:
    return int(trainer.num_generations if trainer.model.training else trainer.num_generations_eval)


def fill_group_means(rewards: Sequence[float | None], size: int, start: int = 0) -> list[float | None]:
    """Replace each `None` with its group's mean, which has zero advantage and leaves the baseline unchanged.

    `start` is the index of the first reward in the global batch. A group with no reward is unchanged.
    """
    graded: dict[int, list[float]] = {}
    for index, reward in enumerate(rewards, start):
        if reward is not None:
            graded.setdefault(index // size, []).append(reward)
    means = {group: fmean(values) for group, values in graded.items()}
    return [means.get(index // size) if reward is None else reward for index, reward in enumerate(rewards, start)]
