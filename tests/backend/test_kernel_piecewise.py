"""prelu, clip, rescale, l2_normalize, slice and upsample, on sizes that fill no vector evenly."""

import numpy as np
import pytest
from plain_networks import check_network


def layers_for(width):
    numbers = np.linspace(-2, 3, width).tolist()
    return [
        "prelu",
        {"type": "prelu", "per_feature": False},
        {"type": "activation", "function": "leaky_relu", "slope": -1.5},
        {"type": "clip", "min": -0.25, "max": 0.75},
        {"type": "clip", "min": 0.5},
        {"type": "rescale", "factor": 0.5, "offset": -127.5},
        {"type": "rescale", "factor": numbers, "offset": 2},
        {"type": "rescale", "offset": numbers},
        {"type": "l2_normalize", "epsilon": 0.01},
        {"type": "slice", "start": width // 3, "stop": width - width // 4},
    ]


@pytest.mark.parametrize("width", [1, 3, 17, 70])
def test_kernels_match_numpy(width):
    random = np.random.default_rng(width)
    images, sequences = (random.standard_normal(size, np.float32) for size in ((3, width, 5, 7), (4, 67, width)))
    for number, layer in enumerate(layers_for(width)):
        check_network([layer], images, threads=1 + number % 3)
        check_network([layer], sequences, [67, 1, 30, 2], threads=3 - number % 3)
    for scale in (1, 2, [3, 1], [1, 4]):
        check_network([{"type": "upsample", "scale": scale}], images, threads=2)
