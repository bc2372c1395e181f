"""Encode texts and pairs with the WordPiece and Unigram models of `tokenizers`.

Reads {"suite", "folder", "corpus", "texts", "inputs"} from stdin. Prints a list with one entry for
each tokenizer: its file, each text's ids and decoding, and each input's ids and type ids.
"""

# mypy: ignore-missing-imports

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sentencepiece
from huggingface_hub import hf_hub_download
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

PUBLISHED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "google-bert/bert-base-multilingual-cased",
]
SPECIAL = ["<unk>", "<s>", "</s>"]


def assemble(model: Any, normalizer: Any, splitter: Any, decoder: Any, processor: Any) -> Any:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoder
    tokenizer.post_processor = processor
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def wordpiece(corpus: list[str]) -> Iterator[tuple[str, Any]]:
    learner = Tokenizer(models.WordPiece())
    learner.pre_tokenizer = pre.BertPreTokenizer()
    trainer = trainers.WordPieceTrainer(
        vocab_size=2000, special_tokens=SPECIAL, show_progress=False
    )
    learner.train_from_iterator(corpus, trainer)
    model = models.WordPiece(learner.get_vocab(), unk_token="<unk>", max_input_chars_per_word=20)
    bert = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    roberta = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    plain = [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()]
    marks = pre.Sequence([pre.WhitespaceSplit(), pre.Punctuation()])
    for name, normalizer, splitter, processor in [
        ("uncased", normalizers.BertNormalizer(), pre.BertPreTokenizer(), bert),
        ("cased", normalizers.BertNormalizer(lowercase=False), pre.BertPreTokenizer(), roberta),
        ("accents", normalizers.BertNormalizer(False, False, False), marks, bert),
        ("words", normalizers.Sequence(plain), pre.Whitespace(), None),
    ]:
        decoder = decoders.WordPiece(cleanup=name != "words")
        yield name, assemble(model, normalizer, splitter, decoder, processor)


def unigram(folder: Path, corpus: list[str]) -> Iterator[tuple[str, Any]]:
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_prefix=str(folder / "unigram"),
        vocab_size=500,
        hard_vocab_limit=False,
        character_coverage=0.98,
        minloglevel=2,
        num_threads=1,
    )
    learned = sentencepiece_model_pb2.ModelProto.FromString((folder / "unigram.model").read_bytes())
    pieces = [(piece.piece, piece.score) for piece in learned.pieces]
    byte_pieces = [(f"<0x{byte:02X}>", 0.0) for byte in range(256)]
    rules = normalizers.Precompiled(learned.normalizer_spec.precompiled_charsmap)
    tidy = [rules, normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), " ")]
    words = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])
    template = processors.TemplateProcessing(
        single="$A </s>", pair="$B:1 </s>:1 <s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    model = models.Unigram(pieces, 0)
    yield "xlmr", assemble(model, rules, words, decoders.Metaspace(), template)
    yield "tidy", assemble(model, normalizers.Sequence(tidy), pre.Metaspace(), None, template)
    model = models.Unigram(pieces + byte_pieces, 0, byte_fallback=True)
    yield "bytes", assemble(model, normalizers.NFKC(), pre.Metaspace(split=False), None, None)


def files(suite: str, folder: Path, corpus: list[str]) -> Iterator[str]:
    if suite == "published":
        yield from (hf_hub_download(name, "tokenizer.json") for name in PUBLISHED)
        return
    for name, tokenizer in [*wordpiece(corpus), *unigram(folder, corpus)]:
        file = str(folder / f"{name}.json")
        tokenizer.save(file)
        yield file


def entry(file: str, texts: list[str], inputs: list[Any]) -> dict[str, Any]:
    tokenizer = Tokenizer.from_file(file)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ids = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    decoded = tokenizer.decoder and tokenizer.decode_batch(ids, skip_special_tokens=False)
    encodings = []
    for first, second, max_len in inputs:
        tokenizer.enable_truncation(max_len)
        encoding = tokenizer.encode(first, second)
        encodings.append((encoding.ids, encoding.type_ids))
    return {"file": file, "ids": ids, "decoded": decoded, "inputs": encodings}


def main() -> None:
    request = json.load(sys.stdin.buffer)
    found = files(request["suite"], Path(request["folder"]), request["corpus"])
    print(json.dumps([entry(file, request["texts"], request["inputs"]) for file in found]))


if __name__ == "__main__":
    main()
