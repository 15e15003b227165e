"""Servers made with OpenEnv's own `create_app`, for `openenv_remote` to play."""

import asyncio
import enum
import socket
import threading
import time
from contextlib import contextmanager

import uvicorn
from fastmcp import FastMCP
from fastmcp.utilities.types import Image
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import field_validator

from helpers.image_plugin import PNG


class ShopEnvironment(MCPEnvironment):
    """Tools. As in OpenEnv's own environments, the task is in the first observation's metadata."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools = FastMCP("shop")
        self.price = 0

        @tools.tool
        def look_up(item: str) -> dict:
            """The price of an item."""
            if item != "tea":
                raise ValueError("We sell only tea.")
            return {"price": self.price}

        @tools.tool
        def photo() -> Image:
            """A picture of the shop."""
            return Image(data=PNG, format="png")

        @tools.tool
        async def queue(minutes: int) -> str:
            """Stand in the queue."""
            await asyncio.sleep(5 if minutes == 60 else 0)
            return "It is your turn."

        @tools.tool
        def verify(price: int) -> str:
            """Hand in the price."""
            return "Thank you."

        super().__init__(tools)

    def reset(self, seed=0, episode_id=None, **_):
        self.price = 100 + seed
        return Observation(metadata={"question": "What does tea cost?", "ground_truth": self.price})

    async def step_async(self, action, timeout_s=None, **_):
        observation = await super().step_async(action, timeout_s=1)
        if isinstance(action, CallToolAction) and action.tool_name == "verify":
            observation.reward, observation.done = action.arguments["price"] == self.price, True
        return observation

    def _step_impl(self, action, timeout_s=None, **_):
        raise TypeError("This environment takes only tool calls.")

    @property
    def state(self):
        return State()


class Direction(enum.StrEnum):
    LEFT = "left"
    RIGHT = "right"


class MoveAction(Action):
    """Move along the corridor."""

    direction: Direction
    steps: int = 1

    @field_validator("steps")
    @classmethod
    def _validate_steps(cls, steps):
        if steps == 0:
            raise ValueError("standing still is no move")
        return steps


class PositionObservation(Observation):
    position: int
    solution: str = "right"


class CorridorEnvironment(Environment):
    """Plain actions, and one session."""

    def reset(self, seed=None, goal=2):
        self.position, self.goal = 0, goal
        return PositionObservation(position=0)

    def step(self, action):
        if action.steps > 5:
            raise ValueError("That is too far.")
        self.position += action.steps if action.direction == Direction.RIGHT else -action.steps
        reached_goal = self.position == self.goal
        return PositionObservation(position=self.position, reward=1 if reached_goal else -0.25, done=reached_goal)

    @property
    def state(self):
        return State(step_count=self.position)  # raises before a reset


def create_shop_app():
    return create_app(ShopEnvironment, CallToolAction, CallToolObservation, max_concurrent_envs=4)


def create_corridor_app():
    return create_app(CorridorEnvironment, MoveAction, PositionObservation)


@contextmanager
def run_server(app, **options):
    """The URL of the app, served by Uvicorn in a thread."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            yield url
        finally:
            server.should_exit = True
            thread.join()
