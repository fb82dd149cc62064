"""The optimizers. Each is its settings, the names of its state, and its rule, from which its kernel is compiled.

In the descriptions, g is the clipped mean gradient, λ the weight decay, and d = g + λw.
"""

from typing import Any, ClassVar, NamedTuple, TypeAlias

from msgspec.structs import replace

from trainctl.core.settings.base import Choice, Fraction, NonNegative, Positive
from trainctl.core.settings.convert import convert
from trainctl.ir import formula
from trainctl.ir.formula import Formula, UpdateRule
from trainctl.training.schedules import Schedule

Numbers: TypeAlias = Any  # a rule is plain arithmetic, so it works on NumPy arrays as it does on formulas
State: TypeAlias = tuple[Numbers, ...]


class Step(NamedTuple):
    lr: Numbers  # scheduled, and times the parameter's lr_mult
    decay: Numbers  # λ
    t: Numbers  # the parameter's own count of updates, from 1


class Optimizer(Choice, frozen=True, kw_only=True):
    """The update rule, and what happens to the gradient before it."""

    learning_rate: NonNegative = 0.01
    wd: NonNegative = 0.0
    rescale_grad: float = 1.0
    clip_global_norm: Positive | None = None
    clip_gradient: Positive | None = None
    lr_scheduler: Schedule | None = None
    lazy_update: bool = True

    state_names: ClassVar[tuple[str, ...]]  # at most two; checkpoints use them
    state_is_optional: ClassVar[bool] = False  # a run that stored none may go on with it

    @property
    def stored_states(self) -> tuple[str, ...]:
        """Those that these settings need. The rule sees zeros for the others."""
        return self.state_names

    def rule(self, w: Numbers, g: Numbers, state: State, step: Step) -> tuple[Numbers, State]:
        """The new weight and state, which starts at zero. It may use + − × / and `** 0.5`, and powers of settings."""
        raise NotImplementedError

    def recorded_rule(self) -> tuple[UpdateRule, tuple[float, ...]]:
        """The rule with names in place of its own settings, so that one kernel serves all; and their values."""
        own = [name for name in self.__struct_fields__ if name not in Optimizer.__struct_fields__]
        names, count = {name: Formula(f"self.{name}") for name in own}, len(self.state_names)
        w, g, *states = formula.PER_ELEMENT
        w, state = replace(self, **names).rule(w, g, tuple(states[:count]), Step(*formula.PER_PARAMETER))
        rule = UpdateRule((w, *state, *states[count:]), tuple(names.values()))
        return rule, tuple(getattr(self, name) for name in own)


class _WithMomentum(Optimizer, frozen=True, kw_only=True):
    momentum: Fraction = 0.0

    state_names: ClassVar[tuple[str, ...]] = ("momentum",)
    state_is_optional: ClassVar[bool] = True

    @property
    def stored_states(self) -> tuple[str, ...]:
        return self.state_names if self.momentum else ()


class SGD(_WithMomentum, tag="sgd", frozen=True, kw_only=True):
    """Stochastic gradient descent, with optional momentum.

    m = μm − lr·d; w += m
    """

    def rule(self, w: Numbers, g: Numbers, state: State, step: Step) -> tuple[Numbers, State]:
        m = self.momentum * state[0] - step.lr * (g + step.decay * w)
        return w + m, (m,)


class NAG(_WithMomentum, tag="nag", frozen=True, kw_only=True):
    """SGD with Nesterov momentum.

    m = μm − lr·d; w += μm − lr·d
    """

    momentum: Fraction = 0.9

    def rule(self, w: Numbers, g: Numbers, state: State, step: Step) -> tuple[Numbers, State]:
        descent = step.lr * (g + step.decay * w)
        m = self.momentum * state[0] - descent
        return w + (self.momentum * m - descent), (m,)


class _WithMoments(Optimizer, frozen=True, kw_only=True):
    learning_rate: NonNegative = 0.001
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Positive = 1e-8

    state_names: ClassVar[tuple[str, ...]] = ("mean", "variance")

    def _adam(self, w: Numbers, d: Numbers, state: State, step: Step) -> tuple[Numbers, State]:
        m = self.beta1 * state[0] + (1 - self.beta1) * d
        v = self.beta2 * state[1] + (1 - self.beta2) * d * d
        rate = step.lr * (1 - self.beta2**step.t) ** 0.5 / (1 - self.beta1**step.t)
        return w - rate * m / (v**0.5 + self.epsilon), (m, v)


