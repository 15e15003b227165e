import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from gym_host import Host, environment
from gym_host.testing import ScriptedModel, check_plugin, check_resources_session_contract
from gym_host_sandbox import open_sandbox
from gym_host_sandbox.bubblewrap.layer import resolve
from gym_host_sandbox.tools import _skip_lines

BROKEN = "import sys\nprint(int(sys.argv[1]) - int(sys.argv[2]))\n"


@environment(tasks=[{"prompt": "calc.py should add its two arguments. Fix it."}])
async def calc(episode):
    """Fix a program."""
    sandbox = await open_sandbox(episode.cleanup, files={"calc.py": BROKEN})
    agent = await episode.agent(tools=sandbox.tools(), sandbox=sandbox)
    await agent.respond()
    result = await sandbox.verify("python3 calc.py 17 25")
    return result.stdout.strip() == "42"


@calc.solution
async def solve(task, turn):
    await turn.call("edit_file", {"path": "calc.py", "old_text": " - ", "new_text": " + "})


def test_model_can_fix_the_program_after_invalid_tool_calls(gym_play):
    call = ScriptedModel.call
    script = [
        call("bash", '{"command": "cat calc.py'),
        call("bash", {"cmd": "ls"}),
        call("bash", {"command": "vim calc.py </dev/tty; read line; exit 1"}),
        call("edit_file", {"path": "calc.py", "old_text": "int(", "new_text": "float("}),
        call("edit_file", {"path": "/work/calc.py", "old_text": ") - ", "new_text": ") + "}),
        "Fixed.",
    ]
    result = gym_play([calc], script)
    assert result.reward == 1 and [each["is_error"] for each in result.tool_calls] == [True, True, False, True, False]
    assert gym_play([calc], ["Fixed."]).reward == 0


@pytest.mark.slow
def test_the_environment_passes_every_check():
    assert "warn" not in check_plugin([calc])


def test_plugin_satisfies_the_resources_session_contract():
    check_resources_session_contract(["example_counter", "sandbox"])


async def test_plugin_adds_sandbox_tools_to_another_environment():
    tasks, settings = [{"prompt": "What is 6 times 7?", "answer": 42}], {"command_timeout": 1, "disk": "1MiB"}
    async with Host(["qa", "sandbox"], tasks=tasks, settings=settings) as host:
        episode, other = await host.open_episode(), await host.open_episode()
        assert [tool["name"] for tool in episode.tools] == ["bash", "read_file", "write_file", "edit_file"]
        product = (await episode.call("bash", {"command": "echo $((6 * 7)) | tee product"})).text
        assert (await other.call("bash", {"command": "ls; sleep 9"})).text == "[killed after 1 seconds]"
        assert (await episode.turn(product)).result.reward == 1


async def test_shell_state_survives_exit_exec_timeout_and_syntax_errors(sandbox):
    bash, *_ = sandbox.tools(timeout=1)
    await bash(
        "mkdir 'a b'; cd 'a b'; n=$'1\\n\\xff'; export E=2; l=(3 4); f() { echo 5; }; alias g='echo 6'; unset USER"
    )
    for command, output in {
        "exit 3": "[exit code 3]",
        "set -e; false; echo no": "[exit code 1]",
        "exec echo bye": "bye\n",
        "cat; echo no input": "no input\n",
        "printf a; printf b >&2; printf c >/dev/stdout; false": "abc\n[exit code 1]",
        "cd /; echo so far; while :; do :; done": "so far\n[killed after 1 seconds]",
        "exec >&- 2>&-; echo lost; true": "[no output]",
        "(exit 4); echo $? $(exit 5)": "4\n",
        "kill -9 $$": "[exit code 137]",
    }.items():
        assert (await bash(command)).output == output
    assert "unexpected EOF" in (await bash("echo 'open")).output
    state = await bash('pwd; printf %q "$n"; printenv E; echo ${l[1]} $USER; f; g')
    assert state.output == "/work/a b\n$'1\\n\\377'2\n4\n5\n6\n"
    await sandbox.verify("true")
    await sandbox.run("rmdir 'a b'")
    assert (await bash("pwd; echo $E")).output == "/work\n2\n"


@pytest.mark.parametrize(
    "command",
    [
        "; ".join(f"{name}() {{ /bin/echo {name}; }}" for name in ("eval", "trap", "set", "declare", "unset", "umask")),
        "set -euo pipefail; trap 'echo failed' ERR",
        "command_not_found_handle() { echo missing; }",
        "readonly IFS=a PATH=/none",
    ],
)
async def test_user_functions_traps_and_options_do_not_break_state_saving(sandbox, command):
    bash, *_ = sandbox.tools()
    assert (await bash(f"pushd /tmp >/dev/null; pushd /usr >/dev/null; a=1; {command}")).output == "[no output]"
    assert (await bash("b=2; popd")).output == "/tmp /work\n"
    assert (await bash("echo $a $b; dirs")).output == "1 2\n/tmp /work\n"


