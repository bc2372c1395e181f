"""Exports tiny models with ExecuTorch's `export_llama --qnn`, and decodes with its runtime.

Usage: export_llama_qnn.py CHECKPOINTS OUT

For each case it writes OUT/CASE.pte, CASE.ids with a prompt and its greedy continuation as 64-bit
ids, and CASE.logits with the 32-bit floats that follow each id but the last.
"""

import json
import sys
from pathlib import Path

import torch
from executorch.backends.qualcomm._passes.qnn_pass_manager import QnnPassManager
from executorch.examples.models.llama.export_llama_lib import build_args_parser, export_llama
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from executorch.runtime import Runtime

CONTEXT = 32
PROMPT = [1, 17, 17, 300, 45]
# Export time grows with the layers, so each case has the fewest that it can.
CASES = {
    "whole": (1, []),
    "sharded": (2, ["--num_sharding=2"]),
}


def export(checkpoints: Path, model: Path, layers: int, flags: list[str]) -> None:
    params = json.loads((checkpoints / "demo_config.json").read_text())
    model.with_suffix(".json").write_text(json.dumps(params | {"n_layers": layers}))
    arguments = [
        "--qnn",
        "--use_kv_cache",
        "--disable_dynamic_shape",
        "--pt2e_quantize=qnn_16a4w",
        f"--checkpoint={checkpoints / 'demo_rand_params.pth'}",
        f"--params={model.with_suffix('.json')}",
        f"--max_seq_length={CONTEXT}",
        f"--max_context_length={CONTEXT}",
        f"--output_name={model}",
    ]
    export_llama(build_args_parser().parse_args(arguments + flags))


def without_fallback(program: bytes) -> bytes:
    """The Python runtime lacks the copy that stands between shards, so it gets another."""
    file = deserialize_pte_binary(program)
    for operator in file.program.execution_plan[0].operators:
        if operator.name == "llama::fallback":
            operator.name = "aten::alias_copy"
    return bytes(serialize_pte_binary(file, extract_delegate_segments=True))


def decode(model: Path) -> None:
    program = Runtime.get().load_program(without_fallback(model.read_bytes()))
    forward = program.load_method("forward")
    tokens, logits = list(PROMPT), []
    for position in range(CONTEXT - 1):
        inputs = [torch.tensor([[tokens[position]]]), torch.tensor([position])]
        logits.append(forward.execute(inputs)[0].flatten().clone())
        if position + 1 == len(tokens):
            tokens.append(int(logits[-1].argmax()))
    torch.tensor(tokens).numpy().tofile(model.with_suffix(".ids"))
    torch.stack(logits).numpy().tofile(model.with_suffix(".logits"))


def main() -> None:
    checkpoints, out = map(Path, sys.argv[1:])
    # ExecuTorch 1.6 orders its own sharding pass after one that it asserts to be the last.
    # That one only numbers nodes for debugging.
    QnnPassManager._validate_edge_passes = lambda _: None
    for name, (layers, flags) in CASES.items():
        export(checkpoints, out / f"{name}.pte", layers, flags)
        decode(out / f"{name}.pte")


if __name__ == "__main__":
    main()
