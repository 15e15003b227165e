"""What TRL calls an environment: an object that it resets for each rollout, and whose public methods are tools."""

import asyncio
import io
from collections.abc import Sequence
from typing import Any

from gym_host.errors import ConfigurationError, HostError
from gym_host.failures import Stop
from gym_host.models.items import Item, extract_text, function_call, function_output, get_last_text, message
from gym_host.runtime.connection import OpenEpisode
from gym_host.tools.images import Piece, as_text
from gym_host.tools.records import encode_arguments
from gym_host.tools.specs import render_output, to_output_content
from gym_host_trl.attempt import Attempt
from gym_host_trl.source import EpisodeSource

_EPISODE_ENDED_MESSAGE = "The episode has ended, so no tool runs any more."
_NEEDS_USER_TURN = (
    "{} requested a turn after the model's last message, but environment_factory has no user turns. "
    "Use rollout_func, or pass first_turn_only=True to grade the episode as it stands."
)
_ADDS_TOOLS = "{} adds tools in a later turn, but TRL fixes the tools of a factory. Use rollout_func."


class Rollout:
    """Plays one episode at a time, in its factory's event loop. TRL would serve any public method as a tool."""

    def __init__(self, source: EpisodeSource, tools: list[Item]) -> None:
        self._source = source
        self._tools = tools
        self._attempt = ToolAttempt(source, {})

    def reset(self, /, **row: Any) -> str | None:
        """Abandon the previous episode and open the one for `row`. Returns the initial input that its prompt lacks."""
        suffix: str | None = self._source.portal.call(self._reset, row)
        return suffix

    async def _reset(self, row: dict[str, Any]) -> str | None:
        await self._attempt.abandon()
        self._attempt = ToolAttempt(self._source, row)
        return await self._attempt.start(self._tools)

    async def _call(self, name: str, arguments: dict[str, Any]) -> str | list[Item]:
        return await self._source.run_in_host_loop(self._attempt.call, name, arguments)


class ToolAttempt(Attempt):
    """An episode for which TRL reports only the tool calls and the final answer."""

    def __init__(self, source: EpisodeSource, row: dict[str, Any]) -> None:
        super().__init__(source, row)
        self._tools: list[Item] = []
        self._pending_items: list[Item] = []
        """This turn's calls and outputs, which are submitted when the turn ends."""
        self._has_returned_images = False
        self._lock = asyncio.Lock()  # TRL starts all the calls of one message together

    @property
    def reward(self) -> float | None:
        """`None` if a text model was given images, since its chat template may have dropped the tool's whole output."""
        return None if self._has_returned_images and not self.source.accepts_images else super().reward

    async def start(self, tools: list[Item]) -> str | None:
        if (episode := await self.open()) is None:
            return None
        self._tools = tools
        check_tools(episode, tools, self.source.environment)
        return self._get_prompt_suffix(episode.messages, self.row.get("prompt") or [])

    def _get_prompt_suffix(self, initial_messages: list[Item], prompt: list[Item]) -> str | None:
        expected, actual = (
            [extract_text(item.get("content")) for item in messages] for messages in (initial_messages, prompt)
        )
        last_prompt_text = actual[-1] if actual else ""
        suffix = expected[-1][len(last_prompt_text) :] if expected and expected[-1].startswith(last_prompt_text) else ""
        full_prompt = "\n".join(actual) + suffix
        if not all(text in full_prompt for text in expected):
            self.source.warn_once(
                "A row's prompt lacks part of its episode's opening input; factory.rows() has it all."
            )
        return suffix or None

    async def call(self, name: str, arguments: dict[str, Any]) -> str | list[Item]:
        async with self._lock:
            if self.episode is None or not self.is_waiting:
                return _EPISODE_ENDED_MESSAGE
            body = encode_arguments(arguments)
            try:
                result = await self.episode.call(name, body)
            except (HostError, ConnectionError) as error:
                await self.handle_request_error(error)  # TRL shows the error to the model and goes on
                raise
            call = function_call(name, body.decode())
            self._pending_items += [call, function_output(call["call_id"], to_output_content(result))]
            # TRL has no turns, so the next one's input can reach the model only here.
            next_input = await self._end_turn([]) if result.ends else []
            if result.ends and self.is_waiting and any(tool not in self._tools for tool in self.episode.tools):
                self.record_error(ConfigurationError(_ADDS_TOOLS.format(self.source.environment)))
        output, texts = render_output(result), [extract_text(item.get("content")) for item in next_input]
        return (
            "\n\n".join([output, *texts])
            if isinstance(output, str)
            else self._build_content_blocks(name, [*output, *texts])
        )

    def _build_content_blocks(self, name: str, pieces: list[Piece]) -> str | list[Item]:
        """TRL takes images as Pillow objects. Where it cannot, each image is replaced by a placeholder."""
        reason = "the trainer takes only text"
        if self.source.accepts_images:
            try:
                from PIL.Image import open as open_image

                blocks: list[Item] = [
                    {"type": "text", "text": piece}
                    if isinstance(piece, str)
                    else {"type": "image", "image": open_image(io.BytesIO(piece.data)).convert("RGB")}
                    for piece in pieces
                ]
            except (ImportError, OSError) as error:
                reason = "Pillow is not installed" if isinstance(error, ImportError) else "Pillow cannot read them"
            else:
                self._has_returned_images = True
                return blocks
        self.source.warn_once(f"The model does not see the images of tool {name}: {reason}.")
        return as_text(pieces)

    async def _end_turn(self, messages: list[Item], stop: Stop = False) -> list[Item]:
        output, self._pending_items = [*self._pending_items, *messages], []
        return await self.submit_turn(output, stop=stop)

    async def grade(self, completion: Sequence[Item], stop: Stop) -> None:
        """Submit the answer in `completion`. `stop` is the limit at which TRL ended it, if any."""
        async with self._lock:
            answer = get_last_text(completion)
            await self._end_turn([message("assistant", answer)] if answer else [], stop)
            if self.is_waiting and self.source.first_turn_only:
                await self.submit_turn([], stop=True)
            elif self.is_waiting:
                self.record_error(ConfigurationError(_NEEDS_USER_TURN.format(self.source.environment)))
            await self.finish()


def check_tools(episode: OpenEpisode, tools: list[Item], environment: str) -> None:
    if {tool["name"]: tool for tool in episode.tools} != {tool["name"]: tool for tool in tools}:
        raise ConfigurationError(
            f"the tasks of {environment} differ in their tools, and TRL fixes the tools of a factory; "
            "use rollout_func, or make one factory for each set of tools, with its own tasks=."
        )