async def test_oversized_shell_state_is_reported_and_discarded(sandbox):
    bash, *_ = sandbox.tools()
    assert "over 1 MiB" in (await bash("cd /tmp; big=$(seq 200000)")).output
    assert (await bash("pwd")).output == "/work\n"


async def test_a_server_in_the_background_outlives_its_command(sandbox):
    bash, *_ = sandbox.tools()
    await bash("sleep 60 & server=$!")
    assert (await bash("kill $server && echo ended")).output == "ended\n"


async def test_long_tool_output_is_truncated_in_the_middle_with_a_notice(sandbox):
    bash, read_file, *_ = sandbox.tools()
    output = (await bash("seq 100000 | tee numbers")).output
    assert output.startswith("1\n2\n") and output.endswith("\n100000\n") and len(output) < 16_100
    assert "\n[... 572895 bytes of output were cut here ...]\n" in output
    assert (await read_file("numbers")).output == output
    assert (await read_file("numbers", 50_000, 2)).output == "50000\n50001\n"
    assert (await read_file("numbers", 100_001)).output == "[the file has no line 100001]"


async def test_edit_file_replaces_one_match_and_preserves_other_bytes(create_sandbox):
    sandbox = await create_sandbox(files={"odd": b"\xef\xbb\xbfcaf\xe9\r\nold\r\nline\r\n", "twice": "aaa"})
    _, read_file, write_file, edit_file = sandbox.tools()
    assert not (await edit_file("odd", "old\nline", "new\nlines")).is_error
    assert await sandbox.read_bytes("odd") == b"\xef\xbb\xbfcaf\xe9\r\nnew\r\nlines\r\n"
    for result, message in [
        (await edit_file("twice", "aa", "b"), "more than once"),
        (await edit_file("twice", "b", "c"), "is not in twice"),
        (await edit_file("none", "a", "b"), "Cannot read none: No such file or directory."),
        (await read_file("."), "Is a directory"),
        (await write_file("/etc/passwd", ""), "Cannot write /etc/passwd: Read-only file system."),
    ]:
        assert result.is_error and message in result.output
    await write_file("new/empty", "")
    assert (await read_file("new/empty")).output == "[the file is empty]" and await sandbox.read("twice") == "aaa"


async def test_edit_file_preserves_the_mode_and_restores_the_file_on_a_full_disk(create_sandbox):
    text = "#!/bin/sh\n" + "x" * 4080 + "old"
    sandbox = await create_sandbox(disk="1MiB", files={"a": text})
    edit_file = sandbox.tools()[3]
    await sandbox.run("chmod 644 a; head -c 2M /dev/zero >big")
    assert "No space left" in (await edit_file("a", "old", "new" * 9)).output and await sandbox.read("a") == text
    assert not (await edit_file("a", "old", "new")).is_error
    assert (await sandbox.run("stat -c %a a")).stdout == "644\n"


async def test_file_tools_expand_tilde_to_the_home_directory(sandbox):
    bash, read_file, write_file, edit_file = sandbox.tools()
    await write_file("~/a", "old")
    await edit_file("~/a", "old", "new")
    assert (await read_file("~/a")).output == (await bash("cat ~/a; ls")).output == "new"


async def test_tar_extracts_files_owned_by_another_user(sandbox):
    assert (await sandbox.tools()[0]("touch a; tar cf a.tar --owner=5 a && tar xf a.tar")).output == "[no output]"


@seed(1)
@settings(max_examples=100, database=None, deadline=None)
@given(st.lists(st.sampled_from([b"\n", b"a\n", b"b" * 3000, b"\n" * 3000]), max_size=8), st.integers(0, 7000))
def test_skip_lines_agrees_with_splitlines(chunks, lines):
    data = b"".join(chunks)
    assert _skip_lines(data, 0, lines) == len(b"".join(data.splitlines(keepends=True)[:lines]))


@seed(1)
@settings(max_examples=100, database=None, deadline=None)
@given(st.lists(st.sampled_from(["..", ".", "", "bin", "data", "usr", "x"]), max_size=8))
def test_a_path_is_resolved_within_its_root(small_root, parts):
    resolved = resolve(small_root, "/" + "/".join(parts))
    host_path = small_root / resolved.relative_to("/")
    assert ".." not in resolved.parts and host_path.resolve() == host_path
