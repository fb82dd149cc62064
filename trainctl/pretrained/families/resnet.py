"""ResNet: stages of residual units, basic or with a bottleneck."""

from collections.abc import Sequence
from typing import Any, ClassVar

from trainctl.nn.layers.activation import Activation
from trainctl.nn.layers.base import Layer
from trainctl.nn.layers.batch_norm import BatchNorm
from trainctl.nn.layers.combine import Add
from trainctl.nn.layers.composite import Group
from trainctl.nn.layers.convolution import Conv2d
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.pooling import GlobalAvgPool, MaxPool2d
from trainctl.pretrained.families.architecture import Depth, ImageArchitecture, Names, Size
from trainctl.pretrained.fields import Allowed, names


def _normed(suffix: str, channels: int, kernel: int, stride: int = 1, source: str | None = None) -> list[Layer]:
    inputs = None if source is None else (source,)
    window: dict[str, Any] = {"kernel": kernel, "stride": stride, "padding": kernel // 2}
    return [
        Conv2d(name=f"conv{suffix}", inputs=inputs, channels=channels, use_bias=False, **window),
        BatchNorm(name=f"norm{suffix}"),
    ]


def _relu(suffix: str) -> Layer:
    return Activation(name=f"relu{suffix}", function="relu")


class ResNet(ImageArchitecture, frozen=True, kw_only=True, tag="resnet"):
    embedding_size: Size = 64
    hidden_sizes: tuple[Size, ...] = (256, 512, 1024, 2048)
    depths: tuple[Depth, ...] = (3, 4, 6, 3)
    layer_type: str = "bottleneck"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False

    base_class: ClassVar[str] = "ResNetModel"
    base_prefix: ClassVar[str] = "resnet"
    implemented: ClassVar[Allowed] = {
        "layer_type": ("basic", "bottleneck"),
        "hidden_act": ("relu",),
    }
    harmless: ClassVar[frozenset[str]] = names("stage_names out_features out_indices _out_features _out_indices")

    def __post_init__(self) -> None:
        if not 1 <= len(self.depths) == len(self.hidden_sizes) <= 20:
            raise ValueError("depths and hidden_sizes need one number for each stage")
        if self.layer_type == "bottleneck" and min(self.hidden_sizes) < 4:
            raise ValueError("a bottleneck needs hidden_sizes of 4 or more")

    def trunk(self) -> Sequence[Layer]:
        stages, before = [], self.embedding_size
        for stage, (channels, depth) in enumerate(zip(self.hidden_sizes, self.depths, strict=True)):
            stride = 2 if stage or self.downsample_in_first_stage else 1
            units = [self._unit(0, before, channels, stride)]
            units += [self._unit(number, channels, channels, 1) for number in range(1, depth)]
            stages.append(Group(name=f"stages.{stage}", layers=tuple(units)))
            before = channels
        stem = *_normed("", self.embedding_size, 7, 2), _relu(""), MaxPool2d(name="pool", size=3, stride=2, padding=1)
        return [Group(name="stem", layers=stem), *stages]

    def _unit(self, number: int, before: int, channels: int, stride: int) -> Layer:
        if self.layer_type == "basic":
            branch = [*_normed("0", channels, 3, stride), _relu("0"), *_normed("1", channels, 3)]
        else:
            first, second = (stride, 1) if self.downsample_in_bottleneck else (1, stride)
            branch = [*_normed("0", channels // 4, 1, first), _relu("0"), *_normed("1", channels // 4, 3, second)]
            branch += [_relu("1"), *_normed("2", channels, 1)]
        shortcut = _normed("_shortcut", channels, 1, stride, "input") if before != channels or stride > 1 else []
        joined = Add(name="residual", inputs=(str(branch[-1].name), "norm_shortcut" if shortcut else "input"))
        return Group(name=str(number), layers=(*branch, *shortcut, joined, _relu("")))

    def trunk_names(self) -> Names:
        unit = "encoder.stages.{}.layers.{}."
        return {
            "stem.conv.": "embedder.embedder.convolution.",
            "stem.norm.": "embedder.embedder.normalization.",
            "stages.{}.{}.conv{}.": unit + "layer.{}.convolution.",
            "stages.{}.{}.norm{}.": unit + "layer.{}.normalization.",
            "stages.{}.{}.conv_shortcut.": unit + "shortcut.convolution.",
            "stages.{}.{}.norm_shortcut.": unit + "shortcut.normalization.",
        }

    def head(self) -> Sequence[Layer]:
        return [GlobalAvgPool(name="head.pool"), Dense(name="head.output", units=self.num_labels)]

    def head_names(self) -> Names:
        return {"head.output.": "classifier.1."}
