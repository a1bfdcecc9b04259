"""Two real processes, joined by `jax.distributed` on localhost."""

import numpy as np
import pytest

from examples import train_data_parallel
from tests.core.test_sharding import count

pytestmark = pytest.mark.host


def test_two_processes_train_as_one_does():
    (alone, _), (together, text) = (train_data_parallel.launch(n, steps=8) for n in (1, 2))
    np.testing.assert_allclose(together, alone, rtol=1e-5)
    assert together[-1] < together[0]
    assert text.count('custom_call_target="jkernels_backward') == 3
    assert (count(text, "all-gather"), count(text, "all-reduce")) == (0, 1)
