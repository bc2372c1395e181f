"""Print the KL of llama.cpp's quantized weights from the float model, as `ptero eval` takes it.

The weights are dequantized by llama.cpp's own `gguf` package and run in `transformers`, so their
activations are float. Each file gives one line: its KL, and the bytes of its weights.
"""

import sys
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, WINDOW = 8, 512


def matrices(path: str) -> dict[str, np.ndarray]:
    tensors = gguf.GGUFReader(path).tensors
    return {
        it.name: gguf.dequantize(it.data, it.tensor_type) for it in tensors if len(it.shape) == 2
    }


def key(row: np.ndarray) -> int:
    return hash(row.astype(np.float16).tobytes())


def main() -> None:
    if len(sys.argv) < 5:
        sys.exit("usage: llama_cpp_kl.py MODEL TEXT F16_GGUF QUANTIZED_GGUF...")
    folder, text, float_file, *files = sys.argv[1:]
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(folder)(Path(text).read_text()).input_ids
    windows = torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, 1, WINDOW)
    expected = [model(window).logits[0].log_softmax(-1) for window in windows]

    # llama.cpp renames, splits and reorders the weights, so each row is found by its values.
    places = {
        key(row): (name, index)
        for name, matrix in matrices(float_file).items()
        for index, row in enumerate(matrix)
    }
    weights = [it.numpy() for it in model.parameters() if it.dim() == 2]
    sources = [[places[key(row)] for row in weight] for weight in weights]
    for file in files:
        quantized = matrices(file)
        for weight, rows in zip(weights, sources, strict=True):
            weight[:] = [quantized[name][index] for name, index in rows]
        total = 0.0
        for window, reference in zip(windows, expected, strict=True):
            actual = model(window).logits[0].log_softmax(-1)
            total += float((reference.exp() * (reference - actual)).sum(-1).mean())
        print(total / WINDOWS, sum(int(it.n_bytes) for it in gguf.GGUFReader(file).tensors))


if __name__ == "__main__":
    main()
