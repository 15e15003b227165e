"""Hypothesis strategies."""

from hypothesis import strategies as st


def json_values(keys=None, text=None):
    """Return a strategy for any JSON value."""
    keys, text = (st.text(max_size=8) if strategy is None else strategy for strategy in (keys, text))
    leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4), max_leaves=10
    )
