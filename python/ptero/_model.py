"""Models and conversations."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._pictures import Picture, urls, with_urls
from ._stream import Stream
from ._types import Answer, LoadOptions, Message, Path, SettingError, Settings, read_answer

if TYPE_CHECKING:
    from typing_extensions import Unpack

Prompt = str | Sequence[Message]
Images = Picture | Sequence[Picture]


def load(path: Path, **options: Unpack[LoadOptions]) -> Model:
    """Checks a `.pte` file against this machine, and loads it on the backend it was made for."""
    return Model(_native.Model(path, _load_options(options)))


def _load_options(options: LoadOptions) -> str:
    def plain(value: object) -> object:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return _json({key: plain(value) for key, value in options.items()})


class Model:
    """A loaded model, from `load`. It answers one call at a time; other threads' calls wait."""

    def __init__(self, native: _native.Model) -> None:
        self._native = native
        description = json.loads(native.describe())
        self.backend: str = description["backend"]
        """`cpu`, `qnn` or `qnn-emulator`."""
        self.context_length: int = description["context_length"]
        """The most tokens that a prompt and its answer can have together."""
        self.takes_pictures: bool = description["takes_pictures"]
        """Whether it can see the `images` of a prompt."""
        for warning in description["warnings"]:
            warnings.warn(warning, stacklevel=3)

    def generate(
        self,
        prompt: Prompt,
        *,
        images: Images = (),
        raw: bool = False,
        **settings: Unpack[Settings],
    ) -> Answer:
        """Answers a user's message or a list of messages. `raw` continues a text as it is.

        `images` fill the parts `{"type": "image"}` of the messages, or else go before the text.
        """
        request = _request(prompt, images, raw, settings)
        return read_answer(self._native.answer(None, request, None, _native.Cancel()))

    def stream(
        self,
        prompt: Prompt,
        *,
        images: Images = (),
        raw: bool = False,
        **settings: Unpack[Settings],
    ) -> Stream:
        """Like `generate`, but gives the tokens as they come."""
        request = _request(prompt, images, raw, settings)
        return Stream(lambda sink, cancel: self._native.answer(None, request, sink, cancel))

    def count_tokens(
        self,
        prompt: Prompt,
        *,
        images: Images = (),
        raw: bool = False,
        **settings: Unpack[Settings],
    ) -> int:
        """How much of the context `prompt` takes, with its template and any tools."""
        return self._native.count_tokens(None, _request(prompt, images, raw, settings))

    def chat(
        self,
        system: str | None = None,
        *,
        messages: Sequence[Message] = (),
        **settings: Unpack[Settings],
    ) -> Chat:
        """Starts a conversation, whose answers have these settings unless they name others."""
        first: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        return Chat(self._native, _native.Chat(_json(with_urls([*first, *messages]))), settings)

    def restore(self, path: Path, **settings: Unpack[Settings]) -> Chat:
        """Goes on with the conversation that `Chat.save` wrote."""
        return Chat(self._native, _native.Chat.restore(self._native, path), settings)

    def close(self) -> None:
        """Releases the model, once the answer that is under way has ended."""
        self._native.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Chat:
    """A conversation, from `Model.chat`. When the context fills, old turns leave the prompt."""

    def __init__(self, model: _native.Model, native: _native.Chat, settings: Settings) -> None:
        self._model = model
        self._native = native
        self._settings = settings

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of every message, including those of turns that no longer fit the context."""
        return json.loads(self._native.messages())

    def send(self, message: Prompt, *, images: Images = (), **settings: Unpack[Settings]) -> Answer:
        """Adds a user's message, or a list such as tools' results, and answers.

        After an error or Ctrl-C, the conversation is as it was.
        """
        request = self._request(message, images, settings)
        return read_answer(self._model.answer(self._native, request, None, _native.Cancel()))

    def stream(
        self, message: Prompt, *, images: Images = (), **settings: Unpack[Settings]
    ) -> Stream:
        """Like `send`. An answer that is stopped is remembered as far as it got."""
        request = self._request(message, images, settings)
        return Stream(lambda sink, cancel: self._model.answer(self._native, request, sink, cancel))

    def count_tokens(self) -> int:
        """How much of the context the conversation takes."""
        return self._model.count_tokens(self._native, _json(self._settings))

    def reset(self) -> None:
        """Forgets every turn, and keeps the system prompt."""
        self._native.reset()

    def save(self, path: Path) -> None:
        """Writes the conversation with its cache, computing what the cache lacks of it.

        It replaces an earlier state, and no other kind of file.
        """
        self._native.save(self._model, _json(self._settings), path)

    def _request(self, message: Prompt, images: Images, settings: Settings) -> str:
        return _request(message, images, False, {**self._settings, **settings})


def _request(prompt: Prompt, images: Images, raw: bool, settings: Settings) -> str:
    key = "raw_prompt" if raw else "prompt" if isinstance(prompt, str) else "messages"
    if prompt is None or key in settings:
        raise SettingError("give one prompt: a text or a list of messages")
    return _json({**settings, key: with_urls(prompt), "images": urls(images) or None})


def _json(value: object) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise SettingError(f"settings and messages must be plain JSON values: {error}") from error
