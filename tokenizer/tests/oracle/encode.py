"""Encode texts with `tokenizers`, `tiktoken` and `sentencepiece`.

Reads {"suite", "path", "folder", "corpus", "texts"} from stdin. Prints a list with one entry
for each tokenizer: its file, whether special tokens were recognised, and each text's ids and
decoding. Tokenizers that it trains or converts are written to "folder".
"""

# mypy: ignore-missing-imports

import base64
import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sentencepiece
import tiktoken
import tokenizers
from tokenizers import decoders, normalizers
from tokenizers import pre_tokenizers as pre

Entry = dict[str, Any]

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
UNUSUAL = r"^\p{Lu}\p{Ll}*|\p{Ll}+(?=\s)|(?<=\d)\d\d|\s+$"
BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]


def entry(file: Path, special: bool, ids: list[list[int]], decode: Any) -> Entry:
    decoded = [decode(row) for row in ids] if decode else None
    return {"file": str(file), "special": special, "ids": ids, "decoded": decoded}


def with_tokenizers(file: Path, texts: list[str]) -> Iterator[Entry]:
    tokenizer = tokenizers.Tokenizer.from_file(str(file))

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False))

    for special in (True, False):
        tokenizer.encode_special_tokens = not special
        ids = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        yield entry(file, special, ids, tokenizer.decoder and decode)


def with_sentencepiece(file: Path, texts: list[str], decodes: bool) -> Entry:
    model = sentencepiece.SentencePieceProcessor(model_file=str(file))
    ids = [model.encode(text) for text in texts]
    return entry(file, False, ids, model.decode if decodes else None)


