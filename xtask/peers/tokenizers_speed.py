"""Measure `tokenizers` on one thread, as the `encode_speed` example measures ours."""

import json
import os
import sys
import timeit
from pathlib import Path

from tokenizers import Tokenizer

RUNS = 5


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit("usage: tokenizers_speed.py TOKENIZER_JSON TEXT_FILE")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    file, data = sys.argv[1], Path(sys.argv[2]).read_bytes()
    text = data.decode()
    tokenizer = Tokenizer.from_file(file)

    def encode() -> int:
        # The library's fastest way in: it does not track offsets.
        return len(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0])

    load = min(timeit.repeat(lambda: Tokenizer.from_file(file), number=1, repeat=RUNS))
    seconds = min(timeit.repeat(encode, number=1, repeat=RUNS))
    tokens = encode()
    report = {
        "bytes": len(data),
        "tokens": tokens,
        "seconds": seconds,
        "tokens_per_s": tokens / seconds,
        "load_seconds": load,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
