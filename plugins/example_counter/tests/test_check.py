from gym_host.testing import check_plugin


def test_the_plugin_passes_every_check():
    assert {line.split()[0] for line in check_plugin(["example_counter"]).splitlines()} == {"ok"}
