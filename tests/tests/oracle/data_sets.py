"""Write Parquet files with `pyarrow`, and fetch them as `huggingface_hub` does.

`write FOLDER` makes a data set with WikiText's layout, and one conversation in each codec.
`fetch ID FILE` asks the hub at HF_ENDPOINT about a data set, and prints the path of one file.
"""

# mypy: ignore-missing-imports

import sys
from pathlib import Path

import huggingface_hub
import pyarrow
import pyarrow.parquet

CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
CHAT = {
    "id": 7,
    "image": b"\xff\xd8",
    "messages": [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "hello", "tool_calls": [CALL]},
    ],
}


def write(folder: Path) -> None:
    config = folder / "wikitext" / "wikitext-2-raw-v1"
    config.mkdir(parents=True)
    for name, rows in [
        ("train-00000-of-00002", ["", " = Boats = \n", *["the red boat sails\n"] * 2000]),
        ("train-00001-of-00002", ["never needed"]),
        ("test-00000-of-00001", ["the blue river runs\n"] * 50),
    ]:
        table = pyarrow.table({"text": rows})
        pyarrow.parquet.write_table(table, config / f"{name}.parquet", row_group_size=16)  # type: ignore[no-untyped-call, unused-ignore]
    for codec in ["none", "snappy", "gzip", "zstd", "lz4"]:
        table = pyarrow.Table.from_pylist([CHAT])
        pyarrow.parquet.write_table(table, folder / f"{codec}.parquet", compression=codec)  # type: ignore[no-untyped-call, unused-ignore]


def fetch(data_set: str, file: str) -> None:
    commit = huggingface_hub.dataset_info(data_set).sha
    print(huggingface_hub.hf_hub_download(data_set, file, repo_type="dataset", revision=commit))


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write(Path(sys.argv[2]))
    else:
        fetch(*sys.argv[2:])
