"""Rules across sections that need no data, so that they fail before any download or compiling."""

import re

from trainctl.config.schema import Config
from trainctl.core.errors import ConfigError
from trainctl.core.settings.convert import Key
from trainctl.core.wording import quoted, suggestion
from trainctl.nn.layers.wiring import check_wiring, layer_names
from trainctl.nn.losses import Contrastive
from trainctl.nn.outputs import check_outputs
from trainctl.training.metrics import check_metrics


def check_config(config: Config) -> None:
    check_wiring(config.network)
    check_outputs(config.all_outputs, config.network)
    for _, output, locating in config.about_outputs():
        with locating:
            check_metrics(output.metrics or (), output.loss)
    if isinstance(config.all_outputs[0].loss, Contrastive):
        _check_contrastive(config)
    names = layer_names(config.network)
    for index, rule in enumerate(config.params):
        _check_glob(rule.match, names, ("params", index, "match"))
    if config.init.from_data:
        raise ConfigError(f"{config.init.type_name} initializes a single layer. Set it in a `params` rule.", ("init",))
    _check_accumulation(config)
    _check_held_out(config)


def _check_contrastive(config: Config) -> None:
    if config.data.folds:
        raise ConfigError(
            "cannot be used with a contrastive loss: the folds' vectors cannot be averaged", ("data", "folds")
        )
    if config.train.window < 2:
        raise ConfigError("must be 2 or more: a contrastive loss compares a window's examples", ("train", "batch_size"))


def _check_held_out(config: Config) -> None:
    data, key = config.data, ("data", "folds")
    if config.train.exempt_folds >= (data.folds or 1):
        raise ConfigError("must be less than data.folds.", ("train", "early_stopping", "exempt_folds"))
    stopping = config.train.early_stopping
    if stopping and stopping.from_start and (data.folds or not stopping.metric.startswith("validation_")):
        raise ConfigError("needs a validation_… metric, and no folds.", ("train", "early_stopping", "from_start"))
    if config.train.refit:
        if not (data.validation and isinstance(data.validation, int | float)):
            raise ConfigError(
                "needs data.validation to be a fraction of the training data, such as 0.2.", ("train", "refit")
            )
        if data.folds and data.forecast:
            raise ConfigError("cannot be used with `forecast`, whose examples overlap. Remove it", key)
    elif data.folds and data.order_by:
        raise ConfigError(
            "cannot be used with `order_by`: it would train on rows later than those it scores. Use `validation`", key
        )
    elif data.folds and data.validation:
        raise ConfigError("cannot be used with `validation`. Remove one of them, or set train.refit: true", key)


def _check_glob(glob: str, names: list[str], key: Key) -> None:
    """Tensors' names are known only with the data, but each starts with its layer's name and a dot."""
    fixed, *rest = re.split(r"[*?\[]", glob, maxsplit=1)
    prefixes = [f"{name}." for name in names]
    if not any(fixed.startswith(prefix) or (rest and prefix.startswith(fixed)) for prefix in prefixes):
        if glob in names:
            advice = f"Did you mean '{glob}.*'?"
        else:
            advice = f"{suggestion(fixed.partition('.')[0], names)} The layers are {', '.join(names[:50])}."
        raise ConfigError(f"{quoted(glob)} matches no parameter (they are named LAYER.TENSOR). {advice.strip()}", key)


def _check_accumulation(config: Config) -> None:
    """A `write` that no later rule can undo. The others are caught once the parameters are known."""
    requests: list[tuple[str, Key]] = [(config.train.default_grad_req, ("train", "grad_req"))]
    requests += [(rule.grad_req, ("params", i, "grad_req")) for i, rule in enumerate(config.params) if rule.grad_req]
    last, key = requests[-1]
    if last == "write" and (steps := config.train.accumulation_steps) > 1:
        raise ConfigError(
            f"write with accumulation_steps: {steps} would discard all but the last micro-batch of each update. "
            "Use grad_req: add, or leave it out.",
            key,
        )
