"""The sampling flags and the system prompt: what reaches the model, what is refused, and what a resume compares."""

import json

import pytest

from gym_host import AgentOptions, Client, Host, environment
from gym_host.testing import serve

OUT = ("-o", "out.jsonl", "--json")
ROW_PARAMETERS = {
    "temperature": 0.1,
    "top_p": 0.5,
    "max_output_tokens": 9,
    "reasoning": {"effort": "low", "summary": "auto"},
}
FLAGS = ("--temperature", 0, "--max-tokens", 50, "--reasoning-effort", "high", "--sampling", '{"top_k": 20}')


@pytest.fixture
def sent(command, quiz, gym_model):
    """Evaluates one task, and returns the model's request."""

    def run(task, *flags):
        model = gym_model(lambda body: "Done.")
        flags = flags if "--model-api" in flags else (*flags, "--model-api", "responses")
        done = command("eval", *quiz({"task_id": "a", **task}), "--model", "m", "--model-url", model.url, *flags)
        assert done.status == 0, done.err
        return model.requests[0]

    return run


def get_parameters(request):
    return {key: value for key, value in request.items() if key not in ("input", "messages", "tools", "model")}


def test_flags_override_only_their_own_row_parameters(sent, rows):
    request = sent({"responses_create_params": ROW_PARAMETERS}, *FLAGS, *OUT)
    reasoning = {"effort": "high", "summary": "auto"}
    expected = {"temperature": 0, "top_p": 0.5, "max_output_tokens": 50, "reasoning": reasoning, "top_k": 20}
    assert get_parameters(request) == expected
    [rollout] = rows()
    assert get_parameters(rollout["responses_create_params"]) == expected
    assert rollout["task"]["responses_create_params"] == ROW_PARAMETERS


@pytest.mark.parametrize(
    ("own", "flags", "expected"),
    [
        ({"max_completion_tokens": 9, "max_tokens": 9}, ("--max-tokens", 50), {"max_tokens": 50}),
        ({"max_output_tokens": 9}, ("--sampling", '{"max_tokens": 50}'), {"max_tokens": 50}),
        ({}, ("--sampling", '{"max_completion_tokens": 9}', "--max-tokens", 50), {"max_tokens": 50}),
        ({"reasoning_effort": "low"}, ("--reasoning-effort", "high"), {"reasoning_effort": "high"}),
        (
            {"reasoning": {"effort": "low"}},
            ("--sampling", '{"reasoning_effort": "high"}'),
            {"reasoning_effort": "high"},
        ),
        ({}, ("--sampling", '{"temperature": 1}', "--temperature", 0.5), {"temperature": 0.5}),
        ({"temperature": 1, "top_p": 1}, ("--sampling", '{"temperature": null}'), {"top_p": 1}),
        ({}, ("--sampling", '{"extra_body": {"top_k": 5}}', "--top-p", 0.9), {"top_k": 5, "top_p": 0.9}),
        (
            {"text": {"format": {"type": "text"}}},
            ("--sampling", '{"response_format": {"type": "json_object"}}'),
            {"response_format": {"type": "json_object"}},
        ),
    ],
)
def test_parameter_overrides_the_row_under_either_api_name(sent, own, flags, expected):
    assert get_parameters(sent({"responses_create_params": own}, "--model-api", "chat", *flags)) == expected


