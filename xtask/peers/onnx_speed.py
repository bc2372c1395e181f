"""Time all-MiniLM-L6-v2 at 8 bits in ONNX Runtime, at the batch size that suits it best.

Usage: onnx_speed.py TOKENS THREADS
"""

import json
import statistics
import sys
import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

PASSAGES = 32
RUNS = 3


def main() -> None:
    tokens, threads = map(int, sys.argv[1:])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(file, options)
    # One thread's own time does not count what other programs take.
    clock = time.process_time if threads == 1 else time.perf_counter

    def seconds(batch: int) -> float:
        ids = (np.arange(batch * tokens) * 7919 % 30000).reshape(batch, tokens)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        session.run(None, inputs)
        start = clock()
        for _ in range(PASSAGES // batch):
            session.run(None, inputs)
        return clock() - start

    best = min(statistics.median(seconds(batch) for _ in range(RUNS)) for batch in (1, 4, 16))
    print(json.dumps({"passages_per_s": PASSAGES / best}))


if __name__ == "__main__":
    main()
