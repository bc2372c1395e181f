"""Hands what lives in memory to the `ptero` command, as files."""

import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any


def as_file(model: Any, output: Any, folder: str) -> Any:
    """The path of `model`. A program from `torch.export` is saved in `folder` first."""
    if isinstance(model, str | bytes | os.PathLike):
        return model
    if not hasattr(model, "graph_signature"):
        raise TypeError(
            f"cannot export a {type(model).__name__}; give a path, or the result of "
            "`torch.export.export(model.eval(), example)`"
        )
    # The model is named after its file.
    stem = os.path.basename(os.fsdecode(output)).split(".")[0] or "model"
    path = os.path.join(folder, f"{stem}.pt2")
    import_module("torch.export").save(model, path)
    return path


def with_files(options: dict[str, Any], folder: str) -> dict[str, Any]:
    """`options`, with arrays to calibrate on saved in `folder`, and with shapes as text."""
    options = dict(options)
    samples = options.get("calibration")
    if hasattr(samples, "shape"):
        samples = {"arr_0": samples}
    if isinstance(samples, Mapping):
        options["calibration"] = os.path.join(folder, "samples.npz")
        arrays = {name: _array(values) for name, values in samples.items()}
        import_module("numpy").savez(options["calibration"], **arrays)
    elif isinstance(samples, list | tuple) and any(_is_sample(it) for it in samples):
        # Each item has the inputs of one call.
        calls = [it if isinstance(it, list | tuple) else (it,) for it in samples]
        columns = {f"arr_{index}": it for index, it in enumerate(zip(*calls, strict=True))}
        return with_files({**options, "calibration": columns}, folder)
    if isinstance(shapes := options.get("shape"), Mapping):
        options["shape"] = [f"{name}={','.join(map(str, it))}" for name, it in shapes.items()]
    return options


def _is_sample(item: Any) -> bool:
    return hasattr(item, "shape") or isinstance(item, list | tuple)


def _array(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return import_module("numpy").stack([_array(it) for it in values])
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # NumPy has no bfloat16.
        return (values.float() if values.is_floating_point() else values).numpy()
    return values
