import json

import pytest
from hypothesis import given

from gym_host.serialization import decode, encode
from helpers.strategies import json_values


@given(json_values())
def test_value_round_trips_and_matches_the_standard_library(value):
    assert decode(encode(value)) == json.loads(encode(value)) == decode(json.dumps(value).encode()) == value


@pytest.mark.parametrize("limit", [3, 200])
@pytest.mark.parametrize("core", [b"", b"1"])
def test_nesting_is_allowed_up_to_the_limit_exactly(limit, core):
    assert isinstance(decode(b"[" * limit + core + b"]" * limit, limit), list)
    with pytest.raises(ValueError, match=f"deeper than {limit}"):
        decode(b"[" * (limit + 1) + core + b"]" * (limit + 1), limit)


def test_nan_and_infinity_are_allowed_inside_strings():
    assert encode(["NaN", "-Infinity"]) == b'["NaN","-Infinity"]'


@pytest.mark.parametrize("number", ["1e309", "-1.5E+400", "1e0999", "9" * 250 + "e99", "9" * 400 + ".0"])
def test_a_number_that_would_be_infinite_is_refused_and_its_text_is_not(number):
    with pytest.raises(ValueError):
        decode(f'{{"padding": "{"x" * 300}", "n": [{number}]}}'.encode())
    assert decode(f'["{number}", 1e308]'.encode()) == [number, 1e308]
