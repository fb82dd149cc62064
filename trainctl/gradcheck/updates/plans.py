"""What Python decides before the program runs: the examples' order, the rates, and each parameter's treatment."""

from collections.abc import Iterator

import numpy as np

from trainctl.core.arrays import Array
from trainctl.gradcheck.updates import start
from trainctl.gradcheck.updates.choice import sampled_updates
from trainctl.gradcheck.updates.findings import Finding, exactly
from trainctl.gradcheck.updates.rules import plain_order, plain_rates, plain_treatment
from trainctl.runs.loop import Machinery

_SURELY_SHUFFLED = 20  # examples, which no two epochs put in the same order by chance
_MOST_ORDERED = 100_000  # examples, over the first epochs whose orders are compared, and over the last


def of_the_run(machinery: Machinery) -> Iterator[Finding]:
    yield from start.wiring(machinery.module.network)
    if not machinery.trainer.updates:
        yield from start.first_weights(machinery.config, machinery.module)
    numbers, train = sampled_updates(machinery), machinery.config.train
    rates = machinery.trainer.scheduled_rates(numbers)
    wanted = plain_rates(machinery.config, numbers, machinery.stepper.windows)
    is_right = np.isclose(rates, wanted, 1e-9, 1e-12 * wanted.max())
    at = is_right.argmin()
    found = exactly("movement", f"the learning rate of update {numbers[at]:,}", is_right.all())
    yield found._replace(cause=f"It is {rates[at]:.9g}, and should be {wanted[at]:.9g}")
    indices = machinery.dataset.splits["train"].indices
    if train.shuffle and len(indices) >= _SURELY_SHUFFLED and not machinery.dataset.buckets:
        count, last = max(1, _MOST_ORDERED // max(len(indices), 1000)), max(train.epochs, 2)
        epochs = {*range(1, min(count, last) + 1), *range(max(last - count, 1), last + 1)}
        orders = {machinery.order(epoch).tobytes() for epoch in epochs} - {indices.tobytes()}
        yield exactly("outputs", "the shuffling of each epoch", len(orders) == len(epochs))


def of_an_epoch(machinery: Machinery, epoch: int, order: Array, is_own_order: bool) -> Iterator[Finding]:
    """Once its `params` apply."""
    config, dataset, module = machinery.config, machinery.dataset, machinery.module
    if is_own_order:
        yield exactly("outputs", "the examples' order", np.array_equal(order, plain_order(config, dataset, epoch)))
    trained = machinery.stepper.compiled().graph.trained
    for name, parameter in module.parameters.items():
        is_frozen = parameter.is_frozen if name in module.network.unreached else name not in trained
        found = (is_frozen, parameter.lr_mult, parameter.wd_mult)
        plain = plain_treatment(config, module.network, name, epoch)
        cause = f"In epoch {epoch} it is {_shown(*found)}, and should be {_shown(*plain)}"
        yield exactly("movement", f"what `params` makes of {name}", found == plain)._replace(cause=cause)


def _shown(is_frozen: bool, lr_mult: float, wd_mult: float) -> str:
    return f"{'frozen' if is_frozen else 'trained'} with lr_mult {lr_mult:g} and wd_mult {wd_mult:g}"
