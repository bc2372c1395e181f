"""Runs both methods of each file on ExecuTorch's runtime, as its static runner calls them.

The arguments are a file of 64-bit token ids and the programs. `X.pte` gives `X.kv_forward` and
`X.prefill_forward`, with the raw logits of every position.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.runtime import Runtime
from numpy.typing import NDArray

ATTEND = 65535


def metadata(program: Any, name: str) -> int:
    """Zero if the program does not state it."""
    return int(program.load_method(name).execute([])[0]) if name in program.method_names else 0


def run(program: Any, name: str, tokens: NDArray[np.int32]) -> bytes:
    method = program.load_method(name)
    layers = metadata(program, "get_n_self_layers") or metadata(program, "get_n_layers")
    bits = metadata(program, "get_kv_io_bit_width")
    window = metadata(program, "get_sliding_window")
    first_cache = 4 if window else 3
    count = first_cache + 2 * layers
    shapes = [method.metadata.input_tensor_meta(i).sizes() for i in range(count)]
    *_, width, context = shapes[1]
    caches = [np.zeros(shape, f"uint{bits}") for shape in shapes[first_cache:]]

    logits = b""
    for start in range(0, len(tokens), width):
        span = slice(start, start + width)
        mask = np.zeros(shapes[1], np.uint16)
        mask[..., :start] = ATTEND
        mask[..., context - width :] = ATTEND * np.tri(width, dtype=np.uint16)
        positions = np.arange(start, start + width, dtype=np.int32)
        masks = [mask]
        if window:
            columns = np.concatenate([np.arange(context - width), positions])
            masks.append(mask * (positions[:, None] - columns < window))
        inputs = [tokens[None, span], *masks, positions[None], *caches]
        outputs = [it.numpy() for it in method.execute([torch.from_numpy(it) for it in inputs])]
        logits += outputs[0].tobytes()
        for layer in range(layers):
            caches[layer][..., span] = outputs[1 + layer]
            caches[layers + layer][..., span, :] = outputs[1 + layers + layer]
    return logits


def main() -> None:
    tokens = np.fromfile(sys.argv[1], np.uint64).astype(np.int32)
    for path in map(Path, sys.argv[2:]):
        program = Runtime.get().load_program(path)
        for name in ["kv_forward", "prefill_forward"]:
            path.with_suffix(f".{name}").write_bytes(run(program, name, tokens))


if __name__ == "__main__":
    main()
