"""The `images` format: photos of any size, colour mode and orientation, as uint8 (C, H, W)."""

import heapq
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from msgspec.structs import replace
from PIL import ExifTags, Image, ImageOps

from fedling.data.blocks import DataError, Reading, hash_of
from fedling.data.spec import DataSpec
from fedling.plan.format import Array

FORMATS = "JPEG", "PNG", "BMP", "WEBP"
LOOKED_AT, MAX_NATIVE_SIDE, PHOTO_SIDE = 50, 256, 64

# Pillow's decoders raise all of these on damaged files.
_DAMAGE = OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError
_TOO_LARGE = MemoryError, Image.DecompressionBombError


def settled(spec: DataSpec, files: Iterable[str]) -> DataSpec:
    """Small images of one size keep it, and grey ones stay grey."""
    sizes, bases = Counter[tuple[int, int]](), set[str]()
    for file in heapq.nsmallest(
        LOOKED_AT, files, lambda file: hash_of(os.fsencode("/".join(file.split("/")[-2:])))
    ):
        with suppress(*_DAMAGE, *_TOO_LARGE), Image.open(file, formats=FORMATS) as image:
            sizes[image.height, image.width] += 1
            bases.add(Image.getmodebase(image.mode))
    usual = (s for s, n in sizes.items() if 2 * n > sizes.total() and max(s) <= MAX_NATIVE_SIDE)
    spec = replace(spec, size=spec.size or next(usual, PHOTO_SIDE))
    colour = "grey" if bases == {"L"} else "rgb"
    return replace(spec, size=spec.sides, colour=colour if spec.colour == "auto" else spec.colour)


def read_image(file: str, reading: Reading) -> Array | None:
    try:
        with open(file, "rb") as stream:  # noqa: PTH123
            image = Image.open(stream, formats=FORMATS)
            # A JPEG decodes several times faster at a half, a quarter or an eighth of its size.
            if min(image.size) >= 4 * (side := max(reading.spec.sides)):
                image.draft(None, (2 * side, 2 * side))
            return _pixels(image, reading.spec)
    except PermissionError:
        raise
    except FileNotFoundError:
        pass
    except _TOO_LARGE:
        reading.skipped["images too large to decode"] += 1
    except _DAMAGE:
        reading.skipped["corrupt images"] += 1
    return None


def pixels_in_memory(image: Image.Image | Array, spec: DataSpec) -> Array:
    if not isinstance(image, Image.Image):
        array = np.asarray(image)
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
            raise DataError("give a Pillow image, or uint8 of shape (height, width[, 3]) in RGB")
        image = Image.fromarray(array)
    return _pixels(image, spec)


def _pixels(image: Image.Image, spec: DataSpec) -> Array:
    """Upright, on white, and cropped about its centre."""
    (height, width), mode = spec.sides, "L" if spec.colour == "grey" else "RGB"
    image.load()
    if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip sixteen bits, and not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, -1).transpose(2, 0, 1)
