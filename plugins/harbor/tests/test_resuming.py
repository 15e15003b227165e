def test_a_changed_test_script_refuses_the_resume(command, write_task):
    task = write_task()
    arguments = ("eval", "--plugin", "harbor", "--set", f"tasks_dir={task}", "--agent", "reference", "--json")
    arguments += ("-o", task / "out.jsonl")
    assert command(*arguments).json["mean_reward"] == 1
    assert command(*arguments).json["graded"] == 1
    (task / "tests/test.sh").write_text("echo 0 >/logs/verifier/reward.txt\n")
    completed = command(*arguments)
    assert completed.status == 2 and "the files of the task 'task' have changed" in completed.err
