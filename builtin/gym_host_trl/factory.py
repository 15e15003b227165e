"""The `environment_factory` that TRL is given, with which TRL runs the loop and calls the tools."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gym_host.models.items import Item
from gym_host.plugins.loading import PluginSource
from gym_host_trl.adapter import Adapter, create_connection
from gym_host_trl.async_grpo import AsyncRollout, PendingRollout, pop_matching_attempt
from gym_host_trl.methods import build_tool_method
from gym_host_trl.rewards import detect_stop, fill_group_means
from gym_host_trl.rollout import Rollout, check_tools
from gym_host_trl.source import gather_all


def environment_factory(
    plugins: Iterable[PluginSource] | None = None,
    *,
    url: str | None = None,
    environment: str | None = None,
    failure_reward: float | None = None,
    first_turn_only: bool = False,
    **options: Any,
) -> EnvironmentFactory:
    """An `environment_factory` for `GRPOTrainer`, which also needs `reward_funcs=episode_reward`.

    Give `plugins` to run them in this process, or the `url` of a running host. `options` are those of `Host` or of
    `Client`. `environment` picks one where several are served. `failure_reward` is the reward of an episode that fails
    after the model has begun. With `first_turn_only`, an episode that requests a user turn is graded as it stands;
    otherwise it ends the training with a `ConfigurationError`.
    """
    arguments = {"plugins": plugins, "url": url, "environment": environment, "failure_reward": failure_reward}
    return _build_factory(EnvironmentFactory, {**arguments, "first_turn_only": first_turn_only, **options})


class EnvironmentFactory(Adapter):
    """What `environment_factory()` returns. It closes at the end of a `with` block, or else of the program.

    It pickles as its arguments, for `AsyncGRPOTrainer`. The copy has a host, or a client, of its own.
    """

    _arguments: dict[str, Any]
    _base: type[Rollout] = Rollout

    def _prepare(self) -> None:
        source = self._source
        self._tools = source.portal.call(source.preview_episode, None).tools
        self._ungraded: list[PendingRollout] = []
        methods = {tool["name"]: build_tool_method(tool) for tool in self._tools}
        self._class = type(source.environment, (self._base,), methods)

    def __call__(self) -> Any:
        return self._class(self._source, self._tools)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # a plugin may be a module, or a class that no other process can import

        return _unpickle, (cloudpickle.dumps(self._arguments),)

    def rows(self) -> list[dict[str, Any]]:
        """The tasks, for `Dataset.from_list`. Each is opened once to learn its prompt; one that fails is left out."""
        source = self._source
        return source.portal.call(
            source.build_rows, lambda episode: check_tools(episode, self._tools, source.environment)
        )

    async def group_reward(
        self, *, prompts: Sequence[Sequence[Item]], completions: Sequence[Sequence[Item]], **columns: Any
    ) -> list[float | None]:
        """The reward function for `AsyncGRPOTrainer`. A failed or masked episode gets its group's mean."""
        row = {key: values[0] for key, values in columns.items() if isinstance(values, list)}
        rollouts = [
            (pop_matching_attempt(self._ungraded, self._tools, prompt, completion, row), completion)
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        await gather_all(
            self._source.run_in_host_loop(attempt.grade, output, detect_stop(output)) for attempt, output in rollouts
        )
        rewards = [attempt.reward for attempt, _ in rollouts]
        if None in rewards:
            self._source.warn_once(
                "A rollout without a reward gets its group's mean, since TRL counts None as 0 beside another reward "
                "function. Any such function still scores it, and the model is trained on that score."
            )
        return fill_group_means(rewards, len(rewards))


class _AsyncFactory(EnvironmentFactory):
    """The unpickled factory in the rollout process of `AsyncGRPOTrainer`."""

    _base = AsyncRollout

    def _prepare(self) -> None:
        super()._prepare()
        self._source.accepts_images = False  # this trainer converts every tool output with str()

    def __call__(self) -> Any:
        return self._class(self._source, self._tools, self._ungraded)


def _build_factory(cls: type[EnvironmentFactory], arguments: dict[str, Any]) -> EnvironmentFactory:
    stored_arguments = {key: list(value) if isinstance(value, Iterator) else value for key, value in arguments.items()}
    options: dict[str, Any] = dict(stored_arguments)
    plugins, url, environment, failure_reward = map(options.pop, ("plugins", "url", "environment", "failure_reward"))
    first_turn_only = options.pop("first_turn_only")
    factory = cls(
        create_connection("environment_factory", plugins, url, options), environment, failure_reward=failure_reward
    )
    factory._source.first_turn_only = first_turn_only
    factory._arguments = stored_arguments
    return factory


def _unpickle(arguments: bytes) -> EnvironmentFactory:
    import cloudpickle

    return _build_factory(_AsyncFactory, cloudpickle.loads(arguments))
