"""Module-scoped servers, since each takes 0.2 s to stop."""

from contextlib import ExitStack

import pytest
from anyio.from_thread import start_blocking_portal

from gym_host.testing import ScriptedModel, serve
from helpers.servers import create_http_client


class SharedModel:
    """A scripted model, and hosts whose agent calls it, in another thread."""

    def __init__(self, enter):
        self._enter, self._hosts, self._replies = enter, {}, []
        model = enter(ScriptedModel(lambda body: self._replies.pop(0) if self._replies[1:] else self._replies[0]))
        self.url, self.requests = model.url, model.requests

    def set_script(self, *replies):
        """Start a new script, whose last reply repeats."""
        self._replies = list(replies)
        self.requests.clear()

    async def run(self, body, *plugins, **options):
        """Post `body` to `/run` on the host with these `plugins` and `options`, and return the response."""
        key = (*map(id, plugins), *options.items())
        if key not in self._hosts:
            self._hosts[key] = self._enter(serve(plugins, **{"model_url": self.url, **options}))
        async with create_http_client(self._hosts[key]) as http:
            return (await http.post("/run", json=body)).json()


@pytest.fixture(scope="module")
def shared_model():
    with start_blocking_portal() as portal, ExitStack() as stack:
        yield SharedModel(lambda manager: stack.enter_context(portal.wrap_async_context_manager(manager)))


@pytest.fixture
def model(shared_model, monkeypatch):
    monkeypatch.setattr("gym_host.http_client.retries._INITIAL_BACKOFF", 0.001)
    monkeypatch.setattr("gym_host.http_client.retries._QUOTA_WINDOW", 0.001)
    return shared_model
