"""The top level of a config. Each section's settings live with the code that uses them."""

from typing import Annotated, ClassVar

import msgspec

from trainctl.core.settings.base import Settings
from trainctl.data.settings import DataSettings
from trainctl.nn.initializers import Initializer, Xavier
from trainctl.nn.layers import Layer
from trainctl.nn.losses import Loss
from trainctl.pretrained import Pretrained  # noqa: F401 (registers the layer type)
from trainctl.training.metrics import Metric
from trainctl.training.optimizers import Optimizer
from trainctl.training.scoring import HALF, Threshold
from trainctl.training.settings import InitFrom, KVStoreSettings, ParamRule, TrainSettings


class Config(Settings, frozen=True, kw_only=True):
    """A trainctl config: the data, the network, and how to train it."""

    other_keys: ClassVar[tuple[str, ...]] = ("extends",)  # resolved before the config is typed
    examples: ClassVar[tuple[tuple[str, str], ...]] = (  # offered when a required key is missing
        ("data", "mnist-sample"),
        ("network", "[{type: dense, units: auto}]"),
        ("loss", "softmax_cross_entropy"),
        ("optimizer", "adam"),
    )

    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    data: DataSettings
    network: Annotated[tuple[Layer, ...], msgspec.Meta(min_length=1)]
    loss: Loss
    metrics: tuple[Metric, ...] | None = None  # None: those that suit the loss
    threshold: Threshold = HALF
    optimizer: Optimizer
    params: tuple[ParamRule, ...] = ()
    train: TrainSettings = TrainSettings()
    init: Initializer = Xavier()
    init_from: InitFrom | None = None
    kvstore: KVStoreSettings = KVStoreSettings()
