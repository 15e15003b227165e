from gym_host.testing import check_resources_session_contract


def test_resources_session_contract_with_openenv_plugin():
    check_resources_session_contract(["openenv", "probe"])
