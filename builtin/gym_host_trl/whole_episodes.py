"""The `rollout_func` that TRL is given, which plays a batch of whole episodes with the trainer's model."""

from collections.abc import Awaitable, Iterable
from typing import Any

from gym_host.errors import ConfigurationError
from gym_host.models.items import Item, extract_text
from gym_host.plugins.loading import PluginSource
from gym_host_trl.adapter import Adapter, create_connection
from gym_host_trl.chat_tokens import ChatTokens
from gym_host_trl.rewards import PlayedEpisode, counts_none_as_zero, fill_group_means, get_group_size
from gym_host_trl.sampler import Sampler
from gym_host_trl.source import TASK_COLUMN, gather_all
from gym_host_trl.token_attempt import TokenAttempt


def rollout_func(
    plugins: Iterable[PluginSource] | None = None,
    *,
    url: str | None = None,
    environment: str | None = None,
    failure_reward: float | None = None,
    **options: Any,
) -> RolloutFunc:
    """A `rollout_func` for `GRPOTrainer`, which also needs `reward_funcs=episode_reward`.

    It plays user turns, and tasks may differ in their tools. The arguments are those of `environment_factory`.
    """
    return RolloutFunc(
        create_connection("rollout_func", plugins, url, options), environment, failure_reward=failure_reward
    )


class RolloutFunc(Adapter):
    """What `rollout_func()` returns. It closes at the end of a `with` block, or else of the program."""

    def rows(self) -> list[dict[str, Any]]:
        """The tasks, for `Dataset.from_list`. Each is opened once to learn its prompt; one that fails is left out."""
        rows: list[dict[str, Any]] = self._source.portal.call(self._source.build_rows)
        return [{**row, "prompt": _build_prompt(row)} for row in rows]

    def __call__(self, prompts: list[list[Item]], trainer: Any) -> dict[str, Any]:
        """Play one episode for each prompt. TRL has already repeated each for its group."""
        source = self._source
        sampler = Sampler(trainer, source.warn_once)
        chat = ChatTokens(trainer.processing_class, sampler.stop_ids, trainer.chat_template_kwargs, source.warn_once)
        attempts = [TokenAttempt(source, {TASK_COLUMN: _get_task_id(prompt)}, sampler, chat) for prompt in prompts]
        try:
            self._play_batch(attempts, sampler)
            self._run_all(attempt.finish() for attempt in attempts)
        finally:
            source.portal.call(source.abandon_all)
        for prompt, attempt in zip(prompts, attempts, strict=True):
            if attempt.episode is not None and _join_text(prompt) != _join_text(attempt.episode.messages):
                source.warn_once("A row's prompt differs from its episode's opening, which is what the model is shown.")
        return {
            **_build_sequences(attempts, sampler),
            "environments": self._build_played_episodes(attempts, trainer, sampler),
        }

    def _play_batch(self, attempts: list[TokenAttempt], sampler: Sampler) -> None:
        """Alternate batched sampling and environment steps until no process has an active episode."""
        unopened = attempts
        while True:
            if unopened and not any(attempt.is_waiting for attempt in attempts):
                self._run_all(attempt.start() for attempt in unopened)
                # A full host has capacity once these have ended. If it admitted none, a retry will not help.
                retryable = [attempt for attempt in unopened if attempt.can_reopen]
                unopened = retryable if len(retryable) < len(unopened) else []
            for attempt in attempts:
                attempt.raise_if_misconfigured()
            active = [attempt for attempt in attempts if attempt.is_waiting]
            limits = sampler.gather([(attempt.remaining_tokens, attempt.remaining_context) for attempt in active])
            if limits:
                # One limit must fit every context in the batch. A truncated message continues in the next round.
                max_tokens = min(max(remaining for remaining, _ in limits), min(remaining for _, remaining in limits))
                samples = sampler.sample([attempt.prompt + attempt.completion for attempt in active], max_tokens)
                self._run_all(
                    attempt.add_sample(sample, max_tokens) for attempt, sample in zip(active, samples, strict=True)
                )
            elif not any(sampler.gather([bool(unopened)])):
                return

    def _run_all(self, awaitables: Iterable[Awaitable[None]]) -> None:
        self._source.portal.call(gather_all, awaitables)

    def _build_played_episodes(
        self, attempts: list[TokenAttempt], trainer: Any, sampler: Sampler
    ) -> list[PlayedEpisode]:
        played = [PlayedEpisode(attempt, attempt.messages) for attempt in attempts]
        rewards = sampler.gather([attempt.reward for attempt in attempts])
        if None in rewards and counts_none_as_zero(trainer):
            self._source.warn_once(
                "TRL counts a missing reward as 0 beside another reward function, so such a rollout gets its group's "
                "mean. It carries no loss, but what the other functions give it still counts in its group's baseline."
            )
            filled = fill_group_means(rewards, get_group_size(trainer))[
                trainer.accelerator.process_index * len(played) :
            ]
            for episode, reward in zip(played, filled, strict=False):
                episode._reward = reward
        return played


def _build_prompt(row: dict[str, Any]) -> list[Item]:
    """Return the prompt with the task id in each message, since TRL passes only prompts and they may be equal.

    Content is text only, since a dataset column cannot mix strings and lists of parts.
    """
    return [
        {"role": message["role"], "content": extract_text(message.get("content")), TASK_COLUMN: row[TASK_COLUMN]}
        for message in row["prompt"] or [{"role": "user"}]
    ]


def _get_task_id(prompt: Any) -> str:
    for message in prompt if isinstance(prompt, list) else ():
        if (task_id := message.get(TASK_COLUMN)) is not None:
            return str(task_id)
    raise ConfigurationError(
        "a prompt names no task; give TRL train_dataset=Dataset.from_list(rollouts.rows()), where rollouts is what "
        "rollout_func() returned, and give tasks of your own to rollout_func(tasks=)."
    )


def _join_text(messages: list[Item]) -> str:
    return "".join(extract_text(message.get("content")) for message in messages)


def _build_sequences(attempts: list[TokenAttempt], sampler: Sampler) -> dict[str, Any]:
    """TRL needs a token on each side even if nothing was sampled. An episode without a reward carries no loss."""
    padding = sampler.stop_ids[:1]
    return {
        "prompt_ids": [attempt.prompt or padding for attempt in attempts],
        "completion_ids": [attempt.completion or padding for attempt in attempts],
        "logprobs": [attempt.logprobs or [0.0] for attempt in attempts] if sampler.has_logprobs else None,
        "env_mask": [[bit * (attempt.reward is not None) for bit in attempt.mask] or [0] for attempt in attempts],
    }
