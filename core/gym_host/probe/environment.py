"""The `probe` environment: the task defines the tools, their responses and the grading rules."""

import functools
import json
import logging
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field

from gym_host.agents.converse import ScriptedUser, converse
from gym_host.datasets.cells import normalize_name
from gym_host.episodes.cleanup import Cleanup
from gym_host.episodes.conversation import Turn
from gym_host.episodes.environment import BaseEnvironmentServerWithTools, EpisodeRequest, ReferenceTurn
from gym_host.episodes.outcomes import Grade
from gym_host.episodes.tasks import to_task_items
from gym_host.errors import ConfigurationError, suggest
from gym_host.http_client.pool import HttpAddress
from gym_host.models.client import ModelClient
from gym_host.models.items import message
from gym_host.models.settings import ModelApi, ModelSettings
from gym_host.probe.answers import contains_at_token_boundaries
from gym_host.probe.tasks import CallRule, ProbeTask
from gym_host.tools.from_task import TaskToolset
from gym_host.tools.names import to_served_name
from gym_host.tools.records import ToolCallRecord
from gym_host.tools.specs import ToolResult, to_function_spec

log = logging.getLogger(__name__)

_SIMULATOR_PROMPT = (
    "You stand in for a software tool. Given its definition, its earlier calls and a new call, write what the "
    "tool would return: plausible, consistent with the earlier outputs, and with no comment around it."
)
_MAX_SIMULATOR_CALLS = 10


class ProbeGrade(Grade):
    missing_calls: list[CallRule]
    forbidden_calls_made: list[CallRule]
    answer_matched: bool
    stopped_early: bool
    """The agent stopped with a turn unanswered. That scores 0, unless the task asks for calls alone."""


class ProbeEnvironment(BaseEnvironmentServerWithTools[ProbeTask, ProbeGrade]):
    """Tools, their answers and the grading all come from the task."""

    name = "probe"

    class Settings(BaseModel):
        simulator_model: str | None = Field(None, description="Answers calls that the task has no response for.")
        simulator_model_url: HttpAddress | None = None
        simulator_model_api: ModelApi = "chat"

    settings: Settings

    @functools.cached_property
    def _simulator_settings(self) -> ModelSettings:
        """The default model settings of the role `simulator`."""
        settings = self.settings
        return ModelSettings(
            model=settings.simulator_model, url=settings.simulator_model_url, api=settings.simulator_model_api
        )

    def tasks(self) -> Iterator[dict[str, Any]]:
        schema = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}
        yield {
            "task_id": "refund-1",
            "prompt": "Where is order 7?",
            "tools": [{"name": "get_order", "description": "Look up an order.", "parameters": schema}],
            "tool_responses": [{"name": "get_order", "arguments": {"id": 7}, "output": {"status": "shipped"}}],
            "expected_calls": [{"name": "get_order", "arguments": {"id": 7}}],
            "expected_answer": "shipped",
        }

    async def run(self, request: EpisodeRequest[ProbeTask], cleanup: Cleanup) -> ProbeGrade:
        task = request.task

        async def handle_call(name: str, arguments: dict[str, Any]) -> ToolResult:
            tool = to_served_name(name)
            for response in task.tool_responses:
                if response.matches(tool, arguments):
                    return ToolResult(task.get_output(response), bool(response.is_error))
            spec = next(spec for spec in served.specs if spec.name == tool)
            simulator = request.model("simulator", required=False, default=self._simulator_settings)
            return await self._simulate_call(simulator, to_function_spec(spec), arguments, served.calls)

        served = await self.serve_tools(request, TaskToolset(task.get_definitions(), handle_call), cleanup)
        names = tuple(spec.name for spec in served.specs)
        _check_rule_names(task, names)
        agent = await self.seed_agent(request, served, cleanup)
        user = ScriptedUser([to_task_items(turn) for turn in task.user_turns])
        turns = await converse(agent, user, max_turns=len(task.user_turns) + 1)
        return _compute_grade(task, served.calls, turns)

    async def solve(self, task: ProbeTask, turn: ReferenceTurn) -> str:
        if turn.index == 0:
            schemas = task.get_schemas()
            for rule in task.expected_calls:
                await turn.call(rule.tool, rule.build_example_arguments(schemas.get(rule.tool, {})))
        return task.expected_answer or "Done."

    async def _simulate_call(
        self,
        simulator: ModelClient | None,
        tool: dict[str, Any],
        arguments: dict[str, Any],
        earlier_calls: list[ToolCallRecord],
    ) -> ToolResult:
        if simulator is None:
            return ToolResult(f"No response is defined for {tool['name']} with these arguments.", is_error=True)
        call_history = [
            {"name": to_served_name(call.name), "arguments": call.arguments, "output": call.output}
            for call in earlier_calls[-_MAX_SIMULATOR_CALLS:]
            if not call.is_error
        ]
        question = json.dumps({"tool": tool, "earlier_calls": call_history, "arguments": arguments}, ensure_ascii=False)
        return ToolResult(await simulator.simulate([message("system", _SIMULATOR_PROMPT), message("user", question)]))


