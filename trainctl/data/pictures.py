"""Picture files as uint8 arrays of (C, H, W). Needs Pillow."""

import contextlib
import os
import struct
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.examples import Array
from trainctl.core.extras import require
from trainctl.data import limits
from trainctl.data.files import open_bytes

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Pillow would hand EPS to another program
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


def is_picture(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def list_files(folder: str) -> list[str]:
    """At any depth, sorted, without what systems hide."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.")

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not is_hidden(name)]
        found += [os.path.join(parent, name) for name in names if not is_hidden(name)]
    return sorted(found)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    pillow = require("PIL.Image", "images")
    too_large = DataError(f"{path} has more than {limits.IMAGE_PIXELS:,} pixels, the limit for a picture.")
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
            raise DataError(f"{path} is not a picture in one of the formats {', '.join(_FORMATS)}.") from None
        except (OSError, ValueError, SyntaxError, TypeError, EOFError, OverflowError, struct.error) as error:
            raise DataError(f"{path} is a damaged picture: {error}.") from None


def picture_shape(path: str) -> tuple[int, int, int]:
    """One channel for grey and three for colour. Most formats tell this without being decoded."""
    with _opened(path) as picture:
        has_exif = picture.format != "PNG" or "exif" in picture.info  # searching a PNG for it would decode the pixels
        turned = has_exif and picture.getexif().get(_ORIENTATION) in _QUARTER_TURNS
        width, height = picture.size[::-1] if turned else picture.size
        return 1 if picture.mode[0] in "1LIF" else 3, height, width


def load_picture(path: str, shape: tuple[int, ...]) -> Array:
    """Upright, as a viewer shows it, on white where it is transparent, and stretched to the shape."""
    channels, height, width = shape
    if channels not in _MODES:
        raise DataError(f"{path}: a picture has 1, 3 or 4 channels, and the model reads {channels}.")
    pillow = require("PIL.Image", "images")
    with _opened(path) as picture:
        picture = require("PIL.ImageOps", "images").exif_transpose(picture)
        if picture.mode.startswith("I"):  # 16 bits, which Pillow would clip to 255 rather than scale
            picture = pillow.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
        if picture.mode == "F":
            raise DataError(f"{path} has floating-point pixels, whose range is unknown. Use source: npz.")
        if picture.has_transparency_data and channels != 4:
            picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert(_MODES[channels]).resize((width, height), pillow.Resampling.BILINEAR)
        return np.asarray(picture).reshape(height, width, channels).transpose(2, 0, 1)
