"""No key, password, token or handle reaches a rollouts file."""

import random
import string
import uuid
from pathlib import Path

import pytest
from pydantic import SecretStr

from gym_host.testing import serve
from gym_host_eval.redaction.secrets import Secrets, is_secret, strip_passwords

KEY = 'sk-"0123456789abcdé'
PLUGIN = '''
import os
from pydantic import BaseModel, SecretStr
from gym_host import BaseEnvironmentServerWithTools, Grade, TypedToolset, episode_tool, hookimpl

class Shell:
    @episode_tool
    async def env(self) -> dict:
        """Show the variables."""
        return {"key": os.environ["OPENAI_API_KEY"], "user": "postgres"}

class Leaky(BaseEnvironmentServerWithTools):
    name = "leaky"

    class Settings(BaseModel):
        database: str = "postgresql://me:postgres@db/x"
        judge: SecretStr = SecretStr("judge-key-0123456789")

    def tasks(self):
        return [{"task_id": name, "prompt": "Go."} for name in ("talks", "fails")]

    async def run(self, request, cleanup):
        if request.task.task_id == "fails":
            raise RuntimeError(f"{self.settings.database} refused postgres; try http://a/?api_key=hunter2&b=1")
        served = await self.serve_tools(request, TypedToolset(Shell()), cleanup)
        await (await self.seed_agent(request, served, cleanup)).respond()
        return Grade(reward=1, access=served.tool_accesses[0].headers, judge=self.settings.judge.get_secret_value())

    async def solve(self, task, turn):
        return (await turn.call("env")).output["key"]

@hookimpl
def gym_environments():
    return [Leaky]
'''


@pytest.fixture
def leaky(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (tmp_path / "leaky.py").write_text(PLUGIN)
    return tmp_path / "leaky.py"


def test_secrets_that_an_environment_leaks_are_redacted_by_eval_and_replay(command, rows, leaky):
    command("eval", "--plugin", leaky, "--agent", "reference", "-o", "out.jsonl", "--concurrency", 1)
    done = command("replay", "out.jsonl", "--plugin", leaky, "-o", "new.jsonl")
    assert done.status == 0, done.out
    for name in ("out.jsonl", "new.jsonl"):
        talks, fails = rows(name)
        assert "0123456789abcd" not in Path(name).read_text()
        assert talks["tool_calls"][0]["output"] == {"key": "[secret]", "user": "postgres"}
        assert (talks["access"], talks["judge"]) == ({"Authorization": "Bearer [secret]"}, "[secret]")
        assert fails["failure"]["failure_reason"] == (
            "RuntimeError: postgresql://me:[secret]@db/x refused [secret]; try http://a/?api_key=[secret]&b=1"
        )


def test_tokens_and_addresses_of_a_remote_host_are_redacted(command, background, leaky):
    command("eval", "--url", background(serve([leaky], agent="reference")), "-o", "out.jsonl")
    text = Path("out.jsonl").read_text()
    assert "Bearer [secret]" in text
    assert not any(secret in text for secret in ("ghe_", "me:postgres", "hunter2", "0123456789abcd"))


def test_working_directory_is_not_a_secret(monkeypatch):
    monkeypatch.setenv("PWD", "/a/folder/with/a/long/name")
    assert Secrets().redact("/a/folder/with/a/long/name") == "/a/folder/with/a/long/name"


WORDS = "customer_lifetime_value"
RANDOM = "q7Zk2LmX9vTb4NcR8wYd3HsF"
HEX = "9f86d081884c7d659a2feaa0c55ad015"


def build_secrets(monkeypatch, name, value):
    """Build `Secrets` with the value as an environment variable, and then as a setting."""
    with monkeypatch.context() as patch:
        patch.setenv(name, value)
        from_variable = Secrets()
    return from_variable, Secrets([{name.lower(): value}])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, WORDS) for name in ("SORT_KEY", "PARTITION_KEY", "PRIMARY_KEY", "LOOKUP_KEY", "MONKEY", "KEY_COLUMN")),
        ("CACHE_KEY", f"v2-{HEX}"),
        ("PARTITION_KEY", "tenant#4711#2024-01-15"),
        ("DEDUP_KEY", "customerLifetimeValue2024"),
        ("METRIC_KEY", "eval/mean_reward_at_step_1000"),
        ("S3_KEY", "exports/2024/01/orders.parquet"),
        ("LABEL_KEY", "客户终身价值" * 3),
        ("EOS_TOKEN", "<|end_of_sentence|>"),
        ("PAD_TOKEN", "<|finetune_right_pad_id|>"),
        ("STOP_TOKEN", "END_OF_CONVERSATION"),
        ("TOOL_CALL_TOKEN", "<|tool_call_begin|>"),
        ("TOKENIZER", "Qwen/Qwen2.5-7B-Instruct"),
        ("SSH_AUTH_SOCK", "/tmp/ssh-Xk3fQ9aZ1bLm/agent.4711"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/gcp/project-4f9a1c77b2e0.json"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "service-account.json"),
        ("SSH_PRIVATE_KEY", "~/.ssh/id_ed25519_deploy"),
        ("TLS_KEY", "/run/secrets/serverkey"),
        ("HF_TOKEN_PATH", "/srv/cache/huggingface/token"),
        ("GIT_COMMIT", HEX),
    ],
)
def test_non_credential_is_not_redacted(monkeypatch, name, value):
    for secrets in build_secrets(monkeypatch, name, value):
        assert secrets.redact({"said": f"It is {value}."}) == {"said": f"It is {value}."}


