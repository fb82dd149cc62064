"""The optimizers' settings. In the rules, g is the clipped mean gradient, λ the weight decay, and d = g + λw."""

from typing import Any

from trainctl.core.settings.base import Choice, Fraction, NonNegative, Positive
from trainctl.core.settings.convert import convert
from trainctl.training.schedules import Schedule


class Optimizer(Choice, frozen=True, kw_only=True):
    """The update rule, and what happens to the gradient before it."""

    learning_rate: NonNegative = 0.01
    wd: NonNegative = 0.0
    rescale_grad: float = 1.0
    clip_global_norm: Positive | None = None
    clip_gradient: Positive | None = None
    lr_scheduler: Schedule | None = None
    lazy_update: bool = True


class SGD(Optimizer, tag="sgd", frozen=True, kw_only=True):
    """m = μm − lr·d; w += m"""

    momentum: Fraction = 0.0


class NAG(Optimizer, tag="nag", frozen=True, kw_only=True):
    """Nesterov momentum: m = μm − lr·d; w += μm − lr·d"""

    momentum: Fraction = 0.9


class Adam(Optimizer, tag="adam", frozen=True, kw_only=True):
    """m = β₁m + (1−β₁)d; v = β₂v + (1−β₂)d²; w −= lr·√(1−β₂ᵗ)/(1−β₁ᵗ)·m/(√v + ε)"""

    learning_rate: NonNegative = 0.001
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Positive = 1e-8


class AdamW(Optimizer, tag="adamw", frozen=True, kw_only=True):
    """w −= lr·λ·w, then adam with g in place of d"""

    learning_rate: NonNegative = 0.001
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Positive = 1e-8


class Adagrad(Optimizer, tag="adagrad", frozen=True, kw_only=True):
    """h += g²; w −= lr·(g/√(h + ε) + λw)"""

    epsilon: Positive = 1e-7


class RMSProp(Optimizer, tag="rmsprop", frozen=True, kw_only=True):
    """n = ρn + (1−ρ)d²; w −= lr·d/√(n + ε)"""

    learning_rate: NonNegative = 0.001
    rho: Fraction = 0.9
    epsilon: Positive = 1e-8


class Adadelta(Optimizer, tag="adadelta", frozen=True, kw_only=True):
    """a = ρa + (1−ρ)g²; u = g·√(b + ε)/√(a + ε); b = ρb + (1−ρ)u²; w −= lr·(u + λw)"""

    learning_rate: NonNegative = 1.0
    rho: Fraction = 0.9
    epsilon: Positive = 1e-5


def create_optimizer(name: str, **settings: Any) -> Optimizer:
    """An optimizer instance, such as `create_optimizer("sgd", learning_rate=0.1)`, checked as a config's is."""
    optimizer: Optimizer = convert({**settings, "type": name}, Optimizer, ("optimizer",))
    return optimizer
