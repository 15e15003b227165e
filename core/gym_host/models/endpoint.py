"""HTTP calls to one model server, with retries and outage handling."""

import asyncio
import dataclasses
from collections.abc import Callable, Mapping
from time import monotonic
from urllib.parse import parse_qsl

from gym_host.concurrency.context import EpisodeContext, current_episode
from gym_host.http_client.pool import HttpPool, HttpResponse, UnreachableError
from gym_host.http_client.retries import Retries, is_retryable
from gym_host.models.errors import OUTAGE, Diagnosis, ModelError, diagnose
from gym_host.models.items import Item
from gym_host.models.model_list import read_context_length
from gym_host.models.outages import OutageTracker
from gym_host.models.response_parsing import ReportedError, UnprocessedError, parse_response
from gym_host.models.settings import API_ROUTES, ModelSettings
from gym_host.models.usage_context import on_model_call
from gym_host.serialization import encode

ResponseCheck = Callable[[Item], None]
"""Raises `ValueError` for a response that should be retried."""

_OTHER_API = {"responses": "chat", "chat": "responses"}
_LIMIT_FIELDS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_GATEWAY_STATUSES = (502, 503, 504)
_RETRYABLE_KINDS = ("model_error", "model_unreachable")
_PROBE_SECONDS = 10
_PROBE_PROMPT = [{"role": "user", "content": "Reply with OK."}]
_PROBE_TOKENS = 16
_POLL_SECONDS = 1
_MIN_KEY_LENGTH = 16
_JWT_PREFIX = "eyJ"
_UNPROCESSED = Diagnosis("context_length_exceeded", counts_token_limit=True, may_be_invalid_limit=True)


