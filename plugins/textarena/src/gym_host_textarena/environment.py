"""The `textarena` environment: sends each observation and plays the reply as a move, until the game ends."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from gym_host import Cleanup, Environment, EpisodeRequest, Grade, Task
from gym_host_textarena.catalog import IDLE_REWARDS, get_family, is_solvable, resolve_game_id
from gym_host_textarena.game import Game
from gym_host_textarena.settings import TextArenaSettings

_TRUNCATION_STOP_REASONS = ("max_output_tokens", "content_filter")


class GameTask(Task):
    game: Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(resolve_game_id)]
    seed: int | None = Field(default=None, ge=0)
    """Without one, each episode draws its own from `request.random`."""

    @property
    def expected_rewards(self) -> dict[str, float]:
        return {"nothing": IDLE_REWARDS[get_family(self.game)]}


class TextArenaEnvironment(Environment[GameTask]):
    """Play one of TextArena's single-player games. Each reply is a move, and the game gives the reward."""

    name = "textarena"
    Settings = TextArenaSettings
    settings: TextArenaSettings

    @property
    def lowest_reward(self) -> float:  # type: ignore[override]
        """Without fixes, LightsOut gives -24 for turning a board with one light into a board with 25."""
        return -1 if self.settings.fixes else -24

    def tasks(self) -> Iterator[dict[str, object]]:
        """Order tasks by seed first, so that `--limit` selects some of each game."""
        settings = self.settings
        for seed in range(settings.seed, settings.seed + settings.size):
            for game in settings.games:
                if not settings.fixes or is_solvable(game, seed):
                    yield {"task_id": f"{game}:{seed}", "game": game, "seed": seed}

    async def run(self, request: EpisodeRequest[GameTask], cleanup: Cleanup) -> Grade:
        seed = request.task.seed
        if seed is None:
            seeds = iter(lambda: request.random.getrandbits(32), None)
            seed = next(seed for seed in seeds if not self.settings.fixes or is_solvable(request.task.game, seed))
        game = await Game.start(request.task.game, seed, fixes=self.settings.fixes)
        agent = await self.seed_agent(request, None, cleanup)
        while not game.is_over:
            turn = await agent.respond(game.read_new_text())
            # Truncated text may be reasoning whose opening tag was in the chat template.
            if not turn.stopped or (turn.answer and turn.stop_reason not in _TRUNCATION_STOP_REASONS):
                game.play(turn.answer)
            if turn.stopped:
                break
        ending = game.end_reason if game.is_over else "The agent stopped before the game ended."
        game.forfeit()
        return Grade(reward=max(game.reward, self.lowest_reward), forfeited=game.forfeited, ending=ending)

    def metrics(self, rollouts: Iterable[Mapping[str, Any]]) -> dict[str, float]:
        """Return each game's mean of per-task mean rewards."""
        rewards: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for rollout in rollouts:
            rewards[rollout["task"]["game"]][rollout["task_id"]].append(rollout["reward"])
        return {game: fmean(map(fmean, tasks.values())) for game, tasks in sorted(rewards.items())}
