"""Finds one model in the cache, and downloads another into it, for `tests/it/main.rs`."""

import sys

from huggingface_hub import hf_hub_download


def main() -> None:
    cached, new = sys.argv[1:]
    print(hf_hub_download(cached, "model.safetensors", local_files_only=True))
    for name in ["config.json", "model.safetensors"]:
        hf_hub_download(new, name)


if __name__ == "__main__":
    main()
