"""gym-host's pytest fixtures.

pytest imports this in every project whose environment holds gym-host. So it stands outside the `gym_host`
package, and imports nothing of it until a test asks for a fixture.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gym_host.runtime.connection import Result
    from gym_host.testing import ScriptedModel

_Enter = Callable[[AbstractAsyncContextManager[Any]], Any]


@pytest.fixture
def _gym_enter() -> Iterator[_Enter]:
    """Enters an async context until the test ends, on a thread that serves plain and `async` tests alike."""
    from anyio.from_thread import start_blocking_portal

    with start_blocking_portal() as portal, ExitStack() as stack:
        yield lambda context: stack.enter_context(portal.wrap_async_context_manager(context))


@pytest.fixture
def gym_model(_gym_enter: _Enter) -> Callable[[Any], ScriptedModel]:
    """`gym_model(script)` starts a `ScriptedModel`, which runs until the test ends."""
    from gym_host.testing import ScriptedModel

    return lambda script: _gym_enter(ScriptedModel(script))


@pytest.fixture
def gym_serve(_gym_enter: _Enter) -> Callable[..., str]:
    """`gym_serve(plugins, ...)` serves them on a loopback port until the test ends, and returns the URL."""
    from gym_host.testing import serve

    return lambda plugins, **options: _gym_enter(serve(plugins, **options))


@pytest.fixture
def gym_play() -> Callable[..., Result]:
    """`gym_play(plugins, script, ...)` has a scripted model play one episode, and returns its result."""
    from anyio.from_thread import start_blocking_portal

    from gym_host_testing.scripted_episode import play_episode

    def play_sync(*arguments: Any, **options: Any) -> Result:
        with start_blocking_portal() as portal:
            return portal.call(lambda: play_episode(*arguments, **options))

    return play_sync
