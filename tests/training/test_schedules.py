import numpy as np
import pytest

from trainctl.core.errors import ConfigError
from trainctl.core.settings.convert import convert
from trainctl.training.schedules import Schedule


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("constant", [1, 1, 1, 1, 1, 1]),
        ({"type": "constant", "warmup_updates": 4, "warmup_begin_lr": 0.2}, [0.4, 0.6, 0.8, 1, 1, 1]),
        ({"type": "factor", "every": 2, "factor": 0.5, "stop_factor_lr": 0.3}, [1, 1, 0.5, 0.5, 0.3, 0.3]),
        ({"type": "multi_factor", "milestones": [4, 1], "factor": 0.1}, [1, 0.1, 0.1, 0.1, 0.01, 0.01]),
        ("poly", [9 / 16, 4 / 16, 1 / 16, 0, 0, 0]),
        ({"type": "poly", "power": 1, "final_lr": 0.5, "total_updates": 5}, [0.9, 0.8, 0.7, 0.6, 0.5, 0.5]),
        ({"type": "cosine", "warmup_updates": 2, "total_updates": 5}, [0.5, 1, 0.75, 0.25, 0, 0]),
        ({"type": "cosine", "warmup_updates": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
    ],
)
def test_rates_of_the_first_updates(settings, expected):
    rates = convert(settings, Schedule).rates(1.0, np.arange(1, 7), default_total=4)
    np.testing.assert_allclose(rates, expected, atol=1e-15)


def test_a_decay_needs_its_length():
    with pytest.raises(ConfigError, match="needs total_updates"):
        convert("cosine", Schedule).rates(1.0, np.arange(1, 3), None)
