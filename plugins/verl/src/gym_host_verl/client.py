"""The part of the host's HTTP API that the agent loop needs."""

import asyncio
import json
import os
import uuid
from typing import Any

import aiohttp

Json = dict[str, Any]

RETRY_DELAY_SECONDS = 1.0
_REQUEST_RETRIES = 3


class EpisodeFailedError(Exception):
    """The episode has no grade. verl omits a rollout that raises from its batch."""

    def __init__(self, reason: str, *, is_retryable: bool = False) -> None:
        super().__init__(reason)
        self.is_retryable = is_retryable


class HostClient:
    """Use it as an async context manager. The API key comes from `GYM_HOST_API_KEY`."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        key = os.environ.get("GYM_HOST_API_KEY", "").strip()
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(total=3600, sock_connect=30),
        )

    async def __aenter__(self) -> "HostClient":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def request(self, method: str, path: str, body: Json | None = None) -> Json:
        """Return the response's body. Retries share one `Idempotency-Key`, so nothing runs twice."""
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        for attempt in range(_REQUEST_RETRIES + 1):
            if attempt:
                await asyncio.sleep(RETRY_DELAY_SECONDS * attempt)
            try:
                async with self._session.request(method, self._url + path, json=body, headers=headers) as response:
                    status, text = response.status, await response.text()
                if status < 300:
                    return dict(json.loads(text))
            except aiohttp.InvalidURL:
                raise ValueError(f"url must be an address such as http://127.0.0.1:8000, not {self._url!r}") from None
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                reason = f"the request to {self._url} failed: {type(error).__name__}: {error}"
                continue
            reason = f"{self._url} answered {status}: {text[:500]}"
            if status != 429 and status < 500:
                is_episode_lost = status in (404, 410) and path.startswith("/v1/episodes/")
                raise EpisodeFailedError(reason, is_retryable=is_episode_lost)
        raise EpisodeFailedError(reason, is_retryable=True)
