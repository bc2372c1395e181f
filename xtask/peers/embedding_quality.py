"""Hold a twin's embeddings or scores against `sentence-transformers`, and print the figures.

Usage: embedding_quality.py MODEL PTERO TWIN PROSE FOLDER
English comes from the file PROSE, and other scripts from Django's translations. The float model's
results are kept in FOLDER for the next run.
"""

import gettext
import importlib.util
import json
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

LANGUAGES = [
    "ar",
    "de",
    "el",
    "es",
    "fa",
    "he",
    "hi",
    "ja",
    "ka",
    "ko",
    "pl",
    "ru",
    "ta",
    "th",
    "tr",
    "uk",
    "vi",
    "zh_Hans",
]
VARIED_TEXTS = 200
# The longest exceeds every model's length, so both sides cut it.
WORDS = [1, 2, 4, 8, 12, 20, 30, 50, 80, 130, 600]
PASSAGES = 1000
PASSAGE_WORDS = 40
QUERIES = 100
CANDIDATES = 8


def translations(language: str) -> list[str]:
    spec = importlib.util.find_spec("django")
    assert spec and spec.origin
    words: list[str] = []
    for path in sorted(Path(spec.origin).parent.glob(f"**/{language}/LC_MESSAGES/django.mo")):
        with path.open("rb") as file:
            catalog = vars(gettext.GNUTranslations(file))["_catalog"]
        for key, text in catalog.items():
            words += text.split() if key and "%" not in text else []
    return words


def span(words: list[str], count: int, chance: random.Random) -> str:
    start = chance.randrange(max(len(words) - count, 1))
    return " ".join(words[start : start + count])


class Texts:
    def __init__(self, prose: Path) -> None:
        chance = random.Random(0)
        english = prose.read_text().split()
        others = [translations(it) for it in LANGUAGES]
        self.varied = []
        for index in range(VARIED_TEXTS):
            words = others[index // 2 % len(others)] if index % 2 else english
            self.varied.append(span(words, WORDS[index % len(WORDS)], chance))
        # Neighbours overlap, so that a query has close rivals.
        step = (len(english) - PASSAGE_WORDS) // PASSAGES
        starts = range(0, step * PASSAGES, step)
        self.passages = [" ".join(english[it : it + PASSAGE_WORDS]) for it in starts]
        self.sources = [chance.randrange(PASSAGES - CANDIDATES) for _ in range(QUERIES)]
        middles = (self.passages[it + CANDIDATES // 2].split() for it in self.sources)
        self.queries = [span(words, 6, chance) for words in middles]


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        np.save(path, compute())
    return np.load(path)


def run(command: list[str], texts: list[str]) -> Any:
    arguments = [f"--text={it}" for it in texts]
    done = subprocess.run(
        [*command, "--json", "--truncate", *arguments], check=True, stdout=subprocess.PIPE
    )
    return json.loads(done.stdout)


def embedder(model: str, command: list[str], texts: Texts, file: Path) -> dict[str, float]:
    def in_floats() -> Any:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(model).encode(everything, batch_size=8)

    everything = texts.varied + texts.queries + texts.passages
    both = [kept(file, in_floats), np.array(run(command, everything)["embeddings"])]
    theirs, ours = (it / np.linalg.norm(it, axis=1, keepdims=True) for it in both)
    cosines = (theirs * ours).sum(axis=1)[:VARIED_TEXTS]
    queries = slice(VARIED_TEXTS, VARIED_TEXTS + QUERIES)
    best = (np.argsort(-it[queries] @ it[queries.stop :].T)[:, :10] for it in (theirs, ours))
    shared = [len(set(a) & set(b)) / 10 for a, b in zip(*best, strict=True)]
    return {"lowest": cosines.min(), "mean": cosines.mean(), "ten_best": np.mean(shared)}


def reranker(model: str, command: list[str], texts: Texts, file: Path) -> dict[str, float]:
    def in_floats() -> Any:
        from sentence_transformers import CrossEncoder

        pairs = [(query, it) for query, passages in searches for it in passages]
        return CrossEncoder(model).predict(pairs, batch_size=8).reshape(QUERIES, CANDIDATES)

    candidates = (texts.passages[it : it + CANDIDATES] for it in texts.sources)
    searches = list(zip(texts.queries, candidates, strict=True))
    theirs = kept(file, in_floats)
    ours = np.zeros_like(theirs)
    for row, (query, passages) in zip(ours, searches, strict=True):
        for result in run([*command, f"--query={query}"], passages)["results"]:
            row[result["index"]] = result["score"]
    same = ours.argmax(axis=1) == theirs.argmax(axis=1)
    return {"best": same.mean(), "difference": float(np.abs(ours - theirs).max())}


def main() -> None:
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    model, ptero, twin, prose, folder = sys.argv[1:]
    reranks = model.startswith("cross-encoder/")
    measure, verb = (reranker, "rerank") if reranks else (embedder, "embed")
    file = Path(folder) / f"{Path(model).name}.npy"
    print(json.dumps(measure(model, [ptero, verb, twin], Texts(Path(prose)), file)))


if __name__ == "__main__":
    main()
