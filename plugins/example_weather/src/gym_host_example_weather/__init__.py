"""An environment that is graded on the record of calls: did the agent ask about the right cities?"""

import unicodedata
import zlib
from collections.abc import Iterator

from pydantic import BaseModel, Field

from gym_host import (
    Cleanup,
    Environment,
    EpisodeRequest,
    Grade,
    ReferenceTurn,
    Task,
    TypedToolset,
    episode_tool,
    hookimpl,
)

SKY_CONDITIONS = ("sunny", "cloudy", "rainy", "windy", "foggy")


class WeatherTask(Task):
    cities: list[str] = Field(default_factory=list)


class WeatherGrade(Grade):
    cities_asked: list[str]
    reason: str | None = None
    """Why the reward is 0."""


class City(BaseModel):
    city: str = Field(min_length=1, description="The name of the city.")


def normalize_city_name(city: str) -> str:
    """Return the same string for "São Paulo" and "sao paulo, Brazil"."""
    name = city.partition(",")[0].strip().casefold()
    if name.isascii():
        return name
    return "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))


def _get_failure_reason(requested: set[str], expected: set[str]) -> str | None:
    if not expected:
        return "The task names no cities, so there is nothing to grade."
    if missing := expected - requested:
        return f"get_weather was not called for {', '.join(sorted(missing))}."
    if unexpected := requested - expected:  # asking about every city in the world must not be rewarded
        return f"get_weather was also called for {', '.join(sorted(unexpected))}, which the user did not ask about."
    return None


class Weather:
    @episode_tool
    async def get_weather(self, arguments: City) -> dict[str, str | int]:
        """Get the current weather in a city."""
        checksum = zlib.crc32(normalize_city_name(arguments.city).encode())
        return {
            "city": arguments.city,
            "sky": SKY_CONDITIONS[checksum % len(SKY_CONDITIONS)],
            "temperature_c": checksum // 7 % 31,
        }


class WeatherEnvironment(Environment[WeatherTask, WeatherGrade]):
    """Look up the weather in the cities that the user asks about. Only the calls are graded, not the answer."""

    name = "example_weather"
    example_calls = (("get_weather", {"city": "Paris"}),)

    def tasks(self) -> Iterator[WeatherTask]:
        for task_id, prompt, cities in (
            ("paris", "What is the weather in Paris?", ["Paris"]),
            ("umbrella", "Do I need an umbrella in Tokyo today?", ["Tokyo"]),
            ("warmer", "Which is warmer right now, Cairo or São Paulo?", ["Cairo", "São Paulo"]),
            ("capital", "How is the weather in the capital of Kenya?", ["Nairobi"]),
            ("trip", "I visit Oslo, Lima and Hanoi. What is the weather in each?", ["Oslo", "Lima", "Hanoi"]),
        ):
            yield WeatherTask(task_id=task_id, prompt=prompt, cities=cities)

    async def run(self, request: EpisodeRequest[WeatherTask], cleanup: Cleanup) -> WeatherGrade:
        served = await self.serve_tools(request, TypedToolset(Weather()), cleanup)
        agent = await self.seed_agent(request, served, cleanup)
        await agent.respond()
        calls = [call for call in served.calls if call.name == "get_weather" and call.status == "ran"]
        requested = {normalize_city_name(call.arguments["city"]) for call in calls}
        expected = {normalize_city_name(city) for city in request.task.cities}
        reason = _get_failure_reason(requested, expected)
        return WeatherGrade(
            reward=reason is None, mask_sample=not expected, cities_asked=sorted(requested), reason=reason
        )

    async def solve(self, task: WeatherTask, turn: ReferenceTurn) -> str:
        reports = [(await turn.call("get_weather", {"city": city})).output for city in task.cities]
        return " ".join("{city} is {sky}, at {temperature_c} °C.".format(**report) for report in reports)


@hookimpl
def gym_environments() -> list[type[WeatherEnvironment]]:
    return [WeatherEnvironment]
