from gym_host.testing import check_resources_session_contract


def test_resources_session_contract():
    check_resources_session_contract(["reasoning_gym"], settings={"datasets": "chain_sum", "size": 2})