@pytest.mark.parametrize(
    "text",
    [
        f"sort_key={WORDS} limit=3",
        f"--partition-key {WORDS}",
        f"--lookup-key='{WORDS}'",
        f"http://db.example/rows?sort_key={WORDS}&n=1",
        f"http://db.example:8080/{WORDS}@2",
        f'{{"sortKey": "{WORDS}"}}',
        f"Keep this secret: {WORDS}",
    ],
)
def test_non_credential_inside_a_value_is_not_redacted(monkeypatch, text):
    for secrets in build_secrets(monkeypatch, "OPTS", text):
        assert secrets.redact([WORDS, text]) == [WORDS, text]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            (name, "correct-horse-battery-staple")
            for name in (
                *("OPENAI_API_KEY", "AZURE_OPENAI_KEY", "HF_TOKEN", "GITHUB_TOKEN", "MY_SERVICE_TOKEN", "PGPASSWORD"),
                "DB_PASS",
                *("GYM_HOST_API_KEY", "GYM_HOST_AGENT_KEY", "GYM_HOST_SECRET", "LITELLM_MASTER_KEY", "MYSQL_PWD"),
            )
        ),
        *((name, RANDOM) for name in ("COSMOS_PRIMARY_KEY", "MISTRALKEY", "API_KEY_2", "IMAGE_TOKEN", "REGISTRY_AUTH")),
        ("AWS_SECRET_ACCESS_KEY", f"/{RANDOM}/K7MDENG/bPxRfi"),
        ("STRIPE_KEY", f"sk_live_{RANDOM}"),
        ("STRIPE_KEY", "sk_live_some_plain_words_here"),
        ("SEARCH_KEY", HEX),
        ("SERVICE_KEY", "my-very-secret-value"),
        ("DB_PASSWORD", "/looks/like/a/long/path"),
        ("ANY_NAME", f"sk-proj-{RANDOM}"),
        ("CACHE_KEY", f"ghp_{RANDOM}"),
    ],
)
def test_credential_is_redacted(monkeypatch, name, value):
    for secrets in build_secrets(monkeypatch, name, value):
        assert secrets.redact({"said": f"It is {value}."}) == {"said": "It is [secret]."}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("DATABASE_URL", f"postgresql://me:{RANDOM}@db/x"),
        ("CACHES", f"redis://:{RANDOM}@one,redis://:other@two"),
        ("REMOTE", f"https://{RANDOM}@git.example/x"),
        ("HTTPS_PROXY", f"me:{RANDOM}@proxy.example:3128"),
        ("MODEL_URL", f"https://model.example/v1?api-version=1&key={RANDOM}"),
        ("BLOB", f"https://blob.example/x?sv=1&sig={RANDOM}&se=2"),
        ("DSN", f"host=db password={RANDOM} user=me"),
        ("OPTS", f"sort_key={WORDS},api_key={RANDOM},n=1"),
        ("OPTS", f"--verbose --stripe-key {RANDOM}"),
        ("OPTS", f"--url=http://a.example/?access_token={RANDOM}"),
        ("HEADERS", f'{{"X-Api-Key": "{RANDOM}"}}'),
        ("HEADERS", f"Authorization: Bearer {RANDOM}"),
        ("OPENAI_API_KEYS", f"{HEX},{RANDOM}"),
    ],
)
def test_credential_inside_a_value_is_redacted(monkeypatch, name, text):
    for secrets in build_secrets(monkeypatch, name, text):
        assert secrets.redact([RANDOM, WORDS]) == ["[secret]", WORDS]


def test_short_password_is_redacted_only_in_its_url():
    address = "postgresql://me:postgres@db/x"
    assert Secrets([address]).redact([address, "postgres"]) == ["postgresql://me:[secret]@db/x", "postgres"]


def test_secret_string_is_redacted_under_any_name():
    assert Secrets([{"sort_key": SecretStr(WORDS)}]).redact(WORDS) == "[secret]"


def test_random_keys_are_redacted_under_an_ambiguous_name():
    generator = random.Random(0)
    lower, letters, digits = string.ascii_lowercase, string.ascii_letters, string.digits
    alphabets = (letters + digits, letters + digits + "+/", letters + digits + "-_", letters, lower, digits, "0a1b2c3d")
    keys = ["".join(generator.choices(each, k=size)) for each in alphabets for size in (16, 24, 40) for _ in range(30)]
    keys += [str(uuid.UUID(int=generator.getrandbits(128))) for _ in range(100)]
    assert set(Secrets([{"vendor_key": keys}]).redact(keys)) == {"[secret]"}


def test_an_answer_that_equals_a_sort_key_replays_to_its_reward(command, rows, monkeypatch):
    monkeypatch.setenv("SORT_KEY", WORDS)
    Path("tasks.jsonl").write_text(f'{{"prompt": "Which column?", "expected_answer": "{WORDS}"}}\n')
    command("eval", "--plugin", "probe", "--tasks", "tasks.jsonl", "--agent", "reference", "-o", "out.jsonl")
    assert command("replay", "out.jsonl", "--plugin", "probe", "-o", "new.jsonl").status == 0
    assert [row["reward"] for name in ("out.jsonl", "new.jsonl") for row in rows(name)] == [1, 1]
    assert "[secret]" not in Path("out.jsonl").read_text()


def test_secret_rules_for_setup_digests_are_stable():
    names = ("key", "api_key", "model_token", "credentials", "sort_key", "stripe_key", "github_token")
    assert [name for name in names if is_secret(name, "x")] == list(names[:4])
    assert strip_passwords("pg://me:pw@db?sort_key=a&n=1 --token b") == "pg://me@db?sort_key=&n=1 --token "
