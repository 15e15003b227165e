import pytest

from gym_host.testing import check_resources_session_contract


@pytest.mark.parametrize("mode", ["a-interact", "c-interact"])
def test_plugin_meets_resources_session_contract(mode):
    check_resources_session_contract(["bird_interact"], settings={"mode": mode})
