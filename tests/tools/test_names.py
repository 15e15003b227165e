import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import ConfigurationError
from gym_host.tools.names import RESERVED_NAMES, check_name, check_names, is_well_formed, to_served_name
from helpers.servers import http_host

ALLOWED = string.ascii_letters + string.digits + "_-"


@given(
    st.text(ALLOWED + " ./\né٣", max_size=70) | st.text(ALLOWED, max_size=70) | st.sampled_from(sorted(RESERVED_NAMES))
)
def test_name_is_rejected_only_if_invalid_or_reserved(name):
    if 1 <= len(name) <= 64 and set(name) <= set(ALLOWED) and name not in RESERVED_NAMES:
        assert check_name(name, "plugin 'p'") is None
    else:
        with pytest.raises(ConfigurationError, match="of plugin 'p'"):
            check_name(name, "plugin 'p'")


@pytest.mark.parametrize(
    ("name", "served"),
    [
        ("get-order_2", "get-order_2"),
        ("math.factorial", "math_factorial"),
        ("Get weather/today", "Get_weather_today"),
        ("météo", "meteo_81c47745"),
        ("查询天气", "tool_c1a4643f"),
        ("...", "tool_db582419"),
        ("a" * 65, "a" * 55 + "_a0bda52a"),
    ],
)
def test_served_names_never_change_since_rollouts_hold_them(name, served):
    assert to_served_name(name) == served


@given(st.text(max_size=80) | st.text(ALLOWED + ".", max_size=80))
def test_served_name_is_valid_and_idempotent(name):
    assert is_well_formed(served := to_served_name(name))
    assert to_served_name(served) == served


@given(st.sets(st.text("天气订单é", min_size=1, max_size=3), min_size=2), st.sampled_from(["", "a" * 64]))
def test_non_ascii_names_do_not_collide(names, start):
    assert len({to_served_name(start + name) for name in names}) == len(names)


def test_a_clash_names_the_tool_and_both_owners():
    with pytest.raises(ConfigurationError, match=r"'search' of plugin 'b' clashes .* of plugin 'a'"):
        check_names([("search", "plugin 'a'"), ("search", "plugin 'b'")])


async def test_every_route_starts_with_a_reserved_name():
    async with http_host("probe") as http:
        paths = (await http.get("/v1/openapi.json")).json()["paths"]
        routes = {path.split("/")[1] for path in paths if path != "/{tool}"} | {"ng-rollout", "ui", "docs"}
        of_nemo_gym = {"seed_session", "verify", "close_session", "aggregate_metrics", "reverify_mode"}
        assert routes | of_nemo_gym == RESERVED_NAMES
        assert (await http.get("/redoc")).status_code == 404
