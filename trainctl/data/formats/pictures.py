"""Picture files as arrays of (C, H, W). Needs Pillow."""

import contextlib
import re
import struct
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.extras import require
from trainctl.data import limits
from trainctl.data.files import open_bytes
from trainctl.data.layout import Layout

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Pillow would hand EPS to another program
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
_SAMPLE_FORMAT, _UNSIGNED = 339, (1,)
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_WHITES = (1, 15, 63, 255, 1023, 4095, 65535)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

Range = tuple[float, float]


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    pillow = require("PIL.Image", "images")
    too_large = DataError(f"{path} has more than {limits.IMAGE_PIXELS:,} pixels, the limit for an image.")
    with open_bytes(path, unpack=False) as file, warnings.catch_warnings(action="ignore"):
        try:
            with pillow.open(file, formats=_FORMATS) as picture:
                if picture.width * picture.height > limits.IMAGE_PIXELS:
                    raise too_large
                yield picture
        except DataError:
            raise
        except pillow.DecompressionBombError:
            raise too_large from None
        except pillow.UnidentifiedImageError:
            raise DataError(f"{path} is not an image in one of the formats {', '.join(_FORMATS)}.") from None
        except (OSError, ValueError, SyntaxError, TypeError, EOFError, OverflowError, struct.error) as error:
            raise DataError(f"{path} is a damaged image: {error}.") from None


def survey_picture(path: str) -> tuple[tuple[int, int, int], Range | None]:
    """Its upright shape, with one channel or three; and its extremes, if it has more than eight bits."""
    with _opened(path) as picture:
        # Pillow gives a TIFF's size upright already. Searching a PNG for the tag would decode the pixels.
        tagged = "exif" in picture.info if picture.format == "PNG" else picture.format != "TIFF"
        turned = tagged and picture.getexif().get(_ORIENTATION) in _QUARTER_TURNS
        width, height = picture.size[::-1] if turned else picture.size
        shape = 1 if picture.mode[0] in "1LIF" else 3, height, width
        deep = _deep_pixels(picture, path)
    return shape, None if deep is None else _extremes(deep)


def range_for(extremes: Iterable[Range]) -> Range:
    """Black and white for such pictures: a usual bit depth that they fill well enough, or else their extremes."""
    lows, highs = zip(*extremes, strict=True)
    low, high = min(lows), max(highs)
    if low < high and (low < 0 or high - low < high / 8 or high < 1 / 16):
        return low, high
    return 0.0, next((float(white) for white in _WHITES if high <= white), high)


def load_picture(path: str, shape: tuple[int, ...], layout: Layout) -> tuple[Array, str]:
    """Upright, on white where it is transparent, and stretched to the shape. Also returns a doubt about it, or "".

    The values are uint16 for a layout with a `pixel_range`, and uint8 otherwise.
    """
    channels, height, width = shape
    if channels not in _MODES:
        raise DataError(f"{path}: an image has 1, 3 or 4 channels, but the model expects {channels}.")
    pillow = require("PIL.Image", "images")
    with _opened(path) as picture:
        is_stack = picture.format != "MPO" and getattr(picture, "is_animated", False)  # a photo may hold its preview
        doubt = "has several pages or frames, of which only the first is read" if is_stack else ""
        deep = _deep_pixels(picture, path) if layout.version > 1 or picture.mode == "F" else None
        if deep is not None:
            pixels, scale_doubt = _from_deep(deep, shape, layout.pixel_range)
            return pixels, scale_doubt or doubt
        picture = _upright(picture)
        if picture.mode.startswith("I"):  # version 1 takes any such file to use all of 16 bits
            picture = pillow.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
        if picture.has_transparency_data and channels != 4:
            picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert(_MODES[channels]).resize((width, height), pillow.Resampling.BILINEAR)
        pixels = np.asarray(picture).reshape(height, width, channels).transpose(2, 0, 1)
    return pixels * np.uint16(257) if layout.pixel_range else pixels, doubt


def _upright(picture: Any) -> Any:
    return require("PIL.ImageOps", "images").exif_transpose(picture)


def _deep_pixels(picture: Any, path: str) -> Array | None:
    """(H, W, C), upright and as stored; None for a picture of eight bits or fewer."""
    if picture.mode[0] in "IF":
        is_unsigned = picture.format == "TIFF" and picture.tag_v2.get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED
        pixels = np.asarray(_upright(picture))[..., None]
        return pixels.view(np.uint32) if is_unsigned and pixels.dtype == np.int32 else pixels
    if not any(_DEEP_COLOUR.search(str(tile.args)) for tile in picture.tile):
        return None
    # Pillow keeps only the high bytes of 16-bit colour. Told of the other byte order, it gives the low ones.
    with _opened(path) as again:
        again.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in again.tile]
        return np.asarray(_upright(picture)).astype(np.uint16) << 8 | np.asarray(_upright(again))


def _other_byte_order(arguments: Any) -> Any:
    if isinstance(arguments, tuple):
        return (_other_byte_order(arguments[0]), *arguments[1:])
    return _DEEP_COLOUR.sub(lambda found: found[1] + ("L" if found[2] == "B" else "B"), arguments)


def _extremes(pixels: Array) -> Range:
    colours = pixels[..., :3][np.isfinite(pixels[..., :3])]
    if (saturated := colours == 65535).sum() < colours.size / 100:  # a sensor's hot pixels tell nothing of the rest
        colours = colours[~saturated]
    return (float(colours.min()), float(colours.max())) if colours.size else (0.0, 0.0)


def _from_deep(pixels: Array, shape: tuple[int, ...], trained: Range | None) -> tuple[Array, str]:
    (channels, height, width), (darkest, brightest) = shape, _extremes(pixels)
    low, high = trained or range_for([(0.0, brightest)])
    doubt = ""
    if trained and max(low - darkest, brightest - high) > (high - low) / 10:
        doubt = (
            f"has values from {darkest:g} to {brightest:g}, and is clipped to the training range, {low:g} to {high:g}"
        )
    elif not trained and high not in (1, 65535):
        doubt = f"has more than eight bits, unlike the training images, and is read with {high:g} as white"
    colours = np.nan_to_num((pixels[..., :3] - np.float64(low)) / (high - low)).clip(0, 1).astype(np.float32)
    alpha = pixels[..., 3:] / np.float32(65535) if pixels.shape[2] == 4 else np.ones_like(colours[..., :1])
    colours = np.broadcast_to(colours if channels == 4 else colours * alpha + (1 - alpha), (*pixels.shape[:2], 3))
    planes = [colours @ _LUMA] if channels == 1 else [*colours.transpose(2, 0, 1), alpha[..., 0]][:channels]
    pillow = require("PIL.Image", "images")
    resized = np.array(
        [pillow.fromarray(plane).resize((width, height), pillow.Resampling.BILINEAR) for plane in planes]
    )
    dtype = np.uint16 if trained else np.uint8
    return np.rint(resized.clip(0, 1) * np.iinfo(dtype).max).astype(dtype), doubt
