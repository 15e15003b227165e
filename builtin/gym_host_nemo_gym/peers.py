"""Calling a server that speaks NeMo Gym's protocols: a Resources Server or an agent server."""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

from gym_host.agents.remote_tools import build_cookie_header
from gym_host.episodes.tasks import EpisodeId
from gym_host.errors import EpisodeError
from gym_host.failures import set_cause
from gym_host.http_client.pool import HttpPool, HttpResponse, UnreachableError, build_unreachable_failure
from gym_host.http_client.retries import is_retryable
from gym_host.serialization import decode_lenient, encode

AGENT_SEED_PATH = "/v1/agent_sessions"
AGENT_CLOSE_PATH = "/v1/agent_sessions/close"

MAX_STEPS_HEADER = "X-Max-Steps"
SANDBOXED_HEADER = "X-Sandboxed"
STOP_REASON_HEADER = "X-Stop-Reason"
"""These carry what a body has no field for. NeMo Gym's servers neither read nor send them."""

_MAX_RETRIES = 3
_KIND = re.compile(r"[\w:]{1,64}")
_ROLLOUT_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_ATTEMPT_SUFFIX = re.compile(r"-a[0-9]+$")


def to_wire_episode_id(episode_id: EpisodeId) -> EpisodeId:
    """Return `episode_id`, or a unique replacement if NeMo Gym's id rules would reject it."""
    name = episode_id.rollout_id
    if _ROLLOUT_ID.fullmatch(name) and not _ATTEMPT_SUFFIX.search(name):
        return episode_id
    sanitized = re.sub(r"[^A-Za-z0-9]+", "_", name[:100]).strip("_") or "rollout"
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:16]
    return EpisodeId(rollout_id=f"{sanitized}.{digest}", attempt=episode_id.attempt)


class Peer:
    """A client of one server. It raises `EpisodeError`: retryable for an outage, terminal for a rejection.

    `role` is `agent` or `resources`. The server's API key, if it has one, comes from `GYM_HOST_<ROLE>_KEY`.
    """

    def __init__(self, role: str, url: str) -> None:
        self.url = url
        self._role = role
        self._http = HttpPool()
        self._key_variable = f"GYM_HOST_{role.upper()}_KEY"
        self._key = os.environ.get(self._key_variable, "").strip()

    async def __aenter__(self) -> None:
        return None

    async def __aexit__(self, *exception: object) -> None:
        await self._http.close()

    async def post(
        self,
        path: str,
        body: Any,
        cookies: Mapping[str, str],
        *,
        timeout: float | None,
        headers: Mapping[str, str] | None = None,
        retry_on_disconnect: bool = True,
        retry_on_status: bool = False,
    ) -> tuple[dict[str, Any], HttpResponse]:
        """Return the JSON body and the response. The `retry_on_` flags select the failures that are retried."""
        request_headers = {**build_cookie_header(cookies), **(headers or {})}
        if self._key:
            request_headers["Authorization"] = f"Bearer {self._key}"
        try:
            reply = await self._http.send(
                "POST",
                self.url + path,
                encode(body),
                request_headers,
                timeout=timeout,
                retries=_MAX_RETRIES if retry_on_disconnect else 0,
                retry_statuses=is_retryable if retry_on_status else None,
            )
        except UnreachableError as error:
            reason = f"{path} of the {self._role} server failed: {error}"
            raise build_unreachable_failure(reason, f"{self._role}_unreachable", error) from None
        try:
            fields = decode_lenient(reply.body)
        except ValueError:
            fields = None
        if reply.status != 200:
            raise self._build_status_error(path, reply, fields if isinstance(fields, dict) else {})
        if not isinstance(fields, dict):
            raise self.build_error(path, "with something other than a JSON object")
        return fields, reply

    def build_error(self, path: str, problem: str, *, terminal: bool = True, kind: str | None = None) -> EpisodeError:
        reason = f"the {self._role} server at {self.url} answered {path} {problem}"
        reason = reason.replace(self._key, "[key]") if self._key else reason
        return EpisodeError(reason, kind=kind or f"{self._role}_error", terminal=terminal)

    def _build_status_error(self, path: str, reply: HttpResponse, fields: dict[str, Any]) -> EpisodeError:
        detail, kind = fields.get("detail"), fields.get("failure_kind")
        message = " ".join((detail if isinstance(detail, str) else reply.text).split())[:1500]
        if reply.status == 401:
            message, kind = f"{message} Its key is read from {self._key_variable}.", f"{self._role}_auth"
        kind = kind if isinstance(kind, str) and _KIND.fullmatch(kind) else None
        error = self.build_error(
            path, f"with {reply.status}: {message}", terminal=not is_retryable(reply.status), kind=kind
        )
        return set_cause(error, fields.get("cause"))
