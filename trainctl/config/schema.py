"""The top level of a config. Each section's settings live with the code that uses them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec.structs import replace

from trainctl.core.errors import ConfigError, about_output
from trainctl.core.settings.base import Settings
from trainctl.core.settings.convert import Key
from trainctl.data.settings import NEXT_TOKEN_FORMATS, DataSettings, as_names
from trainctl.nn.initializers import Initializer, Xavier
from trainctl.nn.layers import Layer
from trainctl.nn.layers.wiring import DEFAULT_INPUT, data_inputs
from trainctl.nn.losses import ON_SHARES, Loss
from trainctl.nn.outputs import output_names
from trainctl.pretrained import Pretrained  # noqa: F401 (registers the layer type)
from trainctl.training.metrics import Metric, default_metrics
from trainctl.training.optimizers import Optimizer
from trainctl.training.scoring import HALF, Threshold
from trainctl.training.settings import InitFrom, KVStoreSettings, OutputSettings, ParamRule, TrainSettings


class Config(Settings, frozen=True, kw_only=True):
    """A trainctl config: the data, the network, and how to train it."""

    other_keys: ClassVar[tuple[str, ...]] = ("extends",)  # resolved before the config is typed
    examples: ClassVar[tuple[tuple[str, str], ...]] = (  # offered when a required key is missing
        ("data", "mnist-sample"),
        ("network", "[{type: dense, units: auto}]"),
        ("loss", "softmax_cross_entropy"),
        ("optimizer", "adam"),
    )
    required_unless: ClassVar[tuple[tuple[str, str], ...]] = (("loss", "outputs"),)

    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    data: DataSettings
    network: Annotated[tuple[Layer, ...], msgspec.Meta(min_length=1)]
    loss: Loss | None = None
    metrics: tuple[Metric, ...] | None = None  # None: those that suit the loss
    threshold: Threshold = HALF
    outputs: tuple[OutputSettings, ...] = ()
    optimizer: Optimizer
    params: tuple[ParamRule, ...] = ()
    train: TrainSettings = TrainSettings()
    init: Initializer = Xavier()
    init_from: InitFrom | None = None
    kvstore: KVStoreSettings = KVStoreSettings()

    def __post_init__(self) -> None:
        if self.loss is None and not self.outputs:
            raise ConfigError("the config needs the key loss, as in loss: softmax_cross_entropy, or else `outputs`")
        short_form: dict[Key, Any] = {
            ("loss",): self.loss,
            ("metrics",): self.metrics,
            ("data", "target"): self.data.target,
        }
        short_form[("threshold",)] = None if self.threshold == HALF else self.threshold
        for key, value in short_form.items() if self.outputs else ():
            if value is not None:
                raise ConfigError(f"cannot be used with `outputs`. Give each output its own `{key[-1]}`.", key)

    @property
    def all_outputs(self) -> tuple[OutputSettings, ...]:
        """`loss` and `metrics` are the short form of one. An input's values are numbers, and no sets of labels."""
        if self.loss is not None:
            return (OutputSettings(loss=self.loss, metrics=self.metrics, threshold=self.threshold),)
        inputs = data_inputs(self.network)[0] if self.data.format != "table" else [DEFAULT_INPUT]
        return tuple(
            replace(own, loss=ON_SHARES) if own.loss.yes_or_no and own.target in inputs else own for own in self.outputs
        )

    @property
    def metrics_by_output(self) -> dict[str, tuple[Metric, ...]]:
        next_token = self.data.format in NEXT_TOKEN_FORMATS
        return {
            name: default_metrics(output.loss, next_token) if output.metrics is None else output.metrics
            for name, output in zip(output_names(self.all_outputs), self.all_outputs, strict=True)
        }

    @property
    def target_columns(self) -> list[str]:
        """Those that `outputs` names."""
        return [name for output in self.outputs for name in as_names(output.target) if name != DEFAULT_INPUT]

    def about_outputs(self) -> Iterator[tuple[str, OutputSettings, AbstractContextManager[None]]]:
        """Each with its name, and a context that points errors at its entry."""
        for place, (name, output) in enumerate(zip(output_names(self.all_outputs), self.all_outputs, strict=True)):
            yield name, output, about_output(name, place if self.outputs else None)
