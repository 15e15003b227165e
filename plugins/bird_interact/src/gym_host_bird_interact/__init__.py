"""BIRD-Interact: text-to-SQL with a simulated user, a budget and a follow-up."""

from gym_host import hookimpl
from gym_host_bird_interact.environment import BirdInteractEnvironment


@hookimpl
def gym_environments() -> list[type[BirdInteractEnvironment]]:
    return [BirdInteractEnvironment]
