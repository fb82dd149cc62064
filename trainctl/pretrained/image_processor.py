"""preprocessor_config.json: reading it as a `Framing`, and writing one back."""

import re
from typing import Annotated

import msgspec

from trainctl.pretrained.families.architecture import ImageArchitecture
from trainctl.pretrained.families.vit import Vit, pair
from trainctl.pretrained.fields import Allowed, Fields, names, read_fields, shown, unusable
from trainctl.pretrained.framing import Framing
from trainctl.pretrained.hub import PREPROCESSOR

_BILINEAR, _BICUBIC = 2, 3
_STRETCHED_FROM = 384  # ConvNeXt's processor, which ResNets use, crops only below this size
_CLIP: Fields = {
    "default_to_square": False,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# Where each processor's defaults differ from those of `_Processor`.
_DEFAULTS: dict[str, Fields] = {
    "ConvNext": {"size": {"shortest_edge": _STRETCHED_FROM}, "default_to_square": False},
    "ViT": {"resample": _BILINEAR},
    "DeiT": {"size": {"height": 256, "width": 256}, "do_center_crop": True, "crop_size": 224},
    "Bit": _CLIP | {"size": {"shortest_edge": 224}},
    "CLIP": _CLIP | {"size": {"shortest_edge": 224}},
}
_CLASS = re.compile(rf"({'|'.join(_DEFAULTS)})(ImageProcessor|FeatureExtractor)(Fast|Pil)?")
_ALLOWED: Allowed = {"do_pad": (False,), "use_square_size": (False,), "data_format": ("channels_first",)}
# Images always get the model's number of channels, whatever do_convert_rgb says.
_HARMLESS = names("""
    image_processor_type feature_extractor_type processor_class _processor_class _valid_processor_keys do_convert_rgb
    pad_size input_data_format device return_tensors disable_grouping image_seq_length
""")


class _Sides(msgspec.Struct, forbid_unknown_fields=True):
    height: int | None = None
    width: int | None = None
    shortest_edge: int | None = None


class _Processor(msgspec.Struct):
    do_resize: bool = True
    size: int | tuple[int, int] | _Sides = (224, 224)
    default_to_square: bool = True  # otherwise a `size` of one number is the shorter side
    resample: int = _BICUBIC
    crop_pct: Annotated[float, msgspec.Meta(ge=0.01, le=1)] = 224 / 256  # only ConvNeXt's reads it
    do_center_crop: bool = False
    crop_size: int | tuple[int, int] | _Sides | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, ...] = 0.5
    image_std: float | tuple[float, ...] = 0.5


def read_framing(fields: Fields, model: str, family: ImageArchitecture) -> Framing:
    usual = f"{family.usual_processor}ImageProcessor"
    name = fields.get("image_processor_type") or fields.get("feature_extractor_type") or usual
    if not (found := _CLASS.fullmatch(str(name))):
        raise unusable(model, PREPROCESSOR, f"the processor {shown(name)} is not implemented")
    fields = _DEFAULTS[found[1]] | {key: value for key, value in fields.items() if value is not None}
    processor = read_fields(fields, _Processor, _HARMLESS, _ALLOWED, model, PREPROCESSOR)
    try:
        framing = _framing(processor, found[1], family)
        if not framing.is_sound:
            raise ValueError("its sizes, means or deviations do not match the model")
    except (ValueError, OverflowError) as problem:
        raise unusable(model, PREPROCESSOR, problem) from None
    return framing


def _framing(processor: _Processor, kind: str, family: ImageArchitecture) -> Framing:
    resized = size = _sides(processor.size, processor.default_to_square)
    result = size if isinstance(size, tuple) else None
    if kind == "ConvNext" and isinstance(size, int):
        result = size, size
        resized = int(size / processor.crop_pct) if size < _STRETCHED_FROM else result
    if processor.do_center_crop:
        crop = None if processor.crop_size is None else _sides(processor.crop_size, True)
        if not isinstance(crop, tuple):
            raise ValueError("do_center_crop needs a crop_size with a height and a width")
        if kind == "ConvNext" and processor.do_resize and result not in (crop, resized):
            raise ValueError("a crop_size that crops again after crop_pct is not implemented")
        result = crop
    elif not processor.do_resize and isinstance(family, Vit):
        result = pair(family.image_size)
    if result is None:
        raise ValueError("it gives images no fixed size, as it has a shortest_edge and no do_center_crop")

    def by_channel(numbers: float | tuple[float, ...], otherwise: float) -> tuple[float, ...]:
        numbers = numbers if processor.do_normalize else otherwise
        return numbers if isinstance(numbers, tuple) else (numbers,) * min(family.num_channels, 4)

    return Framing(
        shape=(family.num_channels, *result),
        resized=resized if processor.do_resize else None,
        resample=processor.resample,
        factor=processor.rescale_factor if processor.do_rescale else 1.0,
        mean=by_channel(processor.image_mean, 0.0),
        std=by_channel(processor.image_std, 1.0),
        crops=processor.do_resize or processor.do_center_crop,
    )


def _sides(size: int | tuple[int, int] | _Sides, square: bool) -> int | tuple[int, int]:
    """The shorter side, or both."""
    if not isinstance(size, _Sides):
        return (size, size) if square and isinstance(size, int) else size
    if size.shortest_edge:
        return size.shortest_edge
    if not (size.height and size.width):
        raise ValueError("a size needs a shortest_edge, or a height and a width")
    return size.height, size.width


def framing_fields(framing: Framing) -> Fields:
    """A preprocessor_config.json that prepares images in the same way. BiT's processor has every step."""
    channels, *sides = framing.shape
    resized = framing.resized or tuple(sides)
    size = {"shortest_edge": resized} if isinstance(resized, int) else {"height": resized[0], "width": resized[1]}
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": channels == 3,
        "do_resize": framing.resized is not None,
        "size": size,
        "resample": framing.resample,
        "do_center_crop": framing.crops and framing.resized != tuple(sides),
        "crop_size": {"height": sides[0], "width": sides[1]},
        "rescale_factor": framing.factor,
        "image_mean": framing.mean,
        "image_std": framing.std,
    }
