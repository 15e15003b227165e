"""`eval --url` converts the cells of a table as a local run does."""

from gym_host import Task, environment, evaluate


class ChoiceTask(Task):
    choices: str | list[str] = ""
    points: int = 1


@environment(task_type=ChoiceTask)
async def count_choices(episode):
    await (await episode.agent()).respond()
    return len(episode.task.choices) + episode.task.points


count_choices.solution(lambda task, turn: "Done.")


def test_remote_host_converts_table_cells(gym_serve, tmp_path):
    (path := tmp_path / "t.tsv").write_text('prompt\tChoices\tpoints\nHi\t["a", "b"]\t\n')
    url = gym_serve([count_choices], agent="reference")

    assert evaluate(url=url, tasks=path, progress=False).summary["mean_reward"] == 3
