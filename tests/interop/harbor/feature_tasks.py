"""One small task for each of Harbor's features that needs a container. Half of the checks earn a reward of 0.5."""

from dataclasses import dataclass, field
from pathlib import Path

from gym_host_sandbox.docker.testing import IMAGE

PUBLIC_ADDRESS = "192.0.2.1"
"""Exists only in the engine's own network namespace."""
DOCKERFILE = f"FROM {IMAGE}\nWORKDIR /app\n"
START_SERVER = (
    "nohup python3 -m http.server 8000 --bind 127.0.0.1 >/app/access.log 2>&1 &\n"
    "until curl -so /dev/null 127.0.0.1:8000; do sleep 0.1; done\n"
)


def build_test_script(first_check, second_check, prelude=""):
    return (
        f"#!/bin/bash\n{prelude}\nrewards=(0 0.5 1) passed=0\n"
        f"{{ {first_check}; }} && passed=$((passed + 1))\n{{ {second_check}; }} && passed=$((passed + 1))\n"
        "echo ${rewards[passed]} >/logs/verifier/reward.txt\n"
    )


@dataclass
class FeatureTask:
    solution: str
    partial: str
    test_script: str
    config: str = ""
    files: dict[str, str] = field(default_factory=dict)
    step_count: int = 1

    def write(self, directory: Path, solution: str | None = None) -> None:
        files = {
            "task.toml": self.config,
            "instruction.md": "Do the task.\n",
            "environment/Dockerfile": DOCKERFILE,
            "solution/solve.sh": f"#!/bin/bash\n{solution or self.solution}\n",
            "tests/test.sh": self.test_script,
        }
        for name, content in (files | self.files).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(content)


TASKS = {
    "agent-user": FeatureTask(
        solution="whoami >/home/agent/name; touch /etc/forbidden; echo 42 >/home/agent/answer",
        partial="whoami >/home/agent/name",
        test_script=build_test_script(
            "[[ $(</home/agent/name) == agent && $(whoami) == root && ! -e /etc/forbidden ]]",
            "[[ $(stat -c %U /home/agent/answer) == agent ]]",
        ),
        config='[agent]\nuser = "agent"\n',
    ),
    "image-user": FeatureTask(
        solution='echo "$(whoami) $GREETING" >name; touch answer',
        partial='echo "$(whoami) $GREETING" >name',
        test_script=build_test_script('[[ $(<name) == "agent hello" && $(whoami) == agent ]]', "[[ -e answer ]]"),
        files={"environment/Dockerfile": f"FROM {IMAGE}\nENV GREETING=hello\nUSER agent\nWORKDIR /home/agent\n"},
    ),
    "server": FeatureTask(
        solution=f"echo 42 >answer\n{START_SERVER}",
        partial="echo 42 >answer",
        test_script=build_test_script("[[ $(<answer) == 42 ]]", "[[ $(curl -s 127.0.0.1:8000/answer) == 42 ]]"),
    ),
    "server-log": FeatureTask(
        solution=START_SERVER,
        partial=f"{START_SERVER}rm access.log",
        test_script=build_test_script("curl -so /dev/null 127.0.0.1:8000/probe", "grep -q /probe access.log"),
    ),
    "writes-to-tests": FeatureTask(
        solution="echo 1 >one; echo 2 >two",
        partial="echo 1 >one",
        test_script=build_test_script("[[ $(</tests/one) == 1 ]]", "[[ $(</tests/two) == 2 ]]", "cp one two /tests"),
    ),
    "separate": FeatureTask(
        solution="mkdir out; echo 1 >out/one; touch out/a.tmp unlisted; echo 2 >/logs/artifacts/two",
        partial="mkdir out; echo 1 >out/one; touch out/a.tmp unlisted",
        test_script=build_test_script(
            "[[ $(</app/out/one) == 1 && ! -e /app/out/a.tmp && ! -e /app/unlisted && -e /verifier-only ]]",
            "[[ $(</logs/artifacts/two) == 2 ]]",
        ),
        config='artifacts = [{source = "/app/out", exclude = ["*.tmp"]}]\n[verifier]\nenvironment_mode = "separate"\n',
        files={"tests/Dockerfile": f"FROM {IMAGE}\nCOPY test.sh /tests/\nRUN touch /verifier-only\n"},
    ),
    "public-network": FeatureTask(
        solution=f"curl -sfo page {PUBLIC_ADDRESS}:8080; touch answer",
        partial=f"curl -sfo page {PUBLIC_ADDRESS}:8080",
        test_script=build_test_script(f"curl -sf {PUBLIC_ADDRESS}:8080 | cmp - page", "[[ -e answer ]]"),
    ),
    "entrypoint": FeatureTask(
        solution="curl -so one 127.0.0.1:8000; touch two",
        partial="curl -so one 127.0.0.1:8000",
        test_script=build_test_script("[[ -s one ]] && curl -so /dev/null 127.0.0.1:8000", "[[ -e two ]]"),
        config='[environment.healthcheck]\ncommand = "curl -s 127.0.0.1:8000"\ninterval_sec = 0.5\nretries = 100\n',
        files={
            "environment/Dockerfile": f'{DOCKERFILE}COPY start.sh /\nENTRYPOINT ["bash", "/start.sh"]\n',
            "environment/start.sh": 'python3 -m http.server 8000 --bind 127.0.0.1 &\nexec "$@"\n',
        },
    ),
    "steps": FeatureTask(
        solution="[[ -e one ]] && touch two; touch one",
        partial="touch one",
        test_script="#!/bin/bash\n[[ -e $(</tests/name) ]]; echo $((!$?)) >/logs/verifier/reward.txt\n",
        config='[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n',
        files={
            f"steps/{name}/{path}": content
            for name in ("one", "two")
            for path, content in (("instruction.md", "Do the step.\n"), ("tests/name", name))
        },
        step_count=2,
    ),
}
