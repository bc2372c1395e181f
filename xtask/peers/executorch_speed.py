"""Times ExecuTorch's runtime on a language model for XNNPACK, and checks a greedy answer.

Usage: executorch_speed.py FILE THREADS PROMPT_TOKENS NEW_TOKENS PROMPT_IDS ANSWER_IDS

The timed calls are those of `ptero-run bench`. Prints one JSON object.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from executorch.extension.pybindings import portable_lib
from executorch.kernels import quantized  # noqa: F401
from executorch.runtime import Runtime

RUNS = 3


def status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


file = sys.argv[1]
threads, prompt_tokens, new_tokens = map(int, sys.argv[2:5])
question, answer = map(json.loads, sys.argv[5:7])
torch.set_num_threads(1)
portable_lib._unsafe_reset_threadpool(threads)
runtime = Runtime.get()

# Python and PyTorch are no part of the runtime, so their memory is left out.
Path("/proc/self/clear_refs").write_text("5")
before = status_mib("VmRSS:")
start = time.perf_counter()
program = runtime.load_program(file)
method = program.load_method("forward")
load = time.perf_counter() - start


def forward(ids: list[int], position: int) -> tuple[torch.Tensor, float]:
    """The last token's logits, and the seconds within the runtime."""
    inputs = [torch.tensor([ids]), torch.tensor([position])]
    start = time.perf_counter()
    logits = method.execute(inputs)[0]
    seconds = time.perf_counter() - start
    return logits.reshape(-1, logits.shape[-1])[-1], seconds


def run() -> tuple[float, float]:
    logits, prefill = forward(list(range(1, prompt_tokens + 1)), 0)
    decode = 0.0
    for position in range(prompt_tokens, prompt_tokens + new_tokens):
        logits, seconds = forward([int(logits.argmax())], position)
        decode += seconds
    return prompt_tokens / prefill, new_tokens / decode


prefills, decodes = zip(*[run() for _ in range(1 + RUNS)][1:], strict=True)
memory = status_mib("VmHWM:") - before


def along_answer(prompt_calls: list[list[int]]) -> torch.Tensor:
    """The logits before each token of the answer, so that one near tie hides no other."""
    position = 0
    rows = []
    for ids in prompt_calls + [[token] for token in answer[:-1]]:
        rows.append(forward(ids, position)[0].clone())
        position += len(ids)
    return torch.stack(rows[-len(answer) :])


def gaps_of(picks: list[int]) -> list[float]:
    return [float(row.max() - row[pick]) for row, pick in zip(reference, picks, strict=True)]


reference = along_answer([question])
gaps = gaps_of(answer)
# An activation that rounds the other way moves the logits, so ExecuTorch differs from itself too.
own_gaps = gaps_of(along_answer([[token] for token in question]).argmax(1).tolist())

report = {
    "load_s": load,
    "prefill_tokens_per_s": statistics.median(prefills),
    "decode_tokens_per_s": statistics.median(decodes),
    "peak_mib": memory,
    "same_tokens": gaps.count(0),
    "largest_gap": max(gaps),
    "own_same_tokens": own_gaps.count(0),
    "own_largest_gap": max(own_gaps),
}
print(json.dumps(report))
