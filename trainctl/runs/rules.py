"""What a config's `params` rules say of each parameter, in each epoch."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from trainctl.config import Config
from trainctl.core.errors import ConfigError, StaleGradientError
from trainctl.core.settings.base import GradReq
from trainctl.core.wording import listed, quoted, suggestion
from trainctl.nn.initializers import Initializer
from trainctl.nn.layers.tensors import ADAPTER_SUFFIXES
from trainctl.nn.lora import Lora
from trainctl.nn.network import Network


class Treatment(NamedTuple):
    grad_req: GradReq
    lr_mult: float = 1.0
    wd_mult: float = 1.0


class Rules:
    def __init__(self, config: Config, network: Network) -> None:
        self._config, self._network = config, network
        self._names = [name for name, spec in network.tensors.items() if not spec.is_statistic]
        self._matches: list[list[str]] = []
        # An adapter's tensors do not exist for the rules before the one that makes it.
        unmade = {name + suffix for name in network.adapters for suffix in ADAPTER_SUFFIXES}
        for index, rule in enumerate(config.params):
            self._matches.append(self._matched(index, unmade))
            unmade -= {name + suffix for name in self._matches[-1] for suffix in ADAPTER_SUFFIXES if rule.lora}
        edges = {edge for rule in config.params for edge in (rule.from_epoch or 1, (rule.until_epoch or 0) + 1)}
        self.turning_epochs = sorted(epoch for epoch in edges | {1} if epoch <= max(config.train.epochs, 1))
        if config.train.accumulation_steps > 1:
            for epoch in self.turning_epochs:
                self._refuse_write(epoch)

    def in_epoch(self, epoch: int) -> dict[str, Treatment]:
        treatments = dict.fromkeys(self._names, Treatment(self._config.train.default_grad_req))
        for rule, names in zip(self._config.params, self._matches, strict=True):
            if rule.applies_in(epoch):
                given = {key: getattr(rule, key) for key in Treatment._fields if getattr(rule, key) is not None}
                treatments |= {name: treatments[name]._replace(**given) for name in names}
            for name in self._network.adapters.keys() & names if rule.lora else ():
                treatments[name] = treatments[name]._replace(grad_req="null")
        return treatments

    def initializers(self) -> dict[str, Initializer]:
        pairs = zip(self._config.params, self._matches, strict=True)
        return {name: rule.init for rule, names in pairs if rule.init is not None for name in names}

    def started_from_data(self) -> list[str]:
        return [name for name, initializer in self.initializers().items() if initializer.from_data]

    def ever_trained(self) -> set[str]:
        epochs = map(self.in_epoch, self.turning_epochs)
        return {name for treatments in epochs for name, how in treatments.items() if how.grad_req != "null"}

    def refuse_stale(self) -> None:
        """The engine would find these too, but only at the first update after they thaw."""
        stale = sorted(self.ever_trained().intersection(self._network.unreached))
        if stale and not self._config.train.ignore_stale_grad:
            raise StaleGradientError(
                f"The loss does not depend on {listed(stale, quotes=False)}, so the gradient would be stale. "
                "Connect the layer to the output, remove it, freeze it with grad_req: null, or set "
                "train.ignore_stale_grad: true."
            )

    def _matched(self, index: int, unmade: Collection[str]) -> list[str]:
        glob = self._config.params[index].match
        if names := [name for name in matching(self._names, glob) if name not in unmade]:
            return names
        if matching(unmade, glob):
            advice = "Only rules after the one with `lora` can match its adapters: move this one down."
        elif matching(self._network.tensors, glob):
            advice = (
                "Running statistics are not parameters: freeze a layer's weight and bias to stop them from updating."
            )
        elif owners := [
            stored
            for node in self._network.nodes
            for local, stored in node.tensors.items()
            if fnmatchcase(f"{node.name}.{local}", glob)
        ]:
            advice = f"A shared tensor is named after the layer that owns it: {listed(owners, quotes=False)}."
        else:
            advice = (
                suggestion(glob, self._names).lstrip()
                or f"The parameters are {listed(self._names, quotes=False) or 'none'}."
            )
        raise ConfigError(f"{quoted(glob)} matches no parameter. {advice}", ("params", index, "match"))

    def _refuse_write(self, epoch: int) -> None:
        for name, how in self.in_epoch(epoch).items():
            if how.grad_req == "write":
                key: tuple[str | int, ...] = ("train", "grad_req")
                for index, rule in enumerate(self._config.params):
                    if rule.grad_req and rule.applies_in(epoch) and name in self._matches[index]:
                        key = ("params", index, "grad_req")
                raise ConfigError(
                    f"write on {name} with accumulation_steps: {self._config.train.accumulation_steps} would discard "
                    "all but the last micro-batch of each update. Use grad_req: add, or leave it out.",
                    key,
                )


def adapters_of(config: Config, network: Network) -> dict[str, Lora]:
    """What the `lora` rules add to a network that has no adapters yet."""
    adapters: dict[str, Lora] = {}
    matrices = [name for name, spec in network.tensors.items() if spec.adaptable]
    for index, rule in enumerate(config.params):
        if rule.lora is not None:
            if not (names := matching(matrices, rule.match)):
                raise ConfigError(
                    f"{quoted(rule.match)} matches nothing that lora can adapt: the matrices of dense and attention "
                    f"layers that no embedding shares. Here those are {listed(matrices, quotes=False) or 'none'}.",
                    ("params", index, "match"),
                )
            adapters |= dict.fromkeys(names, rule.lora)
    return adapters


def matching(names: Collection[str], glob: str) -> list[str]:
    return [name for name in names if fnmatchcase(name, glob)]
