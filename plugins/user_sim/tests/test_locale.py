"""The plugin works where the locale's encoding is ASCII, as in many containers."""

import json

from usersim.engine.core.probes import known_probes

from helpers.commands import run_gym_host

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
TEXT = "São Paulo, 東京"


def make_flags(roles, **settings):
    return ["--plugin=user_sim", *(f"--set={name}={value}" for name, value in {**roles.settings, **settings}.items())]


def test_tasks_are_listed_with_only_the_note_on_model_calls(roles):
    process = run_gym_host("tasks", *make_flags(roles, probe="general_open_ended"), env=ASCII)
    assert (process.returncode, len(process.stdout.splitlines())) == (0, 48)
    [note] = process.stderr.splitlines()
    assert "user_sim calls a model to open a task" in note


def test_every_probe_is_graded(roles, gym_model, weather_task, tmp_path):
    rows = [{**weather_task, "task_id": probe, "probe_type": probe, "prompt": TEXT} for probe in known_probes()]
    (tmp_path / "tasks.jsonl").write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "utf-8")
    plugin = make_flags(roles, max_turns=1, assistant_model="gpt-4o")
    agent = ["--model-url", gym_model(lambda _: TEXT).url]
    process = run_gym_host("eval", *plugin, *agent, "--tasks=tasks.jsonl", "-o", "out.jsonl", cwd=tmp_path, env=ASCII)
    assert process.returncode == 0, process.stderr
    judged = roles.get_prompts("evaluation")
    assert len(judged) == len(rows) and all(f"User: {TEXT}\nAssistant: {TEXT}" in prompt for prompt in judged)
