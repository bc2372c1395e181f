"""Print the KL of llama.cpp's quantized weights from the float model, as `ptero eval` takes it.

The weights are dequantized by llama.cpp's own `gguf` package and run in `transformers`, so their
activations are float. Each file gives a line for each text: its KL, and the bytes of its weights.
"""

import argparse
import copy
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512


def matrices(path: str) -> dict[str, np.ndarray]:
    tensors = gguf.GGUFReader(path).tensors
    return {
        it.name: gguf.dequantize(it.data, it.tensor_type) for it in tensors if len(it.shape) == 2
    }


def key(row: np.ndarray) -> int:
    return hash(row.astype(np.float16).tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("float_file", help="the model as an F16 GGUF")
    parser.add_argument("windows", type=int)
    parser.add_argument("--files", nargs="+", required=True, help="quantized GGUFs")
    parser.add_argument("--texts", nargs="+", required=True, type=Path)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = copy.deepcopy(original)
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def kl(window: torch.Tensor) -> float:
        reference, actual = (it(window).logits[0].log_softmax(-1) for it in (original, model))
        return float((reference.exp() * (reference - actual)).sum(-1).mean())

    # llama.cpp renames, splits and reorders the weights, so each row is found by its values.
    places = {
        key(row): (name, index)
        for name, matrix in matrices(args.float_file).items()
        for index, row in enumerate(matrix)
    }
    weights = [it.numpy() for it in model.parameters() if it.dim() == 2]
    sources = [[places[key(row)] for row in weight] for weight in weights]
    for file in args.files:
        quantized = matrices(file)
        for weight, rows in zip(weights, sources, strict=True):
            weight[:] = [quantized[name][index] for name, index in rows]
        size = sum(int(it.n_bytes) for it in gguf.GGUFReader(file).tensors)
        for text in args.texts:
            ids = tokenizer(text.read_text()).input_ids[: args.windows * WINDOW]
            windows = torch.tensor(ids).view(args.windows, 1, WINDOW)
            print(sum(map(kl, windows)) / args.windows, size)


if __name__ == "__main__":
    main()
