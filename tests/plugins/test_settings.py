import pytest
from pydantic import BaseModel

from gym_host import ConfigurationError, Grade, Host
from gym_host import environment as environment_function
from helpers.environments import define_environment


class Settings(BaseModel):
    level: int = 1
    label: str = ""
    tags: list[str] = []


async def run(self, request, cleanup):
    return Grade(reward=0, seen=self.settings)


ONE, TWO = (define_environment(run, name, Settings=Settings) for name in ("one", "two"))


async def collect_settings(plugins, settings):
    async with Host(plugins, settings=settings) as host:
        return [(await host.open_episode(environment=plugin.name)).state.result.seen for plugin in plugins]


async def test_string_is_parsed_as_json_only_if_the_field_rejects_it():
    settings = {"level": "2", "label": "[1]", "tags": '["a"]'}
    assert await collect_settings([ONE], settings) == [{"level": 2, "label": "[1]", "tags": ["a"]}]


@pytest.mark.parametrize("settings", [{"two.level": 5}, {"two": {"level": 5}}])
async def test_key_prefix_selects_the_plugin(settings):
    assert [entry["level"] for entry in await collect_settings([ONE, TWO], settings)] == [1, 5]


class Limits(BaseModel):
    rows: int = 1
    label: str = "a"
    sizes: list[int] = []


@environment_function(tasks=[{}])
async def nested(episode):
    return Grade(reward=1, seen=episode.settings.model_dump())


class NestedSettings(BaseModel):
    limits: Limits = Limits(rows=5)
    optional: Limits | None = None
    by_name: dict[str, Limits] = {"x": Limits(rows=7)}
    level: int = 0


nested.Settings = NestedSettings


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        ({"limits.label": "007"}, "limits", {"rows": 5, "label": "007", "sizes": []}),
        ({"nested.limits.sizes": "[1]", "limits.rows": "2"}, "limits", {"rows": 2, "label": "a", "sizes": [1]}),
        ({"limits.rows": "2", "limits": '{"label": "b"}'}, "limits", {"rows": 2, "label": "b", "sizes": []}),
        ({"optional.rows": "3"}, "optional", {"rows": 3, "label": "a", "sizes": []}),
        ({"by_name.x.label": "b"}, "by_name", {"x": {"rows": 7, "label": "b", "sizes": []}}),
    ],
)
async def test_dotted_key_sets_a_nested_field_and_keeps_its_siblings(settings, key, value):
    assert (await collect_settings([nested], settings))[0][key] == value
    assert (await collect_settings([nested], {}))[0] == NestedSettings().model_dump()


@pytest.mark.parametrize(("key", "message"), [("limits.row", "did you mean 'rows'"), ("level.x", "is not a table")])
async def test_invalid_nested_setting_is_rejected(key, message):
    with pytest.raises(ConfigurationError, match=message):
        await collect_settings([nested], {key: "1"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"levl": 2}, "did you mean 'level'"),
        ({"level": 2}, "write one.level or two.level"),
        ({"tow.level": 2}, "names no enabled plugin"),
        ({"one.level": "high"}, "settings of plugin 'one' are wrong: level"),
    ],
)
async def test_invalid_setting_is_rejected(settings, message):
    with pytest.raises(ConfigurationError, match=message):
        await collect_settings([ONE, TWO], settings)
