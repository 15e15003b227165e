"""Fast deep copies of nested data."""

import pickle


def deep_copy[T](value: T) -> T:
    """Copy `value` through pickle, which is several times as fast as `copy.deepcopy`."""
    copied: T = pickle.loads(pickle.dumps(value))
    return copied
