"""Reads a published model's preprocessor_config.json."""

from typing import Annotated, Any

import msgspec

from trainctl.core.errors import ConfigError
from trainctl.pretrained.families.architecture import ImageArchitecture
from trainctl.pretrained.families.resnet import ResNet
from trainctl.pretrained.framing import Framing
from trainctl.pretrained.hub import PREPROCESSOR

_BILINEAR, _BICUBIC = 2, 3
_STRETCHED_FROM = 384  # ConvNeXt's processor, which ResNets use, crops only below this size
_PROCESSORS = ("ConvNext", "ViT", "DeiT", "Bit", "CLIP")


class _Sides(msgspec.Struct, forbid_unknown_fields=True):
    height: int | None = None
    width: int | None = None
    shortest_edge: int | None = None

    @property
    def both(self) -> tuple[int, int] | None:
        return (self.height, self.width) if self.height and self.width else None


class _Processor(msgspec.Struct):
    image_processor_type: str = ""
    feature_extractor_type: str = ""
    do_resize: bool = True
    size: int | tuple[int, int] | _Sides | None = None
    resample: int | None = None
    crop_pct: Annotated[float, msgspec.Meta(ge=0.01, le=1)] | None = None
    do_center_crop: bool | None = None
    crop_size: int | _Sides | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, ...] = 0.5
    image_std: float | tuple[float, ...] = 0.5


def read_framing(config: dict[str, Any], model: str, family: ImageArchitecture) -> Framing:
    try:
        framing = _framing(msgspec.convert(config, _Processor), family)
        if not framing.is_sound:
            raise ValueError("its sizes, means or deviations do not match the model")
    except (ValueError, OverflowError, msgspec.ValidationError) as problem:
        raise ConfigError(f"{model} has a {PREPROCESSOR} that trainctl cannot use: {problem}.", ("model",)) from None
    return framing


def _framing(processor: _Processor, family: ImageArchitecture) -> Framing:
    kind = processor.image_processor_type or processor.feature_extractor_type
    kind = kind or ("ConvNext" if isinstance(family, ResNet) else "ViT")
    if not kind.startswith(_PROCESSORS):
        raise ValueError(f"the processor {kind[:80]!r} is not implemented")
    size = _sides(processor.size or (_STRETCHED_FROM if kind.startswith("ConvNext") else 224), kind)
    resized: int | tuple[int, int] | None = size.both or size.shortest_edge
    result = size.both
    if size.shortest_edge and (kind.startswith("ConvNext") or processor.crop_pct):
        side = size.shortest_edge
        result = side, side
        resized = int(side / (processor.crop_pct or 224 / 256)) if side < _STRETCHED_FROM else result
    if processor.crop_size and (processor.do_center_crop or (processor.do_center_crop is None and kind[:3] != "ViT")):
        result = _sides(processor.crop_size, "ViT").both
    if result is None:
        raise ValueError("it gives images no fixed size")

    def by_channel(numbers: float | tuple[float, ...], otherwise: float) -> tuple[float, ...]:
        numbers = numbers if processor.do_normalize else otherwise
        return numbers if isinstance(numbers, tuple) else (numbers,) * min(family.num_channels, 4)

    usual_filter = _BILINEAR if kind.startswith("ViT") else _BICUBIC
    return Framing(
        shape=(family.num_channels, *result),
        resized=resized if processor.do_resize else None,
        resample=usual_filter if processor.resample is None else processor.resample,
        factor=processor.rescale_factor if processor.do_rescale else 1.0,
        mean=by_channel(processor.image_mean, 0.0),
        std=by_channel(processor.image_std, 1.0),
    )


def _sides(size: int | tuple[int, int] | _Sides, kind: str) -> _Sides:
    """One number is a square for ViT's and DeiT's processors, and the shorter side for the others."""
    if isinstance(size, int):
        return _Sides(size, size) if kind.startswith(("ViT", "DeiT")) else _Sides(shortest_edge=size)
    return size if isinstance(size, _Sides) else _Sides(*size)
