"""The response bodies of these routes, for the OpenAPI document."""

from typing import Literal

from gym_host.failures import Failure
from gym_host.server.openapi import Body
from gym_host.server.reference import EpisodeResult, Object, Transcript
from gym_host.tools.served import DirectHTTPToolAccess, MCPToolAccess
from gym_host.tools.specs import Ends


class _Episode(Body):
    id: str
    """The episode's handle. Whoever has it controls the episode, so keep it from the agent."""


class _EpisodeFields(Body):
    environment: str
    task_id: str
    tools: list[Object]
    """Function tools, in the form of the Responses API."""
    sampling: Object
    """The task's parameters for the model, such as `instructions` or `temperature`."""
    tool_accesses: list[DirectHTTPToolAccess | MCPToolAccess]
    """How the agent reaches the tools: by direct HTTP, then by MCP. Their `headers` hold the episode's token."""


class _Step(_Episode):
    step_reward: float = 0
    """The sum of the step rewards since the previous state. Absent until the episode has any."""


class _Input(_Step):
    status: Literal["waiting"]
    input: list[Object]
    """What is new for the agent, as Responses items."""
    new_conversation: bool = False
    """Present if `input` starts a new conversation, without the earlier items."""


class NextInput(_Input):
    """The episode waits for another turn."""

    tools: list[Object] | None = None
    """All the tools, if they are not those of the previous turn."""


class Waiting(_EpisodeFields, _Input):
    """The episode waits for a turn."""

    history: list[Object] | None = None
    """In the first state of a fork, the whole conversation. It ends with `input`."""


class Finished(_Step):
    """The episode has been graded."""

    status: Literal["finished"]
    result: EpisodeResult


class Failed(_Episode):
    """The episode has ended without a grade."""

    status: Literal["failed"]
    failure: Failure


class Unchanged(_Episode):
    """Nothing has happened since the `known` revision."""

    status: Literal["waiting", "working"]
    """`working` while a tool or the environment runs."""
    revision: str
    """Changes with the status and the transcript."""


class Running(_EpisodeFields, Unchanged):
    """The episode is open."""

    turn_seconds_left: float | None
    """Until the turn's time limit, or null if it has none. Time lost to other episodes extends both limits."""
    episode_seconds_left: float
    """Until `--episode-timeout`."""
    tool_ended: Ends | None
    """What a tool has ended. If it is set, no more calls are run until you submit a turn."""
    transcript: Transcript
    """So far. Until the first turn is over, the opening input is at the start of `response.output`."""


class FailedAfter(Failed):
    """The episode has ended without a grade, after its agent began."""

    transcript: Transcript


class ServedEnvironment(Body):
    name: str
    plugin: str
    description: str
    tasks: int
    """The number of tasks."""
    has_reference: bool
    """Whether `--agent reference` can play it."""
    has_metrics: bool
    """Whether it has metrics of its own."""
    lowest_reward: float
    """What a failed episode counts as in `mean_reward_floor`."""


class Environments(Body):
    environments: list[ServedEnvironment]


class ListedTask(Body):
    environment: str
    task_id: str
    task: Object
    """The whole row, including what the agent does not see."""
    preview: str
    """What it asks, on one line and cut to 200 characters."""


class TaskPage(Body):
    tasks: list[ListedTask]
    total: int
    """The number of tasks on all pages."""
    next_offset: int | None
    """Null on the last page."""
