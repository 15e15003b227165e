"""An agent within one session, in this process or behind `gym-host agent`."""

import logging
from time import monotonic
from typing import Any

from gym_host.agents.base import AgentInput, AgentOutput, BaseAgent
from gym_host.errors import unwrap_error
from gym_host.failures import get_stop_reason
from gym_host.models.chat import to_items
from gym_host.models.items import Item

log = logging.getLogger(__name__)


class SeededAgent:
    """Runs a session's turns and closes it. `--observability` records them as `ng_agent_observations`."""

    __slots__ = ("_agent", "_records", "_state")

    def __init__(self, agent: BaseAgent[Any], state: Any) -> None:
        self._agent = agent
        self._state = state
        self._records: list[Item] | None = [] if agent.options.observability else None

    async def respond(self, input: AgentInput) -> AgentOutput:
        if self._records is None:
            return await self._respond(input)
        record: Item = {
            "kind": "agent_invocation",
            "invocation_id": f"activation-{len(self._records) + 1}" if self._records else "root",
            "status": "failed",
            "conversation": list(input.history),
        }
        self._records.append(record)
        started = monotonic()
        try:
            output = await self._respond(input)
        except BaseException as error:
            record["error_type"] = getattr(error, "kind", None) or type(error).__name__
            raise
        finally:
            record["duration_ms"] = round((monotonic() - started) * 1000, 3)
        record["status"] = "completed" if output.stop_reason is None else "incomplete"
        record["conversation"] += output.items
        record["model_calls"] = [
            self._describe_model_call(response) for response in output.responses if response.get("id")
        ]
        return output

    async def close(self) -> Any:
        """Close the session. Return the agent's own observations if it has any, or else the recorded ones."""
        observations = await self._agent.close_agent_session(self._state)
        if observations is not None or self._records is None:
            return observations
        return {"source": f"{self._agent.name}_agent", "records": self._records, "gaps": []}

    async def _respond(self, input: AgentInput) -> AgentOutput:
        try:
            returned = await self._agent.respond(self._state, input)
        except Exception as error:
            if (stop_reason := get_stop_reason(error)) is None:
                raise
            log.info("the agent stops: %s", unwrap_error(error))
            returned = input.progress
            returned.stop_reason = stop_reason
        if not isinstance(returned, AgentOutput):
            return AgentOutput(to_items(returned, "assistant"))
        if not all(isinstance(entry, dict) for entry in (*returned.items, *returned.responses)):
            raise TypeError("an AgentOutput's items and responses must be dicts")
        if not isinstance(returned.stop_reason, str | None):
            raise TypeError("an AgentOutput's stop_reason must be text")
        return returned

    def _describe_model_call(self, response: Item) -> Item:
        model = self._agent.options.model if self._agent.name != "remote" else None  # its server chooses the model
        name = model or str(response.get("model"))
        return {"model_ref": {"type": "responses_api_models", "name": name}, "response_id": str(response["id"])}
