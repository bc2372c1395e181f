"""What the package takes, gives and raises."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from os import PathLike
from typing import Any, Literal, TypedDict

Path = str | PathLike[str]
Message = Mapping[str, Any]
"""A message in OpenAI's form, such as `{"role": "user", "content": "Hi"}`."""


class Error(Exception):
    """A failure of ptero. The message names its cause and its fix."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.fix = fix
        """What to do about it, if anything is known to help. The message ends with it."""


class SettingError(Error, ValueError):
    """A setting, schema, tool or message cannot be used."""


class ContextError(Error):
    """The prompt does not fit the model's context, or a text to embed is too long."""


class StateError(Error):
    """A saved state cannot be read or written, or is damaged."""


class ExportError(Error):
    """An export did not finish. `status` is 2 for a wrong option, 3 for too low a quality, or 1."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class LoadOptions(TypedDict, total=False):
    """How to load a model. A file that ptero exported needs none of these."""

    threads: int | None
    tokenizer: Path | None
    data: Path | Sequence[Path] | None
    qnn_sdk: Path | None
    performance: str | None
    speculate: Literal["auto", "off", "lookup"] | None
    draft: Path | None
    cache_bytes: int | None


class Settings(TypedDict, total=False):
    """How to answer. What is left out is as the model's makers state it."""

    max_tokens: int
    min_tokens: int
    max_tiles: int
    model_sampling: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    loop_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    skip_special_tokens: bool
    logprobs: bool | int
    top_logprobs: int
    json_schema: Mapping[str, Any]
    regex: str
    response_format: Mapping[str, Any]
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    thinking: bool
    reasoning_effort: str
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any]
    ignore_eos: bool
    cache_owner: str


@dataclass(frozen=True)
class Token:
    """One step of an answer. Its text may be empty, and is its `str`."""

    id: int
    text: str
    reasoning: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run a tool."""

    id: str
    name: str
    arguments: dict[str, Any]
    arguments_json: str = ""
    """The arguments exactly as the model wrote them."""

    def result(self, content: str) -> Message:
        """The message that gives the model this call's result."""
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True)
class Logprobs:
    """A token's log-probability, and the likeliest ids with theirs."""

    id: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Answer:
    """A finished answer. Its text is its `str`."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[Logprobs]
    stop: str
    """`stop_token`, `stop_string`, `max_new_tokens`, `context_full`, `repetition`, `cancelled`."""
    notes: list[str]
    """What the caller should know, such as that a setting had no effect."""
    dropped_turns: int
    prompt_tokens: int
    reused_tokens: int
    encoded_tiles: int
    """The calls of the image encoder. A picture that the model has seen before takes none."""
    accepted_tokens: int
    """With speculation, the draft tokens that were right. Each saved a call of the model."""
    prefill_tokens_per_s: float
    decode_tokens_per_s: float

    def __str__(self) -> str:
        return self.text


def read_answer(text: str) -> Answer:
    found = json.loads(text)
    found["tool_calls"] = [
        ToolCall(it["id"], it["name"], json.loads(it["arguments_json"]), it["arguments_json"])
        for it in found["tool_calls"]
    ]
    found["logprobs"] = [
        Logprobs(it["id"], it["logprob"], [tuple(pair) for pair in it["top"]])
        for it in found["logprobs"]
    ]
    return Answer(**{field.name: found[field.name] for field in fields(Answer)})
