"""The names that the root package exports."""

from importlib import import_module
from typing import TYPE_CHECKING

from gym_host.agents.base import AgentInput, AgentOutput, AgentSession, BaseAgent
from gym_host.agents.converse import ScriptedUser, SimulatedUser, converse
from gym_host.agents.model_user import ModelUser
from gym_host.agents.options import AgentOptions
from gym_host.concurrency.context import waiting
from gym_host.concurrency.subprocesses.calls import run_in_process
from gym_host.episodes.agent_sandbox import AgentSandbox
from gym_host.episodes.attachments import attach
from gym_host.episodes.cleanup import Cleanup
from gym_host.episodes.conversation import Agent, Turn
from gym_host.episodes.environment import (
    BaseEnvironmentServer,
    BaseEnvironmentServerWithTools,
    Environment,
    EpisodeRequest,
    ReferenceTurn,
)
from gym_host.episodes.function_form import Episode, environment
from gym_host.episodes.outcomes import Grade
from gym_host.episodes.tasks import EpisodeId, Task
from gym_host.errors import ConfigurationError, EpisodeError, HostError
from gym_host.failures import Failure
from gym_host.models.client import ModelClient
from gym_host.models.judging import judge
from gym_host.models.settings import ModelSettings
from gym_host.plugins.hookspecs import hookimpl
from gym_host.runtime.client import Client
from gym_host.runtime.connection import EpisodeState, OpenEpisode, Result
from gym_host.runtime.groups import Group, GroupIterator
from gym_host.runtime.host import Host
from gym_host.tools.from_task import TaskToolset
from gym_host.tools.images import Image
from gym_host.tools.records import ToolCallRecord
from gym_host.tools.served import DirectHTTPToolAccess, MCPToolAccess, ServedTools
from gym_host.tools.specs import EpisodeToolset, ToolArgumentsError, ToolResult, ToolSpec
from gym_host.tools.typed import TypedToolset, episode_tool

if TYPE_CHECKING:
    from gym_host_eval.replay.checkpoint import make_checkpoint
    from gym_host_eval.rollouts.reader import read_rollouts
    from gym_host_eval.rollouts.sequences import training_sequences
    from gym_host_eval.runner.api import Evaluation, evaluate, evaluate_async
    from gym_host_eval.suite.executor_api import ShardJob, SuiteExecutor
    from gym_host_mcp.client.toolset import MCPToolset
else:
    _LAZY_MODULES = {
        "MCPToolset": "gym_host_mcp.client.toolset",
        "make_checkpoint": "gym_host_eval.replay.checkpoint",
        "read_rollouts": "gym_host_eval.rollouts.reader",
        "training_sequences": "gym_host_eval.rollouts.sequences",
        **dict.fromkeys(("Evaluation", "evaluate", "evaluate_async"), "gym_host_eval.runner.api"),
        **dict.fromkeys(("ShardJob", "SuiteExecutor"), "gym_host_eval.suite.executor_api"),
    }

    def __getattr__(name: str) -> object:
        """Import a built-in plugin's name on first access, so that the other names work without that plugin."""
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY_MODULES[name]), name)


__all__ = [
    "Agent",
    "AgentInput",
    "AgentOptions",
    "AgentOutput",
    "AgentSandbox",
    "AgentSession",
    "BaseAgent",
    "BaseEnvironmentServer",
    "BaseEnvironmentServerWithTools",
    "Cleanup",
    "Client",
    "ConfigurationError",
    "DirectHTTPToolAccess",
    "Environment",
    "Episode",
    "EpisodeError",
    "EpisodeId",
    "EpisodeRequest",
    "EpisodeState",
    "EpisodeToolset",
    "Evaluation",
    "Failure",
    "Grade",
    "Group",
    "GroupIterator",
    "Host",
    "HostError",
    "Image",
    "MCPToolAccess",
    "MCPToolset",
    "ModelClient",
    "ModelSettings",
    "ModelUser",
    "OpenEpisode",
    "ReferenceTurn",
    "Result",
    "ScriptedUser",
    "ServedTools",
    "ShardJob",
    "SimulatedUser",
    "SuiteExecutor",
    "Task",
    "TaskToolset",
    "ToolArgumentsError",
    "ToolCallRecord",
    "ToolResult",
    "ToolSpec",
    "Turn",
    "TypedToolset",
    "attach",
    "converse",
    "environment",
    "episode_tool",
    "evaluate",
    "evaluate_async",
    "hookimpl",
    "judge",
    "make_checkpoint",
    "read_rollouts",
    "run_in_process",
    "training_sequences",
    "waiting",
]