class Adam(_WithMoments, tag="adam", frozen=True, kw_only=True):
    """Adam. Weight decay is added to the gradient.

    m = β₁m + (1−β₁)d; v = β₂v + (1−β₂)d²; w −= lr·√(1−β₂ᵗ)/(1−β₁ᵗ)·m/(√v + ε)
    """

    def rule(self, w: Numbers, g: Numbers, state: State, step: Step) -> tuple[Numbers, State]:
        return self._adam(w, g + step.decay * w, state, step)


class AdamW(_WithMoments, tag="adamw", frozen=True, kw_only=True):
    """Adam with decoupled weight decay.

    w −= lr·λ·w, then adam with g in place of d
    """

    def rule(self, w: Numbers, g: Numbers, state: State, step: Step) -> tuple[Numbers, State]:
        return self._adam(w - step.lr * step.decay * w, g, state, step)


class Adagrad(Optimizer, tag="adagrad", frozen=True, kw_only=True):
    """AdaGrad: divides each step by the root of the sum of squared gradients.

    h += g²; w −= lr·(g/√(h + ε) + λw)
    """

    epsilon: Positive = 1e-7

    state_names: ClassVar[tuple[str, ...]] = ("history",)

    def rule(self, w: Numbers, g: Numbers, state: State, step: Step) -> tuple[Numbers, State]:
        h = state[0] + g * g
        return w - step.lr * (g / (h + self.epsilon) ** 0.5 + step.decay * w), (h,)


class RMSProp(Optimizer, tag="rmsprop", frozen=True, kw_only=True):
    """RMSProp: divides each step by the root of a moving average of squared gradients.

    n = ρn + (1−ρ)d²; w −= lr·d/√(n + ε)
    """

    learning_rate: NonNegative = 0.001
    rho: Fraction = 0.9
    epsilon: Positive = 1e-8

    state_names: ClassVar[tuple[str, ...]] = ("mean_square",)

    def rule(self, w: Numbers, g: Numbers, state: State, step: Step) -> tuple[Numbers, State]:
        d = g + step.decay * w
        n = self.rho * state[0] + (1 - self.rho) * d * d
        return w - step.lr * d / (n + self.epsilon) ** 0.5, (n,)


class Adadelta(Optimizer, tag="adadelta", frozen=True, kw_only=True):
    """AdaDelta: scales each step by moving averages of squared steps and squared gradients.

    a = ρa + (1−ρ)g²; u = g·√(b + ε)/√(a + ε); b = ρb + (1−ρ)u²; w −= lr·(u + λw)
    """

    learning_rate: NonNegative = 1.0
    rho: Fraction = 0.9
    epsilon: Positive = 1e-5

    state_names: ClassVar[tuple[str, ...]] = ("mean_square", "mean_square_step")

    def rule(self, w: Numbers, g: Numbers, state: State, step: Step) -> tuple[Numbers, State]:
        a = self.rho * state[0] + (1 - self.rho) * g * g
        u = g * ((state[1] + self.epsilon) / (a + self.epsilon)) ** 0.5
        return w - step.lr * (u + step.decay * w), (a, self.rho * state[1] + (1 - self.rho) * u * u)


class PythonRule(Optimizer, tag="python", frozen=True, kw_only=True):
    """Stands for a `trainctl.Optimizer` that was given from Python."""

    name: str

    state_names: ClassVar[tuple[str, ...]] = ()
    is_offered: ClassVar[bool] = False

    def recorded_rule(self) -> tuple[UpdateRule, tuple[float, ...]]:
        """No kernel is compiled for it."""
        return UpdateRule((), ()), ()


def create_optimizer(name: str, **settings: Any) -> Optimizer:
    """An optimizer instance, such as `create_optimizer("sgd", learning_rate=0.1)`, checked as a config's is."""
    if callable(function := settings.get("lr_scheduler")):
        return replace(create_optimizer(name, **settings | {"lr_scheduler": None}), lr_scheduler=function)
    optimizer: Optimizer = convert({**settings, "type": name}, Optimizer, ("optimizer",))
    return optimizer