class ModelEndpoint:
    def __init__(self, settings: ModelSettings, token_limit_field: str) -> None:
        self._settings = settings
        self._token_limit_field = token_limit_field if settings.api == "chat" else "max_output_tokens"
        address, separator, query = str(settings.url).partition("?")
        base = address.removesuffix(API_ROUTES[settings.api])
        self._display_url = base + API_ROUTES[settings.api]
        """The URL for error messages. It omits the query, which may contain a key."""
        self._url, self._models_url = self._display_url + separator + query, f"{base}/models{separator}{query}"
        key = settings.api_key.get_secret_value().strip() if settings.api_key else ""
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        if key and "api-version" in dict(parse_qsl(query)) and not key.startswith(_JWT_PREFIX):
            self._headers["api-key"] = key  # Azure's dated paths take only an Entra token as the bearer
        query_secrets = (value for _, value in parse_qsl(query) if len(value) >= _MIN_KEY_LENGTH)
        self._secrets = [secret for secret in (key, *query_secrets) if secret]
        self._http = HttpPool()
        self._outages = OutageTracker(self._probe_server)
        self._largest_valid_limit = 0
        self._models_reply: HttpResponse | None = None
        self._models_lock = asyncio.Lock()
        self._models_failure_count = 0

    async def close(self) -> None:
        await self._http.close()

    async def get_context_length(self) -> int | None:
        failure_count = self._models_failure_count
        async with self._models_lock:
            if self._models_reply is None:
                if failure_count != self._models_failure_count:  # concurrent callers share one timeout
                    return None
                reply = await self._request_models()
                if reply is None or is_retryable(reply.status):
                    self._models_failure_count += 1
                    return None
                self._models_reply = reply
        return read_context_length(self._models_reply.body, self._settings.model)

    async def call(self, request: Item, check: ResponseCheck | None, headers: Mapping[str, str]) -> Item:
        """Send `request`, lowering its token limit if only that exceeds the context. Raises `ModelError`."""
        if notify := on_model_call.get():
            notify()
        headers = {**self._headers, **headers}
        try:
            return await self._call_with_retries(request, check, headers)
        except ModelError as error:
            diagnosis, limit = error.diagnosis, _get_token_limit(request)
            if limit is None or not diagnosis.counts_token_limit:
                raise
        if diagnosis.may_be_invalid_limit:
            await self._check_token_limit(limit)
        # With no limit, a server generates until its context is full, which is sooner than `limit`.
        lowered_request = {key: value for key, value in request.items() if key not in _LIMIT_FIELDS}
        if diagnosis.remaining_tokens is not None:
            lowered_request |= dict.fromkeys(request.keys() & _LIMIT_FIELDS, min(diagnosis.remaining_tokens, limit))
        return await self._call_with_retries(lowered_request, check, headers)

    async def _check_token_limit(self, limit: int) -> None:
        """Raise `ModelError` if the server refuses `limit` with a short prompt too."""
        if 0 < limit <= self._largest_valid_limit:
            return
        try:
            await self._call_with_retries(self._build_probe(limit), None, self._headers)
        except ModelError as error:
            if not error.diagnosis.may_be_invalid_limit:
                raise
            summary = f"the model at {self._display_url} refuses a token limit of {limit}"
            raise self._build_error(
                summary, "even a short prompt gets an empty answer.", Diagnosis("model_settings")
            ) from None
        self._largest_valid_limit = limit

    async def _call_with_retries(self, request: Item, check: ResponseCheck | None, headers: Mapping[str, str]) -> Item:
        body, limit = encode(request), _get_token_limit(request)
        episode = current_episode.get() or EpisodeContext("")
        timeout = episode.outage_timeout if self._settings.retries else 0
        retries, waited_seconds = Retries(self._settings.retries), 0.0
        try:
            while True:
                started = monotonic()
                try:
                    return await self._send_once(body, headers, limit, check)
                except ModelError as error:
                    diagnosis = error.diagnosis
                    may_retry = (
                        not diagnosis.terminal
                        and diagnosis.kind in _RETRYABLE_KINDS
                        and retries.allow(diagnosis.retry_after)
                    )
                    is_down = timeout and await self._outages.should_wait(
                        error, started, timeout, is_last_attempt=not may_retry
                    )
                    # A request that crashes the server starts a new outage after every restart.
                    must_wait = is_down and waited_seconds <= 2 * timeout + _POLL_SECONDS
                    if not (must_wait or may_retry):
                        raise
                if must_wait:
                    with episode.wait_for_outage(since=started):
                        await asyncio.sleep(min(_POLL_SECONDS, timeout))
                    waited_seconds += monotonic() - started
                else:
                    backoff = retries.take(diagnosis.retry_after, rate_limited=diagnosis.rate_limited)
                    episode.outage_seconds += monotonic() - started + backoff
                    await asyncio.sleep(backoff)
                    if not retries.allow() and (delay := self._outages.get_last_retry_delay(diagnosis, timeout)):
                        with episode.wait_for_outage(since=monotonic()):
                            await asyncio.sleep(delay)
        except asyncio.CancelledError:
            episode.model_call_cancelled = True
            raise

    async def _send_once(
        self, body: bytes, headers: Mapping[str, str], token_limit: int | None, check: ResponseCheck | None
    ) -> Item:
        settings = self._settings
        try:
            reply = await self._http.send_once("POST", self._url, body, headers, settings.timeout)
        except UnreachableError as error:
            kind = "model_timeout" if error.timed_out else "model_unreachable"
            diagnosis = Diagnosis(kind, terminal=False, is_down=error.unsent, may_be_down=not error.timed_out)
            raise ModelError(f"the model call to {self._display_url} failed: {error}", diagnosis) from None
        if reply.status != 200:
            diagnosis = diagnose(reply.status, reply.text, token_limit)
            retry_after = reply.retry_after
            diagnosis = dataclasses.replace(
                diagnosis,
                retry_after=diagnosis.retry_after if retry_after is None else retry_after,
                may_be_down=reply.status in _GATEWAY_STATUSES and not diagnosis.terminal,
            )
            self._outages.has_responded |= reply.status == 400
            status_error = self._build_error(
                f"the model at {self._display_url} answered {reply.status}", reply.text, diagnosis
            )
            status_error.status = reply.status
            raise status_error
        self._outages.has_responded = True
        self._outages.mark_up()
        try:
            response = parse_response(reply.body, is_chat=settings.api == "chat", token_limit=token_limit)
            if check is not None:
                check(response)
        except ReportedError as error:
            diagnosis = diagnose(error.status, str(error), token_limit, is_in_success_body=True)
            raise self._build_error(
                f"the model at {self._display_url} reports an error", str(error), diagnosis
            ) from None
        except ValueError as error:
            diagnosis = _UNPROCESSED if isinstance(error, UnprocessedError) else OUTAGE
            raise self._build_error(f"the answer of {self._display_url} is unusable", str(error), diagnosis) from None
        return response

    def _build_error(self, summary: str, detail: str, diagnosis: Diagnosis) -> ModelError:
        """Build an error that quotes `detail`, truncated and with API keys redacted."""
        for key in self._secrets:
            detail = detail.replace(key, "[key]")
        advice = diagnosis.advice
        if diagnosis.may_be_other_api:
            advice = (
                f"{advice} If the server has only the other API, give --model-api {_OTHER_API[self._settings.api]}."
            )
        return ModelError(f"{summary}: {' '.join(detail.split())[:500]} {advice}".rstrip(), diagnosis)

    async def _probe_server(self, error: ModelError) -> bool:
        """Return whether the server is down behind a proxy or a router, as opposed to failing one request."""
        reply = await self._request_models()
        if reply is None or reply.status in _GATEWAY_STATUSES:
            return True
        self._outages.has_responded |= reply.status == 200
        if not (self._outages.has_responded and error.diagnosis.is_unavailable):  # the URL may be wrong
            return False
        body = encode(self._build_probe(_PROBE_TOKENS))  # a router lists its models even while none is serving
        try:
            return (await self._http.send_once("POST", self._url, body, self._headers, _PROBE_SECONDS)).status == 503
        except UnreachableError as probe_error:
            return not probe_error.timed_out

    async def _request_models(self) -> HttpResponse | None:
        try:
            return await self._http.send("GET", self._models_url, None, self._headers, timeout=_PROBE_SECONDS)
        except UnreachableError:
            return None

    def _build_probe(self, token_limit: int) -> Item:
        model, prompt_field = self._settings.model, "messages" if self._settings.api == "chat" else "input"
        return {prompt_field: _PROBE_PROMPT, self._token_limit_field: token_limit} | ({"model": model} if model else {})


def _get_token_limit(request: Item) -> int | None:
    return next((request[field] for field in _LIMIT_FIELDS if isinstance(request.get(field), int)), None)
