"""Exports language models for Qualcomm's NPU, and runs them.

>>> import ptero
>>> ptero.export("HuggingFaceTB/SmolLM2-135M-Instruct", "model.pte", soc="SM8650")
>>> with ptero.load("model.cpu.pte") as model:
...     print(model.generate("Name a planet.").text)
"""

from ._embedder import Embedder, EmbedOptions, Ranked, Results, load_embedder
from ._export import export
from ._model import Chat, Model, load
from ._module import Module, load_module
from ._native import __version__
from ._pictures import Picture
from ._stream import Stream
from ._types import (
    Answer,
    ContextError,
    Error,
    ExportError,
    LoadOptions,
    Logprobs,
    Message,
    SettingError,
    Settings,
    StateError,
    Token,
    ToolCall,
)

__all__ = [
    "Answer",
    "Chat",
    "ContextError",
    "EmbedOptions",
    "Embedder",
    "Error",
    "ExportError",
    "LoadOptions",
    "Logprobs",
    "Message",
    "Model",
    "Module",
    "Picture",
    "Ranked",
    "Results",
    "SettingError",
    "Settings",
    "StateError",
    "Stream",
    "Token",
    "ToolCall",
    "__version__",
    "export",
    "load",
    "load_embedder",
    "load_module",
]
