import asyncio

import pytest

from gym_host import ConfigurationError, EpisodeError


async def test_image_supplies_variables_user_workdir_and_entrypoint(create_container, write_context):
    context = write_context(
        "COPY start.sh /start.sh",
        "ENV GREETING=hello PATH=/opt/bin:/usr/bin",
        "USER agent",
        "WORKDIR /home/agent",
        'ENTRYPOINT ["bash", "/start.sh"]',
        files={"start.sh": 'echo "$(id -un) $*" >/tmp/started; exec "$@"'},
    )
    sandbox = await create_container(build=context, workdir=None)
    result = await sandbox.run(
        "until [ -s /tmp/started ]; do sleep 0.05; done; echo $GREETING $PATH $HOME $PWD; id -un; cat /tmp/started"
    )
    assert result.stdout == "hello /opt/bin:/usr/bin /home/agent /home/agent\nagent\nagent sh -c sleep infinity\n"
    assert (await sandbox.verify("echo $GREETING $HOME; id -un", user="root")).stdout == "hello /root\nroot\n"


async def test_concurrent_sandboxes_share_one_build_until_the_context_changes(create_container, write_context):
    files = {"a.txt": "a", "logs/b.log": "b", "logs/keep.log": "c", ".dockerignore": "# logs\n**/*.log\n!logs/keep.log"}
    context = write_context("COPY . /context", "RUN od -N8 -An -tx8 /dev/urandom >/build-id", files=files)

    async def describe_image():
        sandbox = await create_container(build=context)
        return (await sandbox.run("cat /build-id /context/a.txt; ls /context/logs")).stdout

    (description,) = set(await asyncio.gather(*(describe_image() for _ in range(3))))
    assert description.endswith("\nakeep.log\n")
    (context / "logs/b.log").write_text("ignored")
    assert await describe_image() == description
    (context / "a.txt").write_text("b")
    assert (await describe_image()).endswith("\nbkeep.log\n")


async def test_failed_build_reports_its_output(create_container, write_context):
    sandbox = await create_container(build=write_context("RUN echo no-such-$((6 * 7)); exit 3"))
    with pytest.raises(EpisodeError, match=r"(?s)Cannot build the image.*no-such-42") as error:
        await sandbox.run("true")
    assert (error.value.kind, error.value.terminal) == ("image_error", True)


async def test_context_needs_a_dockerfile(create_container, tmp_path):
    with pytest.raises(EpisodeError, match="has no Dockerfile"):
        await (await create_container(build=tmp_path)).run("true")


async def test_image_needs_bash(create_container, podman):
    podman.import_image("localhost/no-bash", ["sh", "cat"])
    with pytest.raises(EpisodeError, match="localhost/no-bash must have bash") as error:
        await (await create_container(image="localhost/no-bash")).run("true")
    assert error.value.terminal


async def test_user_must_exist(create_container):
    with pytest.raises(EpisodeError, match="has no user 'nobody-else'"):
        await (await create_container(user="nobody-else")).run("true")


@pytest.mark.parametrize("options", [{"image": None}, {"root": "/usr"}])
async def test_options_must_name_an_image(create_container, options):
    with pytest.raises(ConfigurationError, match="image= or build="):
        await create_container(**options)


async def test_volume_of_the_image_is_graded(create_container, write_context):
    sandbox = await create_container(build=write_context("RUN mkdir /data; touch /data/old", "VOLUME /data"))
    await sandbox.run("echo 42 >/data/answer; chown agent /data/answer; rm /data/old")
    assert (await sandbox.verify("cat /data/answer; stat -c %U /data/*")).stdout == "42\nagent\n"
