import json
import os
import subprocess

import pytest

from gym_host.cli.banner import format_banner
from gym_host.runtime.host import build_setup
from gym_host.runtime.runtime import Runtime
from helpers.commands import run_gym_host


@pytest.mark.parametrize(("plugin", "key"), [("example_weather", ""), ("example_counter", "the-key")])
def test_banner_commands_earn_reward_1(start_host, plugin, key):
    host = start_host("--plugin", plugin, env={"GYM_HOST_API_KEY": key})
    lines = "\n".join(
        line for line in host.output.splitlines() if (line.startswith("  ") and "://" in line) or "$(" in line
    )
    environment = {"PATH": os.environ["PATH"], "GYM_HOST_API_KEY": key}
    result = subprocess.run(["sh", "-ec", lines], capture_output=True, text=True, env=environment, check=True)
    assert json.loads(result.stdout.splitlines()[-1])["result"]["reward"] == 1
    assert "the-key" not in host.output
    assert f"{host.url}/ui\n" in host.output and f"{host.url}/docs\n" in host.output


async def test_banner_omits_disabled_pages():
    async with Runtime(build_setup(["example_counter"], None, None, {"disable": ["web"]})) as runtime:
        assert "/ui" not in format_banner(runtime, "http://127.0.0.1:8000", has_api_key=False)


def test_help_can_be_printed_in_an_ascii_locale():
    result = run_gym_host("eval", "--help", env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert result.returncode == 0 and "--repeats" in result.stdout
