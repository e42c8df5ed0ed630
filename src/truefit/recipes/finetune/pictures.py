"""Opening a picture as a viewer shows it, and varying it for training."""

import math
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from truefit.recipes.finetune.read_context import BadSample
from truefit.recipes.finetune.wording import cause_of

# Some of these cannot be read. They are pictures all the same, and must not be passed over in silence.
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .heic .heif .jxl .jp2 .dng".split()  # noqa: SIM905
)
MOST_PIXELS = 150_000_000
USUAL_SIDE = 512

# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_BYTES_FOR_A_PIXEL = 12  # Pillow keeps four, and a conversion holds up to three pictures
_WIDEST = 20
_LEAST_AREA, _MOST_STRETCH = 0.75, 1.15


def memory_to_decode(path: Path, side: int) -> int:
    """From the file's header alone."""
    with _opened(path, side) as picture:
        return picture.width * picture.height * _BYTES_FOR_A_PIXEL


def open_picture(path: Path, side: int) -> Image.Image:
    """Upright, in RGB, on white. A large one is shrunk by a whole factor, to no less than `side` either way."""
    with _opened(path, side) as file:
        ImageOps.exif_transpose(file, in_place=True)
        picture = _in_rgb(file)
    # A processor that brings the short side to a size would make a thin strip enormous.
    width, height = min(picture.width, _WIDEST * picture.height), min(picture.height, _WIDEST * picture.width)
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.reduce(max(min(width, height) // side, 1), (left, top, left + width, top + height))


def varied(picture: Image.Image, *, flip: bool) -> Image.Image:
    """A random crop, and a mirror image half of the time. A Task seeds Python's generator for each sample."""
    area, stretch = random.uniform(_LEAST_AREA, 1), _MOST_STRETCH ** random.uniform(-1, 1)
    width = max(round(picture.width * min(math.sqrt(area * stretch), 1)), 1)
    height = max(round(picture.height * min(math.sqrt(area / stretch), 1)), 1)
    left, top = random.randint(0, picture.width - width), random.randint(0, picture.height - height)
    picture = picture.crop((left, top, left + width, top + height))
    return ImageOps.mirror(picture) if flip and random.random() < 0.5 else picture


@contextmanager
def _opened(path: Path, side: int) -> Iterator[Image.Image]:
    too_large = BadSample(f"it has over {MOST_PIXELS:,} pixels, the limit. Make it smaller")
    Image.init()
    try:
        if not path.is_file():
            raise BadSample("there is no such file")
        # Pillow warns of large pictures, and of faults in metadata that it then does without.
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as picture,
        ):
            if picture.width * picture.height > MOST_PIXELS:
                raise too_large
            picture.draft(None, (side, side))  # a JPEG is then decoded at a fraction of its size
            yield picture
    except (BadSample, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadSample("it is no picture in a format that is read. Save it as JPEG or PNG") from None
    except Exception as error:  # decoders raise errors of many classes
        raise BadSample(f"it cannot be read: {cause_of(error)}") from None


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "F":
        raise BadSample("its pixels are floating-point numbers, whose range is not known. Save it with 8 or 16 bits")
    if picture.mode.startswith("I"):  # Pillow would cut 16 bits off at 255
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    picture, white = picture.convert("RGBA"), Image.new("RGB", picture.size, "white")
    white.paste(picture, mask=picture)
    return white
