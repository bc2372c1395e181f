"""Load whole folders with `AutoTokenizer`.

Reads {"suite", "path", "folder", "corpus", "texts", "chats"} from stdin, where a chat has the
arguments of `apply_chat_template`. Writes the suite's model folders under "folder", and prints for
each its BOS, the ids of each text, and those of each chat, or null where the template raised.
"""

# mypy: ignore-missing-imports

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import encode
import huggingface_hub
import jinja2
import sentencepiece
import tokenizers
from tokenizers import decoders, normalizers
from tokenizers import pre_tokenizers as pre

Files = dict[str, Any]

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ eos_token }}\n{% endfor %}{{ pad_token }} {{ unk_token }}{{ tool_token }}"
)
PUBLISHED = [
    "ibm-granite/granite-3.3-2b-instruct",
    "ibm-granite/granite-4.0-350m",
    "HuggingFaceTB/SmolLM3-3B",
]


def write(folder: Path, family: str, tokenizer: Path, config: Files, others: Files) -> Path:
    folder.mkdir()
    shutil.copy(tokenizer, folder / f"tokenizer{tokenizer.suffix}")
    files = {
        "config.json": {"model_type": family},
        "tokenizer_config.json": {"chat_template": TEMPLATE} | config,
    }
    for name, content in (files | others).items():
        (folder / name).write_text(json.dumps(content))
    return folder


def declarations(size: int) -> Iterator[tuple[str, Files, Files]]:
    """The places where a fine-tune's tokens are declared, for a tokenizer of `size` tokens."""
    named = {"bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": "<unk>"}
    listed = [
        {"content": "<|im_end|>", "special": True, "normalized": False},
        {"content": "<|im_start|>", "special": True, "normalized": False},
        {"content": "<|eot_id|>", "special": False, "normalized": False, "rstrip": True},
        {"content": "<|begin_of_text|>", "special": False, "normalized": False, "lstrip": True},
    ]
    decoder = {size + at: token for at, token in enumerate(listed)}
    yield "decoder", named | {"added_tokens_decoder": decoder, "add_bos_token": True}, {}
    yield (
        "older_files",
        {"add_bos_token": False},
        {
            "added_tokens.json": {"<|im_start|>": size + 1, "<|im_end|>": size},
            "special_tokens_map.json": named | {"pad_token": {"content": "<think>"}},
        },
    )
    only_named = {
        "tool_token": "<|python_tag|>",
        "additional_special_tokens": ["<|im_start|>", "</s>", "<think>"],
    }
    yield "named", named | only_named, {}


def train_sentencepiece(prefix: Path, corpus: list[str], **settings: Any) -> Path:
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_prefix=str(prefix),
        model_type="bpe",
        vocab_size=1000,
        character_coverage=0.98,
        normalization_rule_name="identity",
        byte_fallback=True,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    return prefix.with_suffix(".model")


def train_json(file: Path, corpus: list[str], is_gemma: bool) -> Path:
    vocab, merges = encode.train(corpus, [], pre.Metaspace(split=not is_gemma))
    pieces = ["\t" if is_gemma and it == "<0x09>" else it for it in encode.BYTE_PIECES]
    for piece in ["<unk>", "<s>", "</s>", *pieces]:
        vocab.setdefault(piece, len(vocab))
    model = tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    escape = normalizers.Replace(" ", "▁")
    if is_gemma:
        tokenizer.normalizer = escape
        tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), escape])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(["<unk>", "<s>"])
    tokenizer.save(str(file))
    return file


def trained(root: Path, corpus: list[str]) -> Iterator[Path]:
    llama, gemma = {"tokenizer_class": "LlamaTokenizer"}, {"tokenizer_class": "GemmaTokenizer"}
    gemma |= {"pad_token": "<unk>", "mask_token": "<unk>"}
    model = train_sentencepiece(root / "llama", corpus)
    symbols = ["<think>", "▁▁▁"]
    gemma_model = train_sentencepiece(
        root / "gemma", corpus, add_dummy_prefix=False, user_defined_symbols=symbols
    )
    converted = train_json(root / "llama.json", corpus, False)
    kinds: list[tuple[str, Path, Files]] = [
        ("llama", model, llama | {"legacy": True}),
        ("llama", model, llama | {"legacy": False}),
        ("llama", model, llama | {"add_prefix_space": False}),
        ("llama", converted, llama | {"legacy": True}),
        ("llama", converted, llama),
        ("llama", converted, {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("mistral", model, llama | {"legacy": True}),
        ("mistral", model, llama | {"legacy": False}),
        ("phi3", converted, llama | {"legacy": False}),
        ("gemma2", gemma_model, gemma),
        ("gemma3_text", train_json(root / "gemma.json", corpus, True), gemma),
    ]
    for at, (family, file, settings) in enumerate(kinds):
        size = 1000
        if file.suffix == ".json":
            size = tokenizers.Tokenizer.from_file(str(file)).get_vocab_size()
        for name, config, others in declarations(size):
            yield write(root / f"{at}-{family}-{name}", family, file, settings | config, others)


def published(root: Path) -> Iterator[Path]:
    for model in PUBLISHED:
        folder = root / model
        for name in ["config.json", "tokenizer.json", "tokenizer_config.json"]:
            huggingface_hub.hf_hub_download(model, name, local_dir=folder)
        if "chat_template" not in json.loads((folder / "tokenizer_config.json").read_bytes()):
            huggingface_hub.hf_hub_download(model, "chat_template.jinja", local_dir=folder)
        yield folder


def llama_2(root: Path, data: Path) -> Iterator[Path]:
    file = data / "llama2-sentencepiece.model"
    _, config, _ = next(declarations(32000))
    for family in ["llama", "mistral"]:
        yield write(root / family, family, file, config | {"tokenizer_class": "LlamaTokenizer"}, {})


def describe(folder: Path, request: dict[str, Any]) -> dict[str, Any]:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder)  # type: ignore[no-untyped-call, unused-ignore]

    def chat(arguments: dict[str, Any]) -> Any:
        try:
            return tokenizer.apply_chat_template(return_dict=False, **arguments)
        except jinja2.TemplateError:
            return None

    return {
        "folder": str(folder),
        "bos": next(iter(tokenizer.encode("")), None),
        "texts": [tokenizer.encode(text, add_special_tokens=False) for text in request["texts"]],
        "chats": [chat(arguments) for arguments in request["chats"]],
    }


def main() -> None:
    # Tokenizers need no torch, and `transformers` would spend ten seconds importing it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    request = json.load(sys.stdin.buffer)
    root = Path(request["folder"])
    suites = {
        "trained": trained(root, request["corpus"]),
        "published": published(root),
        "llama_2": llama_2(root, Path(request["path"])),
    }
    print(json.dumps([describe(folder, request) for folder in suites[request["suite"]]]))


if __name__ == "__main__":
    main()
