"""The `user_sim` environment: runs a probe's simulated user, serves its tools, and grades with its scorer."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from statistics import fmean
from typing import Any

from gym_host import Cleanup, ConfigurationError, Environment, EpisodeRequest, ModelClient, converse
from gym_host_user_sim import settings as plugin_settings
from gym_host_user_sim.catalog import load_builtin_tasks
from gym_host_user_sim.models import Models, RoleModel
from gym_host_user_sim.scoring import UserSimGrade, grade_episode
from gym_host_user_sim.simulation import Simulation
from gym_host_user_sim.tasks import UserSimTask


class UserSimEnvironment(Environment[UserSimTask, UserSimGrade]):
    """NeMo User Sim's probes: simulated users, simulated tools and judged rewards."""

    name = "user_sim"

    Settings = plugin_settings.Settings
    settings: plugin_settings.Settings
    _models: Models

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        settings = self.settings
        if not settings.user_model and not settings.user_model_url:
            raise ConfigurationError(
                "user_sim needs a model for its user and judge: give --set user_model=NAME --set user_model_url=URL."
            )
        async with (
            ModelClient(settings.get_model_settings("user")) as user,
            ModelClient(settings.get_model_settings("judge")) as judge,
            ModelClient(settings.get_model_settings("simulator")) as simulator,
        ):
            self._models = Models(RoleModel("user", user), RoleModel("judge", judge), RoleModel("simulator", simulator))
            yield

    def tasks(self) -> Iterable[dict[str, Any]]:
        return load_builtin_tasks(self.settings.probe)

    async def run(self, request: EpisodeRequest[UserSimTask], cleanup: Cleanup) -> UserSimGrade:
        user = await Simulation.create(request.task, self.settings, self._models)
        cleanup.register_cleanup("usersim's loop", user.close)
        served = await self.serve_tools(request, user.tools.toolset, cleanup)
        opening = await user.start()
        agent = await self.seed_agent(request, served, cleanup, max_steps=user.max_steps)
        turns = await converse(agent, user, max_turns=user.max_turns, opening=request.task.opening_input() or opening)
        if (row := await user.finish(turns[-1])) is None:
            # A reward here would teach the agent to avoid the later turns. The judge is not asked, since its failure
            # would replace this 0 with another attempt.
            return UserSimGrade(reward=0, probe_type=request.task.probe_type, passed=False, cut_short=True)
        return await grade_episode(row, self._models.judge, stopped=turns[-1].stopped)

    def metrics(self, rollouts: Iterable[Mapping[str, Any]]) -> Mapping[str, Any]:
        values = defaultdict(list)
        for rollout in rollouts:
            values[f"{rollout['probe_type']}/mean_reward"].append(rollout["reward"])
            values[f"{rollout['probe_type']}/pass_rate"].append(bool(rollout["passed"]))
        return {name: fmean(values[name]) for name in sorted(values)}