def train(corpus: list[str], alphabet: list[str], pre_tokenizer: Any) -> Any:
    """A model with no splitting has merges across every boundary, so a wrong split shows."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=3000,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet) or 80,
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def assemble(model: Any, normalizer: Any, pre_tokenizer: Any, decoder: Any) -> Any:
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoder
    token = tokenizers.AddedToken
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<s>"])
    tokenizer.add_special_tokens([token("</s>", normalized=True)])
    tokenizer.add_tokens(
        [
            token("<think>", normalized=False),
            token("<left>", lstrip=True, normalized=False),
            token("<right>", rstrip=True, normalized=False),
            token("alone", single_word=True, normalized=False),
            token("<|im", normalized=False),
            token("later", normalized=True),
        ]
    )
    return tokenizer


def trained_json(corpus: list[str]) -> Iterator[tuple[str, Any]]:
    bpe = tokenizers.models.BPE
    raw = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    gpt2 = pre.ByteLevel(add_prefix_space=False)
    vocab, merges = train(corpus, pre.ByteLevel.alphabet(), raw)

    def split(pattern: Any, behavior: str = "isolated", invert: bool = False) -> Any:
        return pre.Sequence([pre.Split(pattern, behavior, invert), raw])

    delimited = [
        (f"{behavior}_{invert}", None, split(tokenizers.Regex(r"\s|\d*"), behavior, invert))
        for behavior in ("removed", "merged_with_previous", "merged_with_next", "contiguous")
        for invert in (False, True)
    ]

    for name, normalizer, splitter in [
        ("gpt2", None, gpt2),
        ("prefix_space", None, pre.ByteLevel(add_prefix_space=True)),
        ("digits", None, pre.Sequence([pre.Digits(True), gpt2])),
        ("numbers", None, pre.Sequence([pre.Digits(False), raw])),
        ("llama3", None, split(tokenizers.Regex(LLAMA3))),
        ("qwen", normalizers.NFC(), split(tokenizers.Regex(QWEN2))),
        ("regex", None, split(tokenizers.Regex(UNUSUAL))),
        ("literal", None, split(".")),
        ("granite", None, split(tokenizers.Regex(LLAMA3), "removed", True)),
        *delimited,
    ]:
        # Without its last merges, Llama 3's model has tokens that only `ignore_merges` reaches.
        is_llama = name == "llama3"
        model = bpe(vocab, merges[:500] if is_llama else merges, ignore_merges=is_llama)
        yield name, assemble(model, normalizer, splitter, decoders.ByteLevel())

    escape = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    unescape = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    for by_word in (True, False):
        vocab, merges = train(corpus, [], pre.Metaspace(split=by_word))
        for piece in ["<unk>", *BYTE_PIECES]:
            vocab.setdefault(piece, len(vocab))
        model = bpe(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
        yield f"llama2_{by_word}", assemble(model, escape, None, unescape)
        for scheme in ("first", "always", "never"):
            splitter = pre.Metaspace(prepend_scheme=scheme, split=scheme == "always")
            yield f"{scheme}_{by_word}", assemble(model, None, splitter, unescape)
        model = bpe(vocab, merges, unk_token="<unk>", fuse_unk=by_word)
        yield f"unknown_{by_word}", assemble(model, escape, None, None)


def trained(folder: Path, corpus: list[str], texts: list[str]) -> Iterator[Entry]:
    for name, tokenizer in trained_json(corpus):
        tokenizer.save(str(folder / f"{name}.json"))
        yield from with_tokenizers(folder / f"{name}.json", texts)
    variants: dict[str, dict[str, Any]] = {
        "plain": {},
        "bytes": {"byte_fallback": True, "remove_extra_whitespaces": False},
        "user": {"user_defined_symbols": ["<think>", "later"], "add_dummy_prefix": False},
        "phrases": {"split_by_whitespace": False, "byte_fallback": True},
    }
    for name, settings in variants.items():
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus),
            model_prefix=str(folder / name),
            model_type="bpe",
            vocab_size=1000,
            character_coverage=0.98,
            normalization_rule_name="identity",
            minloglevel=2,
            num_threads=1,
            **settings,
        )
        yield with_sentencepiece(folder / f"{name}.model", texts, name == "bytes")


def llama(data: Path, folder: Path, texts: list[str]) -> Iterator[Entry]:
    file = data / "llama3-tiktoken.model"
    lines = (line.split() for line in file.read_text().splitlines())
    config = json.loads((data / "llama3.2-tokenizer_config.json").read_text())
    added = config["added_tokens_decoder"]
    encoding = tiktoken.Encoding(
        "llama3",
        pat_str=LLAMA3,
        mergeable_ranks={base64.b64decode(token): int(rank) for token, rank in lines},
        special_tokens={token["content"]: int(number) for number, token in added.items()},
    )
    ids = [encoding.encode(text, allowed_special="all") for text in texts]
    yield entry(file, True, ids, encoding.decode)
    yield entry(file, False, [encoding.encode_ordinary(text) for text in texts], None)

    file = data / "llama2-sentencepiece.model"
    expected = with_sentencepiece(file, texts, True)
    yield expected
    model = sentencepiece.SentencePieceProcessor(model_file=str(file))
    size = model.vocab_size()
    pieces = [model.id_to_piece(at).replace("▁", " ").encode() for at in range(size)]
    pieces[1:3] = [b"\n<s>\n", b"\n</s>\n"]
    body = b"".join(
        struct.pack("<fI", model.get_score(at), len(piece)) + piece
        for at, piece in enumerate(pieces)
    )
    longest = max(map(len, pieces))
    for name, header in [("llama2c", [longest]), ("executorch", [size, 1, 2, longest])]:
        file = folder / f"{name}.bin"
        file.write_bytes(struct.pack(f"<{len(header)}I", *header) + body)
        yield expected | {"file": str(file)}


def main() -> None:
    request = json.load(sys.stdin.buffer)
    path, folder, texts = Path(request["path"]), Path(request["folder"]), request["texts"]
    suites = {
        "trained": trained(folder, request["corpus"], texts),
        "llama": llama(path, folder, texts),
        "json": with_tokenizers(path, texts),
    }
    print(json.dumps(list(suites[request["suite"]])))


if __name__ == "__main__":
    main()
