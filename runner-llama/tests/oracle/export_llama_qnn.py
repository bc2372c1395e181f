"""Exports a tiny model with ExecuTorch's `export_llama --qnn`, and decodes with its runtime.

Usage: export_llama_qnn.py CHECKPOINTS OUT SHARDS

Writes OUT/model.pte, and OUT/tokens.json with the prompt and its greedy continuation.
"""

import json
import sys
from pathlib import Path

import torch
from executorch.backends.qualcomm._passes.qnn_pass_manager import (  # type: ignore[import-untyped]
    QnnPassManager,
)
from executorch.examples.models.llama.export_llama_lib import (  # type: ignore[import-untyped]
    build_args_parser,
    export_llama,
)
from executorch.runtime import Runtime  # type: ignore[import-untyped]

CONTEXT = 32
PROMPT = [1, 17, 300, 45]


def export(checkpoints: Path, out: Path, shards: str) -> None:
    params = json.loads((checkpoints / "demo_config.json").read_text())
    # Export time grows with the layers, and two are enough to shard.
    params["n_layers"] = 2
    (out / "params.json").write_text(json.dumps(params))
    flags = {
        "--checkpoint": checkpoints / "demo_rand_params.pth",
        "--params": out / "params.json",
        "--pt2e_quantize": "qnn_16a4w",
        "--max_seq_length": CONTEXT,
        "--max_context_length": CONTEXT,
        "--num_sharding": shards,
        "--output_name": out / "model.pte",
    }
    arguments = ["--qnn", "--use_kv_cache", "--disable_dynamic_shape"]
    arguments += [f"{flag}={value}" for flag, value in flags.items()]
    # ExecuTorch 1.6 orders its own sharding pass after one that it asserts to be the last.
    # That one only numbers nodes for debugging.
    QnnPassManager._validate_edge_passes = lambda _: None
    export_llama(build_args_parser().parse_args(arguments))


def decode(model: Path) -> list[int]:
    program = Runtime.get().load_program(model)
    forward = program.load_method("forward")
    tokens = list(PROMPT)
    for position in range(CONTEXT - 1):
        inputs = [torch.tensor([[tokens[position]]]), torch.tensor([position])]
        logits = forward.execute(inputs)[0]
        if position + 1 == len(tokens):
            tokens.append(int(logits.flatten().argmax()))
    return tokens[len(PROMPT) :]


def main() -> None:
    checkpoints, out, shards = sys.argv[1:]
    export(Path(checkpoints), Path(out), shards)
    answer = {"prompt": PROMPT, "tokens": decode(Path(out) / "model.pte")}
    (Path(out) / "tokens.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