def test_chat_parameter_names_work_with_the_responses_api(sent):
    request = sent(
        {"responses_create_params": ROW_PARAMETERS}, "--sampling", '{"max_tokens": 50, "reasoning_effort": "high"}'
    )
    assert get_parameters(request) == {
        **ROW_PARAMETERS,
        "max_output_tokens": 50,
        "reasoning": {"effort": "high", "summary": "auto"},
    }


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ({}, "Be"),
        ({"prompt": [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Go."}]}, "Be\n\nBe kind."),
        ({"responses_create_params": {"instructions": "Be kind."}}, "Be\n\nBe kind."),
    ],
)
def test_the_system_prompt_goes_first_in_one_system_message_and_replays(sent, command, quiz, task, expected):
    request = sent(task, "--model-api", "chat", "--system-prompt", "Be", *OUT)
    assert request["messages"] == [{"role": "system", "content": expected}, {"role": "user", "content": "Go."}]
    assert command("replay", "out.jsonl", *quiz("other")[:2], "--json").json["changed"] == 0


def test_a_system_message_keeps_its_parts_and_fields(sent):
    text = {"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA==", "detail": "low"}}
    for parts, expected in [
        ([text, image], [{**text, "text": "Be\n\nBe kind."}, image]),
        ([image, text], [{"type": "text", "text": "Be"}, image, text]),
    ]:
        system = {"role": "system", "name": "rules", "content": parts}
        task = {"prompt": [system, {"role": "user", "content": "Go."}]}
        request = sent(task, "--model-api", "chat", "--system-prompt", "Be")
        assert request["messages"][0] == {**system, "content": expected}


def test_system_prompt_file_is_resolved_relative_to_the_config(sent, tmp_path):
    (directory := tmp_path / "elsewhere").mkdir()
    (directory / "prompt.txt").write_text("Sé breve.\nNo digas más.\n", encoding="utf-8-sig", newline="\r\n")
    (directory / "run.toml").write_text('system_prompt = "@prompt.txt"\nsampling.top_k = 3')
    request = sent({}, "--config", directory / "run.toml")
    assert (request["input"][0]["content"], request["top_k"]) == ("Sé breve.\nNo digas más.", 3)
    assert sent({}, "--system-prompt", "@@you")["input"][0]["content"] == "@you"


def test_a_files_name_without_the_at_sign_is_text_with_a_warning(tmp_path, caplog):
    (file := tmp_path / "prompt.txt").write_text("Be brief.")
    for text in ("Be brief. " * 1000, "a\0b", f"@{file}"):
        AgentOptions(system_prompt=text)
    assert not caplog.text
    assert AgentOptions(system_prompt=str(file)).system_prompt == str(file)
    assert f"write @{file}" in caplog.text


@environment(tasks=[{"prompt": "Go."}])
async def instructed(episode):
    agent = await episode.agent(instructions="Use metres.")
    await agent.respond()
    return (await agent.respond("Again.")).text == "Done."


async def test_caller_driven_episode_receives_the_system_prompt():
    async with serve([instructed], temperature=0.3, system_prompt="Be brief.") as url, Client(url) as client:
        episode = await client.open_episode()
        assert episode.sampling == {"temperature": 0.3}
        following = await episode.turn("Done.")
        messages = [(each["role"], each["content"]) for each in episode.messages + following.messages]
    assert messages == [("system", "Be brief.\n\nUse metres."), ("user", "Go."), ("user", "Again.")]


async def test_a_row_that_has_the_prompts_already_does_not_get_them_twice():
    opening = [{"role": "system", "content": "Be brief.\n\nUse metres."}, {"role": "user", "content": "Go."}]
    async with Host([instructed], system_prompt="Be brief.") as host:
        assert (await host.open_episode(task={"prompt": opening})).messages == opening


def test_remote_host_uses_its_own_sampling_and_eval_rejects_other_values(command, background, gym_model, rows):
    model = gym_model(lambda body: "Done.")
    url = background(serve([instructed], model_url=model.url, temperature=0.3, top_p=0.9))
    assert command("eval", "--url", url, "--temperature", 0.3, *OUT).json["mean_reward"] == 1
    assert (
        get_parameters(model.requests[0]) == rows()[0]["run"]["setup"]["sampling"] == {"temperature": 0.3, "top_p": 0.9}
    )
    for flags in (("--temperature", 1), ("--system-prompt", "Hi."), ("--sampling", '{"seed": null}')):
        refused = command("eval", "--url", url, *flags)
        assert refused.status == 2 and "give that flag to the host" in refused.err


