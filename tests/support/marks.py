"""Leaves single cases of a parametrised test out of the default set."""

import pytest


def slow(*values):
    """Returns a case for `parametrize` that is marked as slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(values, *quick):
    """Returns a case for each of `values`, of which only the `quick` ones are in the default set."""
    return [value if value in quick else slow(value) for value in values]
