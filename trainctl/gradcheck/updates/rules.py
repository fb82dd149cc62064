"""The optimizers as the manual gives them, in float64, written apart from the formulas that kernels are made of."""

from typing import Any

import numpy as np

from trainctl.core.arrays import Array


def plain_rule(
    name: str, settings: Any, w: Array, g: Array, state: tuple[Array, Array], lr: float, decay: float, t: int
) -> tuple[Array, Array, Array]:
    """The new weights and the two states. `g` is the clipped mean gradient, and `t` counts this update too."""
    d, (first, second) = g + decay * w, state
    if name in ("sgd", "nag"):
        first = settings.momentum * first - lr * d
        return w + (first if name == "sgd" else settings.momentum * first - lr * d), first, second
    if name in ("adam", "adamw"):
        w, d = (w, d) if name == "adam" else (w - lr * decay * w, g)
        beta1, beta2 = settings.beta1, settings.beta2
        first, second = beta1 * first + (1 - beta1) * d, beta2 * second + (1 - beta2) * d**2
        rate = lr * np.sqrt(1 - beta2**t) / (1 - beta1**t)
        return w - rate * first / (np.sqrt(second) + settings.epsilon), first, second
    if name == "adagrad":
        first = first + g**2
        return w - lr * (g / np.sqrt(first + settings.epsilon) + decay * w), first, second
    rho, epsilon = settings.rho, settings.epsilon
    if name == "rmsprop":
        first = rho * first + (1 - rho) * d**2
        return w - lr * d / np.sqrt(first + epsilon), first, second
    assert name == "adadelta", f"The optimizer {name} needs a plain rule."
    first = rho * first + (1 - rho) * g**2
    u = g * np.sqrt(second + epsilon) / np.sqrt(first + epsilon)
    return w - lr * (u + decay * w), first, rho * second + (1 - rho) * u**2
