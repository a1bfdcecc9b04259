import jax.numpy as jnp
import numpy as np
import pytest

from jkernels.testing import validate


@pytest.mark.parametrize(
    ("actual", "expected", "is_valid"),
    [
        (1000.5, 1000, True),
        (0.0015, 0.001, True),
        (1.002, 1, False),
        (0.0009, 0, True),
        (0.0011, 0, False),
        (np.nan, 1, False),
        (1, np.nan, False),
        (np.nan, np.nan, True),
        (np.inf, np.inf, True),
        (1, np.inf, False),
        (-np.inf, np.inf, False),
        (1 + 0.01j, 1, False),
        (np.uint8(1), np.uint8(2), False),
        (jnp.bfloat16.dtype.type(3), 3, True),
        (np.ones((2, 1)), np.ones(2), False),
        ((1, None), (1, None), True),
        ((1, None), (1, 0), False),
        ((1, 2), (1, 2, 3), False),
    ],
)
def test_the_rule(actual, expected, is_valid):
    report = validate(actual, expected)
    assert bool(report) is is_valid
    assert str(report).splitlines()[-1] == ("VALID" if is_valid else "INVALID")


def test_tolerances():
    assert validate([1.05], [1], rtol=0.1)
    assert not validate([2**60 + 1], [2**60], atol=0, rtol=0)
    with pytest.raises(ValueError, match="atol must be 0 or more"):
        validate(1, 1, atol=-1)


def test_the_report_lists_ten_and_counts_the_rest():
    expected = np.arange(20.0).reshape(4, 5)
    report = validate(np.where(expected < 7, expected, -0.5), expected)
    lines = str(report).splitlines()
    assert lines[0] == "[1, 2]: expected 7, actual -0.5"
    assert lines[9:] == ["[3, 1]: expected 16, actual -0.5", "... and 3 more", "INVALID"]
    assert report.wrong == 13
