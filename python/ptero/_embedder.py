"""Embedding models and rerankers."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from . import _native
from ._model import _json, _load_options
from ._types import LoadOptions, Path, SettingError

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
OnProgress = Callable[[int, int], object]


class EmbedOptions(TypedDict, total=False):
    """How to embed or rerank. What is left out is as the model's makers state it."""

    prompt_name: str | None
    prompt: str | None
    dimensions: int | None
    normalize: bool
    truncate: bool


@dataclass(frozen=True)
class Ranked:
    """A document's place in a ranking."""

    index: int
    """Where it is in the documents that were given."""
    score: float
    """Higher is better, on the model's own scale."""
    document: str


class Results(list[T]):
    """A list of results, with what the model read of the texts."""

    def __init__(self, items: Iterable[T], found: dict[str, Any]) -> None:
        super().__init__(items)
        self.prompt_tokens: int = found["prompt_tokens"]
        """The tokens of all texts, with prompts and special tokens."""
        self.truncated: list[int] = found["truncated"]
        """For each text, in the order given, how many of its tokens were cut off."""
        self.notes: list[str] = found["notes"]
        """What the caller should know, such as that texts were cut."""


def load_embedder(path: Path, **options: Unpack[LoadOptions]) -> Embedder:
    """Loads an embedding model or a reranker on the backend that it was made for."""
    return Embedder(_native.Embedder(path, _load_options(options)))


class Embedder:
    """A loaded model, from `load_embedder`. It does one call at a time; others' calls wait."""

    def __init__(self, native: _native.Embedder) -> None:
        self._native = native
        description = json.loads(native.describe())
        self.task: Literal["embed", "rerank"] = description["task"]
        self.backend: str = description["backend"]
        """`cpu`, `qnn` or `qnn-emulator`."""
        self.dimensions: int = description["dimensions"]
        """The length of an embedding."""
        self.max_tokens: int = description["max_tokens"]
        """The most tokens of one text, or of a query and a document together."""
        self.prompts: dict[str, str] = description["prompts"]
        """The model's prompts, by name."""
        for warning in description["warnings"]:
            warnings.warn(warning, stacklevel=3)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        on_progress: OnProgress | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Results[list[float]]:
        """An embedding for each text, so a list of one for a single text.

        `on_progress` gets the tokens that are done and their total. It must not use the model.
        """
        request = _request(options, input=_as_list(texts))
        found = json.loads(self._native.embed(request, on_progress))
        return Results(found["embeddings"], found)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Results[Ranked]:
        """Scores each document for `query`, and gives the best first."""
        listed = _as_list(documents)
        request = _request(options, query=query, documents=listed, top_n=top_n)
        found = json.loads(self._native.rerank(request, on_progress))
        ranked = [Ranked(it["index"], it["score"], listed[it["index"]]) for it in found["results"]]
        return Results(ranked, found)

    def close(self) -> None:
        """Releases the model, once the call that is under way has ended."""
        self._native.close()

    def __enter__(self) -> Embedder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_list(texts: str | Iterable[str]) -> list[str]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    # Bytes would otherwise pass for token ids.
    if not all(isinstance(text, str) for text in listed):
        raise SettingError("every text must be a `str`; decode bytes first")
    return listed


def _request(options: EmbedOptions, **fields: object) -> str:
    for name in fields.keys() & options.keys():
        raise SettingError(f"cannot use `{name}`: ptero has no such option; leave it out")
    return _json({**options, **fields})
