"""The table of rules. A rule adds one node's layers, and returns its output or a list of them."""

from collections.abc import Callable, Sequence

from trainctl.interop.mxnet.builder import Builder
from trainctl.interop.mxnet.call import Call
from trainctl.interop.mxnet.values import Value

Rule = Callable[[Builder, Call], Value | Sequence[Value]]
RULES: dict[str, Rule] = {}


def imports(*operators: str) -> Callable[[Rule], Rule]:
    """Old versions wrote other names than new ones, and Gluon's NumPy interface has its own."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register
