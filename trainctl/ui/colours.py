"""The colours of attributions and images, shared by the terminal, HTML and PNG."""

import numpy as np

from trainctl.core.arrays import Array

# Orange against blue can be told apart with any common form of colour blindness.
RAISES = (232, 98, 40)
LOWERS = (58, 128, 226)
NEUTRAL = (247, 247, 247)


def signed_colours(weights: Array, percentile: float = 100) -> Array:
    """RGB bytes (…, 3) for each weight, at full strength from that percentile of the magnitudes."""
    weights = np.nan_to_num(weights)
    magnitudes = np.abs(weights)
    full = np.percentile(magnitudes, percentile) or magnitudes.max() or 1.0
    strength = np.minimum(magnitudes / full, 1)[..., None]
    hue = np.where((weights > 0)[..., None], RAISES, LOWERS)
    return np.asarray(strength * hue + (1 - strength) * np.array(NEUTRAL)).round().astype(np.uint8)


def heat_colours(weights: Array) -> Array:
    """As `signed_colours`, but a few extreme pixels do not wash out the rest of a map."""
    return signed_colours(weights, percentile=99.5)


def image_colours(image: Array) -> Array:
    """RGB bytes (H, W, 3) of a (C, H, W) input. Values outside [0, 1] are stretched into it."""
    image = np.nan_to_num(image.astype(np.float32))
    channels = image if len(image) == 3 else image.mean(axis=0, keepdims=True).repeat(3, axis=0)
    low, high = min(channels.min(), 0), max(channels.max(), 1)
    return np.asarray((channels.transpose(1, 2, 0) - low) / (high - low) * 255).round().astype(np.uint8)


def hex_colour(colour: Array | tuple[int, int, int]) -> str:
    return "#" + bytes(map(int, colour)).hex()