def _check_rule_names(task: ProbeTask, served: tuple[str, ...]) -> None:
    """An expected call that is not served would score 0 for every agent, and a misspelt forbidden one 1."""
    for field, rules in (("expected_calls", task.expected_calls), ("forbidden_calls", task.forbidden_calls)):
        for rule in (rule for rule in rules if rule.tool not in served):
            if field == "expected_calls" or normalize_name(rule.tool) in map(normalize_name, served):
                raise ConfigurationError(
                    f"{field} of task {task.task_id!r} names the tool {rule.name!r}, which is not served; "
                    + suggest(rule.name, served)
                )
            _warn_unserved_tool(rule.name, served)


@functools.lru_cache(maxsize=1024)
def _warn_unserved_tool(name: str, served: tuple[str, ...]) -> None:
    """This is not an error, since tasks with different tools may share one list of forbidden calls."""
    log.warning("a rule names the tool %r, which is not served, so it never matches; %s", name, suggest(name, served))


def _compute_grade(task: ProbeTask, calls: list[ToolCallRecord], turns: list[Turn]) -> ProbeGrade:
    executed_calls = [(to_served_name(call.name), call.arguments) for call in calls if call.status == "ran"]
    missing = [rule for rule in task.expected_calls if not any(rule.matches(*call) for call in executed_calls)]
    forbidden = [rule for rule in task.forbidden_calls if any(rule.matches(*call) for call in executed_calls)]
    matched = not task.expected_answer or contains_at_token_boundaries(turns[-1].answer, task.expected_answer)
    stopped_early = _has_stopped_early(task, turns)
    forfeited = stopped_early and bool(task.forbidden_calls or task.expected_answer)
    has_criteria = bool(task.expected_calls or task.forbidden_calls or task.expected_answer)
    return ProbeGrade(
        reward=float(has_criteria and matched and not missing and not forbidden and not forfeited),
        mask_sample=not has_criteria,
        missing_calls=missing,
        forbidden_calls_made=forbidden,
        answer_matched=matched,
        stopped_early=stopped_early,
    )


def _has_stopped_early(task: ProbeTask, turns: list[Turn]) -> bool:
    if len(turns) <= len(task.user_turns):  # `converse` leaves out a turn in which the agent stopped with nothing
        return True
    # Within the last turn, stopping counts only where it could be a way to avoid a forbidden call.
    last, has_work = turns[-1], task.expected_calls or task.expected_answer
    if not last.stopped or not task.forbidden_calls or (has_work and not task.user_turns):
        return False
    # Trainers submit their last answer together with a stop.
    return last.stop_reason not in ("stopped", "ended_by_tool") or not (has_work or last.answer.strip())
