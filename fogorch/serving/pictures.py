"""From a picture to a model's input, and back to its colours."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fogorch.errors import InputError
from fogorch.serving.models.base import ANY_SIZE, DATATYPES, Signature, Spec, Tensors

MAX_PIXELS = 40_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM")
_USUAL_SIDE = 224
_MODES = {1: "L", 3: "RGB"}


def decode(data: bytes) -> Image.Image:
    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return ImageOps.exif_transpose(picture).convert("RGB")
    except UnidentifiedImageError:
        raise InputError(f"that is no picture in one of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise InputError(f"a picture can have {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # noqa: BLE001 - Damaged metadata makes Pillow raise all kinds.
        raise InputError(f"the picture is broken: {error}") from None


@dataclass(frozen=True, slots=True)
class Preprocessor:
    """A model's one input, as a picture. Whole numbers are colours as they are, and others are normalised."""

    spec: Spec
    has_channels_first: bool
    scale: NDArray[np.floating]
    offset: NDArray[np.floating]

    @classmethod
    def of(cls, signature: Signature) -> "Preprocessor":
        spec = signature.inputs[0] if len(signature.inputs) == 1 else None
        shape = (
            spec.shape[-3:] if spec and len(spec.shape) in (3, 4) and spec.datatype != "BYTES" else (0, 0, 0)
        )
        if not {shape[0], shape[2]} & _MODES.keys() and shape[0] == ANY_SIZE:
            shape = (3, *shape[1:])  # As some exporters leave it.
        if not spec or not (channels := next((size for size in (shape[0], shape[2]) if size in _MODES), 0)):
            has = ", ".join(map(str, signature.inputs))
            raise InputError(f"the model takes {has}, which is no picture with 1 or 3 channels")
        is_raw, is_grey = DATATYPES[spec.datatype].kind != "f", channels == 1
        mean, std = (np.array(each, np.float32) for each in (signature.mean, signature.std))
        if is_raw or (is_grey and len(mean) > 1):
            mean, std = np.zeros(1, np.float32), np.full(1, 1 / 255 if is_raw else 1, np.float32)
        return cls(spec, shape[0] == channels, (1 / (255 * std))[:, None, None], (-mean / std)[:, None, None])

    def inputs(self, picture: Image.Image) -> Tensors:
        """The whole picture is stretched to the model's size, since what matters may be at its edge."""
        shape, dtype = self.spec.shape[-3:], DATATYPES[self.spec.datatype]
        channels, height, width = shape if self.has_channels_first else (shape[2], *shape[:2])
        size = picture.size if dtype.kind != "f" else (_USUAL_SIDE, _USUAL_SIDE)
        size = (size[0] if width == ANY_SIZE else width, size[1] if height == ANY_SIZE else height)
        resized = picture.convert(_MODES.get(channels, "RGB")).resize(size, Image.Resampling.BILINEAR)
        planes = np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)
        planes = planes * self.scale + self.offset if dtype.kind == "f" else planes
        array = np.ascontiguousarray(planes if self.has_channels_first else planes.transpose(1, 2, 0), dtype)
        return {self.spec.name: array[None] if len(self.spec.shape) == 4 else array}

    def planes(self, inputs: Tensors) -> NDArray[Any] | None:
        """By channel, row and column, as the model gets them. None for a batch of several."""
        array = inputs[self.spec.name]
        if array.shape[:-3] not in ((), (1,)) or not array.size:
            return None
        array = array.reshape(array.shape[-3:])
        array = array if self.has_channels_first else array.transpose(2, 0, 1)
        return array if len(array) in _MODES else None

    def colours(self, planes: NDArray[Any]) -> NDArray[Any]:
        """Undoes the normalisation, and gives colours from 0 to 1."""
        return np.asarray((planes - self.offset) / (255 * self.scale))
