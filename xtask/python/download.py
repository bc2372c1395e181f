"""Usage: download.py REPOSITORY FOLDER PATTERN...

Downloads file by file. `snapshot_download` first resolves the branch to a commit, and fails behind
a mirror that names a commit which it no longer has.
"""

import sys

from huggingface_hub import hf_hub_download, list_repo_files
from huggingface_hub.utils import filter_repo_objects


def main(repository: str, folder: str, *patterns: str) -> None:
    for name in filter_repo_objects(list_repo_files(repository), allow_patterns=list(patterns)):
        hf_hub_download(repository, name, local_dir=folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
