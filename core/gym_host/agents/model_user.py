"""A simulated user that a model plays."""

import re
from typing import Any

from gym_host.agents.stop_word import compile_stop_pattern, is_only_farewell
from gym_host.episodes.conversation import Turn
from gym_host.models.client import ModelClient
from gym_host.models.errors import ModelError
from gym_host.models.items import Item, get_last_text, message
from gym_host.models.thinking import get_last_answer
from gym_host.models.usage_context import get_current_usage, is_simulating

_PROMPT = (
    "You play a person who is talking to an AI assistant. Write only that person's next message. "
    "When the person has nothing more to say, write {stop} and nothing else. "
    "Write {stop} in place of a last thanks or goodbye, and never beside something that the assistant must act on."
    "\n\nAbout the person:\n"
)
_ACTION_PROMPT = (
    "An AI assistant said:\n{answer}\n\nThe person replied:\n{reply}\n\n"
    "Does the reply ask for or approve something that the assistant has yet to do or answer? "
    "Thanks and goodbyes do not. Write only yes or no."
)
_YES = re.compile(r"\W*yes\b", re.IGNORECASE)


class ModelUser:
    """A `SimulatedUser` for one episode. It sees the agent's answers, and none of its thinking or tool calls.

    `instructions` say who the user is and what they want; `opening` is what they have already said. A reply that
    contains the word `stop` ends the conversation. The agent sees the rest of that reply, and takes one last turn,
    only if the model says that the agent must act on it.
    """

    def __init__(
        self,
        client: ModelClient,
        instructions: str,
        *,
        opening: str | None = None,
        stop: str = "[END]",
        **sampling: Any,
    ) -> None:
        if not (isinstance(stop, str) and stop.strip()):
            raise ValueError(f"stop must be the text that ends the conversation, such as '[END]', not {stop!r}")
        self._client = client
        self._sampling = sampling
        self._stop_pattern = compile_stop_pattern(stop.strip())
        self._has_stopped = False
        opening_note = f"\n\nThe person began the conversation with:\n{opening}" if opening else ""
        self._history: list[Item] = [message("system", _PROMPT.format(stop=stop.strip()) + instructions + opening_note)]

    async def reply(self, turn: Turn) -> str | None:
        usage = get_current_usage()
        if usage and usage.playback and usage.playback.simulator_outputs is None:
            recorded = usage.playback.next_input()  # an older rollout has the replies only in its transcript
            return None if recorded is None else get_last_text(recorded, "user")
        if self._has_stopped:
            self._has_stopped = False
            return None
        # The roles are swapped: for the simulator, the agent's answer is the user message.
        agent_message = message("user", turn.answer or "(The assistant said nothing.)")
        text = (await self._client.simulate([*self._history, agent_message], **self._sampling)).strip()
        if self._stop_pattern.search(text):
            text = self._stop_pattern.sub("", text).strip()
            if is_only_farewell(text) or not await self._requires_action(turn.answer, text):
                return None
            self._has_stopped = True
        self._history += [agent_message, {"role": "assistant", "content": text}]
        return text

    async def _requires_action(self, answer: str, reply: str) -> bool:
        """Return whether the agent must act on `reply`, as on "Yes, book it.". A goodbye would only waste a turn."""
        usage = get_current_usage()
        if usage and usage.playback:
            next_input = usage.playback.next_input()
            return next_input is not None and reply in get_last_text(next_input, "user")
        sampling = {key: value for key, value in self._sampling.items() if value is not None}
        token = is_simulating.set(False)  # a replay reads the decision from the transcript
        try:
            response = await self._client.create(_ACTION_PROMPT.format(answer=answer, reply=reply), **sampling)
        except ModelError as error:
            if not error.terminal:
                raise
            return False  # the reply was valid, so its stop word applies
        finally:
            is_simulating.reset(token)
        return bool(_YES.match(get_last_answer(response["output"])))
