"""The limits of one worker. Each field is also a flag and a `GYM_HOST_*` variable."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from gym_host.serialization import MAX_DEPTH

MIB = 1024 * 1024


class Options(BaseModel):
    """A group of settings that the command line turns into flags."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def metavar(text: str) -> dict[str, Any]:
    """A field's `json_schema_extra`, which says how `--help` writes its value."""
    return {"metavar": text}


class Limits(Options):
    """Limits"""

    max_episodes: int = Field(100_000, ge=1, description="Open episodes per worker.")
    max_queued: int = Field(10_000, ge=0, description="Episodes that may queue when --max-episodes is reached.")
    queue_timeout: float = Field(10, ge=0, description="Seconds to queue when --max-episodes is reached.")
    tool_timeout: float = Field(300, gt=0, description="Seconds for one tool call.")
    idle_timeout: float = Field(1800, gt=0, description="Seconds that an episode waits for the next request.")
    episode_timeout: float = Field(21_600, gt=0, description="Seconds for a whole episode.")
    outage_timeout: float = Field(120, ge=0, description="Seconds to wait for a server that goes down in mid-run.")
    cleanup_timeout: float = Field(30, gt=0, description="Seconds for all of an episode's cleanups.")
    stall_timeout: float = Field(600, gt=0, le=1e8, description="Seconds for which a plugin may block the event loop.")
    max_calls: int = Field(10_000, ge=1, description="Tool calls per episode.")
    max_record_bytes: int = Field(256 * MIB, ge=1, description="Recorded bytes of calls and turns per episode.")
    max_attachment_bytes: int = Field(16 * MIB, ge=0, description="Bytes of files, such as a patch, kept per episode.")
    max_tool_body_bytes: int = Field(4 * MIB, ge=2, description="Bytes in one tool call's arguments.")
    max_body_bytes: int = Field(64 * MIB, ge=2, description="Bytes in any other request body.")
    max_json_depth: int = Field(MAX_DEPTH, ge=1, le=MAX_DEPTH, description="Nesting of a request's JSON.")
    ended_seconds: float = Field(300, gt=0, description="Seconds that an ended episode answers retries.")
    ended_bytes: int = Field(64 * MIB, ge=0, description="Bytes kept of ended episodes.")
    tool_threads: int = Field(256, ge=1, description="Threads for plain def tools and asyncio.to_thread.")
