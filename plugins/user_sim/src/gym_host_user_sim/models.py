"""The models for usersim's roles. If one returns no valid reply, the episode fails."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from usersim.engine.core.llm import set_conversation_id

from gym_host import EpisodeError, ModelClient, Turn
from gym_host_user_sim.settings import Role
from gym_host_user_sim.transcript import Message, join_messages

_MAX_ATTEMPTS = 2
"""The attempts to get a valid reply. `ModelClient` retries transport errors, but does not validate replies."""


class _ModelFailure(BaseException):
    """Carries an `EpisodeError` through usersim, which catches every `Exception` and then often passes the episode."""


@contextmanager
def propagate_model_errors() -> Iterator[None]:
    """Wrap usersim code that calls a `RoleModel`, and re-raise the model's `EpisodeError`."""
    set_conversation_id(None)  # otherwise usersim keeps every prompt until the calling asyncio task ends
    try:
        yield
    except _ModelFailure as failure:
        raise failure.args[0] from None


class RoleModel:
    def __init__(self, role: Role, client: ModelClient) -> None:
        self.model_name = client.settings.model or f"{role}_model"
        self._role = role
        self._client = client

    async def generate_reply(
        self, messages: Sequence[Message], parameters: Mapping[str, Any], *, simulated: bool
    ) -> Message:
        """Request a valid reply. A replay takes a `simulated` reply from the recording, and requests any other again.

        usersim's sampling parameters are dropped, because they are tuned for its own default models.
        """
        request: dict[str, Any] = {
            "tools": [{"type": "function", **tool["function"]} for tool in parameters.get("tools", ())]
        }
        schema = None
        if response_format := parameters.get("response_format"):
            # The Responses API is strict by default, and strict mode rejects usersim's optional fields.
            request["text"] = {"format": {"type": "json_schema", "strict": False, **response_format["json_schema"]}}
            schema = response_format["json_schema"]["schema"]
        try:
            for _ in range(_MAX_ATTEMPTS):
                reply = await self._send_request(messages, request, simulated)
                if (problem := _find_reply_problem(reply, schema)) is None:
                    return reply
            raise EpisodeError(f"its answer {problem}", kind="model_error")
        except EpisodeError as error:  # raise the same object, since it tells the host what caused the failure
            error.reason = f"{self._role}_model: {error.reason}"
            error.args = (error.reason,)
            raise

    async def _send_request(self, messages: Sequence[Message], request: dict[str, Any], simulated: bool) -> Message:
        if simulated and not request["tools"]:
            return {"role": "assistant", "content": await self._client.simulate(messages, **request)}
        response = await self._client.create(messages, **request)
        match response.get("incomplete_details"):
            case {"reason": "max_output_tokens"}:
                raise EpisodeError("its answer was cut off; raise its server's token limit", kind="model_error")
            case {"reason": str(reason)}:
                raise EpisodeError(f"it did not finish its answer: {reason}", kind=reason, terminal=True)
        turn = Turn("", response["output"], [], stopped=False)
        assistant_messages = [message for message in turn.messages if message["role"] == "assistant"]
        calls = [call for message in assistant_messages for call in message.get("tool_calls", ())]
        return (
            {**join_messages(assistant_messages), "tool_calls": calls}
            if calls and request["tools"]
            else join_messages(assistant_messages)
        )

    async def acompletion(self, messages: Sequence[Any], **parameters: Any) -> SimpleNamespace:
        """The method by which usersim's tools and scorers call a model."""
        request_messages = [{"role": message.role, "content": message.content} for message in messages]
        try:
            reply = await self.generate_reply(request_messages, parameters, simulated=self._role != "judge")
        except EpisodeError as error:
            raise _ModelFailure(error) from None
        return SimpleNamespace(message=SimpleNamespace(**reply), usage=None)


@dataclass(frozen=True)
class Models:
    user: RoleModel
    judge: RoleModel
    simulator: RoleModel

    def get_alias_map(self) -> dict[str, RoleModel]:
        return {
            "user_model": self.user,
            "summary_model": self.user,
            "judge_model": self.judge,
            "api_response_model": self.simulator,
        }


def _find_reply_problem(reply: Message, schema: dict[str, Any] | None) -> str | None:
    """Return why `reply` is invalid, or `None`. usersim's scorers would treat a missing score as a pass."""
    if not reply["content"].strip() and "tool_calls" not in reply:
        return "is empty"
    if schema is None:
        return None
    try:
        error = best_match(Draft202012Validator(schema).iter_errors(json.loads(reply["content"])))
    except ValueError, RecursionError:
        return "is not JSON in the requested format; its server must support structured output"
    return f"does not match the schema of the requested format: {error.message[:200]}" if error else None
