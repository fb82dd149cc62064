"""The `outputs`, `train`, `params`, `init_from` and `kvstore` sections of a config."""

from typing import Annotated, Literal

import msgspec

from trainctl.core.device import DEVICE_PATTERN
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count, GradReq, Natural, NonNegative, Positive, Settings
from trainctl.core.settings.paths import FilePath
from trainctl.ir.graph import Precision
from trainctl.nn.context import Workers
from trainctl.nn.initializers import Initializer
from trainctl.nn.lora import Lora
from trainctl.nn.outputs import OutputLoss
from trainctl.training.metrics import Metric
from trainctl.training.scoring import HALF, Threshold

LOCAL_TYPES = ("local", "device")  # of kvstore: they never use MPI


class EarlyStopping(Settings, frozen=True, kw_only=True):
    """Stop once `metric` has not improved for `patience` epochs, and keep the best epoch's model."""

    metric: str = "validation_loss"
    patience: Natural = 3
    worse_by: Positive | None = None  # it also stops after three epochs in a row that are so much worse than the best
    exempt_folds: Natural | None = None  # so many members keep their last epoch
    from_start: bool | None = None  # the starting weights compete too, as epoch 0


class OutputSettings(OutputLoss, frozen=True, kw_only=True):
    """One of the network's outputs: its layer, what it predicts, and how it is scored."""

    target: str | tuple[str, ...] | None = None
    label_map: dict[str, str] | None = None  # beside the data's
    metrics: tuple[Metric, ...] | None = None  # None: those that suit the loss
    threshold: Threshold = HALF


class TrainSettings(Settings, frozen=True, kw_only=True):
    """How long to train, and how examples are grouped into updates."""

    epochs: Natural = 10
    batch_size: Count = 32
    accumulation_steps: Count = 1
    grad_req: GradReq | None = None
    shuffle: bool = True
    ignore_stale_grad: bool = False
    threads: Workers | None = None
    device: Annotated[str, msgspec.Meta(pattern=DEVICE_PATTERN)] = "auto"
    max_updates: Natural | None = None
    checkpoint_every: Natural | None = None  # None: at each epoch's end
    checkpoint_seconds: Positive | None = None  # None: as often as costs little
    early_stopping: EarlyStopping | None = None
    refit: bool | None = None  # then train again, on the training and validation examples together
    tensorboard: bool = False
    precision: Precision = "float32"
    recompute: bool | None = None  # the forward pass during the backward pass, to save memory

    @property
    def window(self) -> int:
        return self.batch_size * self.accumulation_steps

    @property
    def exempt_folds(self) -> int:
        return (self.early_stopping and self.early_stopping.exempt_folds) or 0

    @property
    def default_grad_req(self) -> GradReq:
        """What a parameter has unless a rule says otherwise."""
        return self.grad_req or ("add" if self.accumulation_steps > 1 else "write")


class ParamRule(Settings, frozen=True, kw_only=True):
    """Settings for the parameters whose names match a glob. Later rules win, key by key."""

    match: str
    grad_req: GradReq | None = None
    lr_mult: NonNegative | None = None
    wd_mult: NonNegative | None = None
    init: Initializer | None = None
    lora: Lora | None = None
    from_epoch: Count | None = None
    until_epoch: Count | None = None

    def __post_init__(self) -> None:
        if self.until_epoch is not None and self.until_epoch < (self.from_epoch or 1):
            raise ConfigError(f"is before from_epoch ({self.from_epoch}), so the rule never applies.", ("until_epoch",))
        if self.init is not None and (self.from_epoch or 1) > 1:
            raise ConfigError("init acts once, before epoch 1: give it a rule without from_epoch.", ("init",))
        if self.lora is not None and ((self.from_epoch or 1) > 1 or self.until_epoch is not None):
            raise ConfigError(
                "applies to the whole run. To train the adapters in some epochs only, match them in a later rule.",
                ("lora",),
            )

    def applies_in(self, epoch: int) -> bool:
        return (self.from_epoch or 1) <= epoch <= (self.until_epoch or epoch)


class InitFrom(Settings, frozen=True, kw_only=True):
    """Start from the tensors of a safetensors file or a run folder: all of them, or those that `match` names."""

    path: FilePath
    match: str | None = None
    preprocessing: Literal["keep", "refit"] | None = None  # None: keep that which the tensors depend on
    allow_changes: bool | None = None  # to the layers that are loaded, and to those that feed them


class Compression(Settings, frozen=True, kw_only=True):
    """Send each gradient value as -threshold, 0 or +threshold, and carry the remainder over."""

    type: Literal["2bit"] = "2bit"
    threshold: Positive = 0.5


class KVStoreSettings(Settings, frozen=True, kw_only=True):
    """How gradients are summed across replicas."""

    type: Literal["local", "device", "dist_sync"] | None = None  # None: dist_sync under mpiexec, else local
    contexts: Workers = 1
    update_on_kvstore: bool = False
    compression: Compression | None = None
