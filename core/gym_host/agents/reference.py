"""The reference agent: the environment's own `solve()`, played like any other agent."""

from dataclasses import dataclass

from gym_host.agents.base import AgentInput, AgentSession, BaseAgent, LocalSession, play_solution
from gym_host.agents.options import AgentOptions
from gym_host.episodes.sampling import reject_sampling_options
from gym_host.errors import EpisodeError
from gym_host.models.items import Item


@dataclass(slots=True)
class ReferenceState:
    session: AgentSession
    turns: int = 0


class ReferenceAgent(BaseAgent[ReferenceState]):
    """Needs no model. Its transcript contains each tool call, like a model's."""

    name = "reference"

    def __init__(self, options: AgentOptions) -> None:
        super().__init__(options)
        reject_sampling_options(options, "it plays the environment's own solution, with no model")

    async def seed_agent_session_state(self, session: AgentSession) -> ReferenceState:
        return ReferenceState(session)

    async def close_agent_session_state(self, state: ReferenceState) -> None:
        return None

    async def respond(self, state: ReferenceState, input: AgentInput) -> list[Item]:
        if not isinstance(session := state.session, LocalSession):
            raise EpisodeError("the reference agent runs only beside its environment", terminal=True)
        state.turns += 1
        return await play_solution(session.solve, session, input, state.turns - 1)
