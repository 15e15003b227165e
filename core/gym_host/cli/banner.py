"""The start-up banner: the server URL, and shell commands that run one episode."""

import json
import shlex

from gym_host.runtime.catalog import LoadedEnvironment
from gym_host.runtime.runtime import Runtime

_AUTHORIZATION_ARGUMENT = ' -H "Authorization: Bearer $GYM_HOST_API_KEY"'


def format_banner(runtime: Runtime, url: str, *, has_api_key: bool) -> str:
    catalog = runtime.catalog
    counts = ", ".join(f"{loaded.name} ({_format_task_count(loaded)})" for loaded in catalog)
    curl = "curl -s -w '\\n'" + (_AUTHORIZATION_ARGUMENT if has_api_key else "")
    address = shlex.quote(url)
    loaded = next(iter(catalog))
    if loaded.tasks:
        heading = "Open an episode, call its tools, and hand in an answer to get the reward:"
        commands = [
            f'EPISODE=$({curl} {address}/v1/episodes -d {_quote_json({"environment": loaded.name})}); echo "$EPISODE"',
            """ID=$(echo "$EPISODE" | grep -o 'ghh_[^"]*' | head -n 1)""",
            """TOKEN=$(echo "$EPISODE" | grep -o 'ghe_[^"]*' | tail -n 1)""",
            *(
                f"""curl -s -w '\\n' -H "Authorization: Bearer $TOKEN" {address}/{call}"""
                for call in _format_example_calls(loaded)
            ),
            f"""{curl} {address}/v1/episodes/$ID/turns -d {_quote_json({"output": "Done."})}""",
        ]
    else:
        heading, commands = "See what is served:", [f"{curl} {address}/v1/environments"]
    lines = [f"gym-host serves {counts} at {url}", ""]
    for _, links in runtime.plugins.call("gym_builtin_banner_lines", url=url):
        lines += [*links, ""]
    return "\n".join([*lines, heading, "", *(f"  {command}" for command in commands), ""])


def _format_example_calls(loaded: LoadedEnvironment) -> list[str]:
    examples = loaded.environment.example_calls if loaded.has_own_tasks else ()
    first_tool = """$(echo "$EPISODE" | grep -o '"function","name":"[^"]*' | head -n 1 | cut -d '"' -f 6)"""
    return [f"{shlex.quote(name)} -d {_quote_json(dict(arguments))}" for name, arguments in examples] or [
        f"{first_tool} -d '{{}}'"
    ]


def _format_task_count(loaded: LoadedEnvironment) -> str:
    return "1 task" if len(loaded.tasks) == 1 else f"{len(loaded.tasks)} tasks"


def _quote_json(value: object) -> str:
    return shlex.quote(json.dumps(value))
