"""Calls the methods of any `.pte` file on NumPy's arrays."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from . import _native
from ._model import _load_options
from ._types import Error, LoadOptions, Path

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray
    from typing_extensions import Unpack


def load_module(path: Path, **options: Unpack[LoadOptions]) -> Module:
    """Opens any `.pte` file on the backend that it was made for."""
    return Module(_native.Module(path, _load_options(options)))


class Module:
    """A loaded file, from `load_module`. A method keeps its state from one call to the next."""

    def __init__(self, native: _native.Module) -> None:
        self._native = native
        self.backend: str = native.backend
        """`cpu`, `qnn` or `qnn-emulator`."""
        self.methods: list[str] = native.methods
        """The names of the methods that compute something."""
        for warning in native.warnings:
            warnings.warn(warning, stacklevel=3)

    def call(self, *inputs: ArrayLike, method: str | None = None) -> list[NDArray[Any]]:
        """Runs `method`, or else `forward` or the only one.

        Floats go in and come out as floats, even where the method works on integer codes.
        """
        try:
            import numpy as np
        except ImportError as error:
            raise Error("calling a method needs NumPy; run `pip install numpy`") from error
        given = []
        for array in map(np.asarray, inputs):
            kind, size = array.dtype.kind, array.dtype.itemsize
            name = f"{kind}{8 * size}" if kind in "fiu" else array.dtype.name
            little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
            given.append((name, list(array.shape), little_endian.tobytes()))
        return [
            np.frombuffer(data, _numpy_name(name)).reshape(shape)
            for name, shape, data in self._native.call(method, given)
        ]

    def close(self) -> None:
        """Releases the module, once the call that is under way has ended."""
        self._native.close()

    def __enter__(self) -> Module:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _numpy_name(name: str) -> str:
    return name if name == "bool" else f"<{name[0]}{int(name[1:]) // 8}"
