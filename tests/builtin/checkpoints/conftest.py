import itertools

import pytest

from gym_host.testing import ScriptedModel


@pytest.fixture
async def role_model():
    """A model that never gives the same reply twice, so that a repeated call changes the episode."""
    counter = itertools.count()
    async with ScriptedModel(lambda _: f"reply {'x' * next(counter)}") as model:
        yield model


@pytest.fixture
def roles(role_model):
    return {role: {"model": role, "url": role_model.url} for role in ("user", "judge")}
