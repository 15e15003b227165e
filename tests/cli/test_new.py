"""`gym-host new` writes a package that installs, serves and passes its own tests untouched."""

import os
import subprocess
import sys

import httpx
import pytest

from helpers.commands import run_gym_host


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "tool"), [([], "set_temperature"), (["--toolset"], "write_note")])
def test_the_package_installs_serves_and_passes_its_tests(tmp_path, start_host, flags, tool):
    created = run_gym_host("new", "My-Plugin", *flags, cwd=tmp_path)
    assert created.returncode == 0 and "--plugin my_plugin" in created.stdout
    directory, site = tmp_path / "My-Plugin", tmp_path / "site"
    install = [
        "pip",
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        directory,
    ]
    subprocess.run([sys.executable, "-m", *install], check=True)
    env = {"PYTHONPATH": str(site)}

    tests = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=directory, env={**os.environ, **env}, capture_output=True
    )
    assert tests.returncode == 0, tests.stdout.decode()
    host = start_host("--plugin", "my_plugin", env=env)
    assert httpx.post(f"{host.url}/v1/episodes", trust_env=False).json()["tools"][0]["name"] == tool


def test_the_starter_environment_is_35_lines_or_fewer(command, tmp_path):
    assert command("new", "x").status == 0
    source = (tmp_path / "x/src/gym_host_x/__init__.py").read_text()
    assert len([line for line in source.splitlines() if line.strip()]) <= 35


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("two words", "cannot name a plugin"),
        ("probe", "already installed"),
        ("mine", "exists already"),
        *((name, "part of gym-host") for name in ("eval", "Command-Agent", "mcp", "testing", "trl")),
    ],
)
def test_invalid_name_is_rejected_without_overwriting_files(command, tmp_path, name, message):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "README.md").write_text("Mine.")
    result = command("new", name)
    assert result.status == 2 and message in result.err
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["Mine."]
