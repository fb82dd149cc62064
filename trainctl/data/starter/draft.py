"""A config being written, and the parts that several kinds of data share."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from trainctl.core.settings.paths import readable

_PLAIN = re.compile(r"[A-Za-z_/][\w./-]*", re.ASCII)
_YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off", "y", "n")
_FEWEST_TO_HOLD_OUT = 10


def scalar(text: str) -> str:
    """Any text as YAML, on one line."""
    if _PLAIN.fullmatch(text) and text.lower() not in _YAML_WORDS:
        return text
    text = readable(text)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(text, ensure_ascii=False))


def flow(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(scalar, texts))}]"


@dataclass
class Draft:
    title: str
    examples: int
    data: list[str]  # lines of YAML
    layers: list[str] = field(default_factory=list)  # all but the output layer
    loss: str = "softmax_cross_entropy"
    metrics: str = "[accuracy, macro_f1]"
    learning_rate: float = 0.003
    updates: int = 6000  # about how many to train for
    epoch_range: tuple[int, int] = (5, 200)

    def predict_numbers(self) -> None:
        self.loss, self.metrics = "mse", "[rmse, mae, r2]"

    def text(self) -> str:
        batch = 16 if self.examples < 500 else 32 if self.examples < 50_000 else 128
        fewest, most = self.epoch_range
        epochs = min(max(self.updates // math.ceil(self.examples / batch), fewest), most)
        data = list(self.data)
        if self.examples >= _FEWEST_TO_HOLD_OUT and not any(line.startswith("validation:") for line in data):
            data.append(f"validation: {0.2 if self.examples < 5000 else 0.1}  # the share held out to judge the model")
        stops_early = any(line.startswith("validation:") for line in data) and epochs > 3
        patience = max(epochs // 5, 3)
        lines = [
            f"# {self.title}",
            "data:",
            *(f"  {line}" for line in data),
            "network:",
            *(f"  - {layer}" for layer in self.layers),
            "  - {type: dense, name: output, units: auto}  # as many outputs as the data calls for",
            f"loss: {self.loss}",
            f"metrics: {self.metrics}",
            "optimizer:",
            "  type: adam",
            f"  learning_rate: {self.learning_rate}",
            "  lr_scheduler: cosine  # lowers the rate to zero by the last epoch",
            "  clip_global_norm: 5",
            "train:",
            f"  epochs: {epochs}",
            f"  batch_size: {batch}",
            *[f"  early_stopping: {{metric: validation_loss, patience: {patience}}}  # keeps the best epoch"]
            * stops_early,
        ]
        return "\n".join(lines) + "\n"


def dense_layers(units: int = 64) -> list[str]:
    return [f"{{type: dense, units: {units}, activation: relu}}", "{type: dropout, rate: 0.1}"] * 2


def text_layers(reads: str = "", name: str = "") -> list[str]:
    """From tokens to a vector. `reads` and `name` are keys for the first and the last layer."""
    return [
        f"{{type: embedding, output_dim: 64{reads}}}",
        "{type: dropout, rate: 0.2}",
        "{type: conv1d, channels: 128, kernel: 3, padding: same, activation: relu}  # finds short phrases",
        "global_max_pool",
        f"{{type: dropout, rate: 0.3{name}}}",
    ]


def recurrent_layers() -> list[str]:
    return ["{type: lstm, hidden_size: 64, bidirectional: true}", "{type: dropout, rate: 0.2}"]


def image_layers(height: int, width: int) -> list[str]:
    layers: list[str] = []
    side, channels = min(height, width), 16
    while not layers or (side > 8 and channels <= 128):
        layers.append(f"{{type: conv2d, channels: {channels}, kernel: 3, padding: same, activation: relu}}")
        layers += ["{type: max_pool2d, size: 2}"] * (side > 1)
        side, channels = side // 2, channels * 2
    return [*layers, "{type: dense, units: 64, activation: relu}", "{type: dropout, rate: 0.3}"]
