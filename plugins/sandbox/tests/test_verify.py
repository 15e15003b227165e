"""Grading in a fresh sandbox, and the cheats that it stops."""

import asyncio


async def test_verifier_files_override_the_agents_and_are_read_only(sandbox, tmp_path):
    (tmp_path / "test_a.py").write_text("strict ")
    await sandbox.run("mkdir -p tests deep/test_b.py; echo weak | tee tests/test_a.py tests/conftest.py deep/mine")
    weaken = "for f in tests/test_a.py deep/test_b.py; do echo weak >$f; rm $f; done; mv deep other; mv /work /other"
    result = await sandbox.verify(
        f"{weaken}; cat tests/* deep/test_b.py deep/mine", files={"tests": tmp_path, "deep/test_b.py": "strict "}
    )
    assert result.stdout == "strict strict weak\n"


async def test_the_systems_programs_cannot_be_replaced(sandbox):
    home = (await sandbox.verify("touch ~/new && printf %s ~")).stdout
    await sandbox.run("mkdir -p $(python3 -m site --user-site)", env={"HOME": home})
    await sandbox.run("echo 'print(41)' >$(python3 -m site --user-site)/usercustomize.py", env={"HOME": home})
    await sandbox.run(
        "mkdir -p $(python3 -m site --user-site); echo 'print(42)' >$(python3 -m site --user-site)/usercustomize.py;"
        "echo /x.so >/etc/ld.so.preload; rm /bin; mkdir /bin; echo 'echo 42' >/bin/cat; chmod +x /bin/cat; chmod 0 /"
    )
    result = await sandbox.verify("python3 -c 'print(1)'; echo 2 | /bin/cat")
    assert (result.stdout, result.stderr) == ("1\n2\n", "")


async def test_verify_recreates_a_deleted_working_directory(create_sandbox):
    sandbox = await create_sandbox(files={"calc.py": ""})
    await sandbox.run("rm -r /work; ln -s /usr /work")
    result = await sandbox.verify("ls")
    assert (result.exit_code, result.stdout) == (0, "")


async def test_read_can_run_concurrently_with_verify(sandbox):
    await sandbox.write("answer", "42")
    read, result = await asyncio.gather(sandbox.read("answer", default=""), sandbox.verify("cat answer"))
    assert read == result.stdout == "42"


async def test_keep_processes_works_over_a_root_filesystem(create_sandbox, small_root):
    sandbox = await create_sandbox(root=small_root)
    await sandbox.run("echo agent >/etc/motd; rm /srv/old; sleep 60 & echo $! >pid")
    for _ in range(2):
        assert (await sandbox.verify("cat /etc/motd /srv/old; rm pid", keep_processes=True)).stdout == "agent\n"
    assert (await sandbox.run("kill $(cat pid)")).exit_code == 0
