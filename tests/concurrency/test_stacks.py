import gym_host
import gym_host_mcp
from gym_host.concurrency.stacks import find_plugin_line


def test_frames_of_builtin_packages_are_not_attributed_to_a_plugin():
    core, builtin = (gym_host.__file__, 1), (gym_host_mcp.__file__, 2)
    assert find_plugin_line([builtin, core]) is None
    assert find_plugin_line([builtin, ("/srv/quiz.py", 12), builtin, core]) == "/srv/quiz.py, line 12"
