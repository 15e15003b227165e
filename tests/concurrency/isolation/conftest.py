from pathlib import Path

import pytest


@pytest.fixture
def unruly():
    return Path(__file__).with_name("unruly.py")


@pytest.fixture
def get_fault_line(unruly):
    """A function that returns the plugin's line number for a fault."""
    lines = unruly.read_text().splitlines()
    return lambda fault: next(number for number, line in enumerate(lines, 1) if f"the line of {fault}" in line)