def test_remote_agent_receives_the_sampling_and_its_own_options_override_it(command, quiz, start_host, gym_model):
    model = gym_model(lambda body: "Done.")
    agent = start_host("agent", "--model-url", model.url, "--top-p", 0.2, "--system-prompt", "First.")
    flags = (
        "--agent",
        "remote",
        "--agent-url",
        agent.url,
        "--temperature",
        0.3,
        "--top-p",
        1,
        "--system-prompt",
        "Next.",
    )
    assert command("eval", *quiz({"task_id": "a", "turns": 2}), *flags).status == 0
    for request in model.requests:
        assert get_parameters(request) == {"temperature": 0.3, "top_p": 0.2}
        assert [item["content"] for item in request["messages"] if item["role"] == "system"] == ["First.\n\nNext."]
    assert len(model.requests) == 2


def test_a_command_gets_the_system_prompt(command, quiz, rows):
    command("eval", *quiz("a"), "--agent", "command", "--agent-command", "cat", "--system-prompt", "Be brief.", *OUT)
    assert rows()[0]["heard"][0][0] == "[system]\nBe brief.\n\n[user]\nGo."


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--agent", "reference", "--temperature", 0), "leave out --temperature"),
        (("--agent", "reference", "--system-prompt", "Hi."), "leave out --system-prompt"),
        (("--agent", "command", "--agent-command", "cat", "--max-tokens", 5), "leave out --max-tokens"),
        (("--agent", "command", "--agent-command", "cat", "--sampling", '{"a": 1}'), "leave out --sampling"),
        (("--temperature", -1), "--temperature is wrong"),
        (("--temperature", "nan"), "--temperature is wrong"),
        (("--top-p", 90), "--top-p is wrong"),
        (("--sampling", "top_k=5"), "write a JSON object"),
        (("--sampling", "[1]"), "write a JSON object"),
        (("--sampling", '{"model": "x"}'), "give --model"),
        (("--sampling", '{"stream": true}'), "'stream' is not a sampling parameter"),
        (("--system-prompt", "@missing.txt"), "cannot read missing.txt"),
    ],
)
def test_invalid_sampling_options_are_rejected(command, quiz, tmp_path, flags, words):
    done = command("eval", *quiz("a"), *flags, *OUT)
    assert done.status == 2 and words in done.err
    assert not (tmp_path / "out.jsonl").exists()


def test_resume_compares_sampling_and_treats_a_missing_key_as_unset(command, quiz, gym_model, rows, tmp_path):
    run = ("eval", *quiz("a", "b"), "--model", "m", "--model-url", gym_model(lambda body: "Done.").url, *OUT)
    command(*run, "--limit", 1)
    [rollout] = rows()
    del rollout["run"]["setup"]["sampling"], rollout["run"]["setup"]["system_prompt"]
    (tmp_path / "out.jsonl").write_text(json.dumps(rollout) + "\n")
    assert "sampling.temperature was null and is now 0.0" in command(*run, "--temperature", 0).err
    assert 'system_prompt was null and is now "Hi."' in command(*run, "--system-prompt", "Hi.").err
    assert command(*run).json["episodes"] == 2

    (tmp_path / "out.jsonl").unlink()
    command(*run, "--limit", 1, "--temperature", 1)
    assert "sampling.temperature was 1.0 and is now null" in command(*run).err
    assert command(*run, "--sampling", '{"temperature": 1}').json["episodes"] == 2


def test_credential_in_sampling_options_is_not_stored(sent, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "k3y-0123456789abcdefXYZ")
    request = sent({}, "--system-prompt", f"Use {key}.", "--sampling", json.dumps({"user": key}), *OUT)
    assert request["user"] == key and key not in (tmp_path / "out.jsonl").read_text()


def test_plugin_agent_receives_the_sampling_in_its_options():
    assert AgentOptions(sampling='{"top_k": 2}', temperature=1).sampling == {"top_k": 2}
