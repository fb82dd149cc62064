"""What Python decides before the program runs: the examples' order, the rates, and each parameter's treatment."""

from collections.abc import Iterator

import numpy as np

from trainctl.core.arrays import Array
from trainctl.gradcheck.updates.choice import sampled_updates
from trainctl.gradcheck.updates.findings import Finding, exactly
from trainctl.gradcheck.updates.rules import plain_rates, plain_treatment
from trainctl.runs.loop import Machinery
from trainctl.training.order import epoch_order

_SURELY_SHUFFLED = 20  # examples, which no two epochs put in the same order by chance


def order_of(machinery: Machinery, epoch: int) -> Array:
    config, dataset = machinery.config, machinery.dataset
    return epoch_order(
        dataset.splits["train"], config.seed, epoch, config.train.window, config.train.shuffle, dataset.buckets
    )


def of_the_run(machinery: Machinery) -> Iterator[Finding]:
    numbers, train = sampled_updates(machinery), machinery.config.train
    rates = machinery.trainer.scheduled_rates(numbers)
    is_right = np.isclose(
        rates, plain_rates(machinery.config, numbers, machinery.stepper.windows), 1e-9, 1e-12 * rates.max()
    )
    yield exactly("movement", f"the learning rate of update {numbers[is_right.argmin()]:,}", is_right.all())
    first, second = order_of(machinery, 1), order_of(machinery, 2)
    if not train.shuffle:
        yield exactly(
            "outputs", "the examples' order", np.array_equal(first, machinery.dataset.splits["train"].indices)
        )
    elif len(first) >= _SURELY_SHUFFLED and not machinery.dataset.buckets:
        yield exactly("outputs", "the shuffling of each epoch", not np.array_equal(first, second))


def of_an_epoch(machinery: Machinery, epoch: int, order: Array) -> Iterator[Finding]:
    """Once its `params` apply."""
    indices, module = machinery.dataset.splits["train"].indices, machinery.module
    yield exactly("outputs", "the examples of the epoch's order", np.array_equal(np.sort(order), np.sort(indices)))
    for name, parameter in module.parameters.items():
        wanted = plain_treatment(machinery.config, module.network, name, epoch)
        is_right = (parameter.is_frozen, parameter.lr_mult, parameter.wd_mult) == wanted
        yield exactly("movement", f"what `params` makes of {name}", is_right)
