"""Optimizers as a user would write them."""

import numpy as np

import trainctl


class Adam(trainctl.Optimizer):
    """The built-in one's formula. Its state has an array in a dict, one in a list, and a number."""

    learning_rate, beta1, beta2 = 0.001, 0.9, 0.999

    def create_state(self, name, weight):
        return {"mean": np.zeros_like(weight), "more": [np.zeros_like(weight), None], "calls": 0}

    def update(self, name, weight, grad, state, step):
        grad += step.wd * weight
        state["mean"] = self.beta1 * state["mean"] + (1 - self.beta1) * grad
        variance = state["more"][0]
        variance += (1 - self.beta2) * (grad * grad - variance)
        state["calls"] += 1
        rate = step.lr * (1 - self.beta2**step.t) ** 0.5 / (1 - self.beta1**step.t)
        weight -= rate * state["mean"] / (np.sqrt(variance) + 1e-8)


class Failing(Adam):
    """Fails once, in the parameter and the update that `at` names: with `failure`, or else by making a NaN."""

    at, failure = None, None

    def update(self, name, weight, grad, state, step):
        super().update(name, weight, grad, state, step)
        if (name, step.t) == self.at:
            self.at = None
            if self.failure:
                raise self.failure
            weight.flat[0] = np.nan
