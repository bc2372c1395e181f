"""Turns the pictures that Python programs hold into the `data:` URLs that a request takes."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from . import _native
from ._types import Path, SettingError


class Pixels(Protocol):
    """A Pillow image, or a NumPy array of `uint8` with the shape `(height, width[, channels])`."""

    @property
    def __array_interface__(self) -> dict[str, Any]: ...


Picture = Path | bytes | bytearray | memoryview | Pixels
"""A JPEG, PNG or WebP file by its path, its bytes or a `data:` URL; or pixels."""


def urls(pictures: Picture | Sequence[Picture]) -> list[str]:
    listed = pictures if isinstance(pictures, list | tuple) else [pictures]
    return [_url(picture) for picture in listed]


def with_urls(messages: Any) -> Any:
    """Converts each part `{"type": "image", "image": picture}`.

    A `str` there is never opened as a path, as messages may come from someone else.
    """

    def part(it: Any) -> Any:
        is_picture = isinstance(it, Mapping) and not isinstance(it.get("image"), str | None)
        return {**it, "image": _url(it["image"])} if is_picture else it

    def message(it: Any) -> Any:
        has_parts = isinstance(it, Mapping) and isinstance(it.get("content"), list | tuple)
        return {**it, "content": list(map(part, it["content"]))} if has_parts else it

    return list(map(message, messages)) if isinstance(messages, list | tuple) else messages


def _url(picture: Any) -> str:
    if isinstance(picture, str) and picture.lower().startswith(("data:", "http://", "https://")):
        return picture
    return "data:application/octet-stream;base64," + base64.b64encode(_file(picture)).decode()


def _file(picture: Any) -> bytes:
    if isinstance(picture, str | os.PathLike):
        return _native.read_picture(picture)
    if isinstance(picture, bytes | bytearray | memoryview):
        return bytes(picture)
    if hasattr(picture, "getexif"):
        return _pillow_file(picture)
    shape = getattr(picture, "shape", ())
    if str(getattr(picture, "dtype", "")) != "uint8" or len(shape) not in (2, 3):
        raise SettingError(
            f"this {type(picture).__name__} is no picture; give a path, a file's bytes, "
            "a Pillow image, or a uint8 array of the shape (height, width, channels)"
        )
    height, width, channels = (*shape, 1)[:3]
    return _native.picture_of_pixels(width, height, channels, picture.tobytes())


def _pillow_file(image: Any) -> bytes:
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # Pillow's conversion would clip these levels, where it should scale them.
        file = io.BytesIO()
        image.save(file, "PNG")
        return file.getvalue()
    has_alpha = image.mode in ("RGBA", "RGBa", "LA", "PA") or "transparency" in image.info
    mode = "RGBA" if has_alpha else "RGB"
    pixels = image.convert(mode).tobytes()
    return _native.picture_of_pixels(image.width, image.height, len(mode), pixels)
