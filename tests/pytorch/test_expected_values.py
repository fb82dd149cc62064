"""The stored expected.npz files are what PyTorch gives."""

from pathlib import Path

import numpy as np
import pytest
from make_cases import expected_of


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("conformance/cases/*/expected.npz")), ids=lambda p: p.parent.name
)
def test_pytorch_gives_the_stored_values(path):
    stored = dict(np.load(path))
    remade = expected_of(path.parent, explain="gradient" in stored)
    assert remade.keys() == stored.keys()
    for key, values in stored.items():
        assert remade[key].shape == values.shape, key
        np.testing.assert_allclose(remade[key], values, rtol=0, atol=1e-7 * np.abs(values).max(initial=0), err_msg=key)
