"""A file without tasks is reported as such, not as a failure to detect the grader."""

import pytest

from gym_host import ConfigurationError, Host


@pytest.mark.parametrize(("name", "content"), [("tasks.csv", "prompt,answer\n"), ("tasks.jsonl", "")])
async def test_file_without_tasks_is_refused(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(ConfigurationError, match="holds no tasks"):
        async with Host(["qa"], tasks=path):
            pass
