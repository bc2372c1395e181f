"""Save tiny random embedding models and rerankers, each with what sentence-transformers gives.

Usage: sentence_models.py FOLDER. Each model gets a folder there, with an `expected.json`.
"""

import json
import shutil
import string
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

DIM = 32
LONGEST = 40
TEXTS = [
    "a",
    " Two Words ",
    "Où est la gare? 駅はどこ",
    "A text that is too long for any of them. " * 3,
]
PROMPTS = {"query": "Find: ", "document": ""}
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
BERT = {
    "hidden_size": DIM,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": LONGEST + 2,
    "pad_token_id": 1,
}
DECODER = BERT | {"num_key_value_heads": 1, "head_dim": 32, "bos_token_id": 0, "eos_token_id": 2}
BODIES: dict[str, dict[str, Any]] = {
    "bert": BERT,
    "electra": BERT | {"embedding_size": DIM},
    "roberta": BERT | {"type_vocab_size": 1, "layer_norm_eps": 1e-2},
    "xlm-roberta": BERT | {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "camembert": BERT | {"type_vocab_size": 1},
    "distilbert": {
        "dim": DIM,
        "hidden_dim": 64,
        "n_layers": 2,
        "n_heads": 2,
        "max_position_embeddings": LONGEST,
    },
    "qwen3": DECODER,
    "qwen2": DECODER,
    "llama": DECODER | {"is_causal": False},
    "mistral": DECODER | {"sliding_window": 6},
    "gemma3_text": DECODER
    | {
        "use_bidirectional_attention": True,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 24,
    },
}


def make_tokenizer(model_type: str) -> Any:
    """WordPiece with token types for BERT and ELECTRA, and bytes for the others."""
    has_types = model_type in ("bert", "electra")
    letters = list(string.ascii_letters)
    pieces = letters + [f"##{it}" for it in letters]
    if not has_types:
        pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: index for index, piece in enumerate(SPECIAL + pieces)}
    if has_types:
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        tokenizer = Tokenizer(models.BPE(vocabulary, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>" if model_type.startswith("qwen") else "<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1" if has_types else "<s> $A </s> </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=LONGEST,
        model_input_names=["input_ids", "attention_mask"] + ["token_type_ids"] * has_types,
        **dict(zip(["bos_token", "pad_token", "eos_token", "unk_token"], SPECIAL, strict=True)),
    )


def save_body(folder: Path, model_type: str, auto: Any = transformers.AutoModel) -> str:
    tokenizer = make_tokenizer(model_type)
    settings = BODIES[model_type] | {"vocab_size": len(tokenizer), "num_labels": 1}
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    # Fresh biases are zero and fresh weights are small, which would hide most mistakes.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_embedder(folder: Path, model_type: str, steps: list[Any], **options: Any) -> None:
    body = modules.Transformer(save_body(folder, model_type))
    SentenceTransformer(modules=[body, *steps], **options).save(
        str(folder), create_model_card=False
    )


def save_old_form(folder: Path) -> None:
    """As version 1 wrote it: the body in a folder, switches for pooling, and PyTorch's files."""
    save_body(folder / "0_Transformer", "bert")
    switches = ["mean_tokens", "max_tokens", "cls_token"]
    classes = ["Transformer", "Pooling", "Dense"]
    files = {
        "modules.json": [
            {
                "idx": index,
                "name": str(index),
                "path": f"{index}_{name}",
                "type": f"sentence_transformers.models.{name}",
            }
            for index, name in enumerate(classes)
        ],
        "0_Transformer/sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": DIM}
        | {f"pooling_mode_{it}": True for it in switches},
        "2_Dense/config.json": {"in_features": 3 * DIM, "out_features": 8},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    torch.save(modules.Dense(3 * DIM, 8).state_dict(), folder / "2_Dense/pytorch_model.bin")


def save_embedders(root: Path) -> None:
    every_mode = ("lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls")
    for name, include_prompt in [("bert-with-prompt", True), ("bert-without-prompt", False)]:
        pooling = modules.Pooling(DIM, every_mode, include_prompt)
        save_embedder(root / name, "bert", [pooling], prompts=PROMPTS)
    functions = [torch.nn.ReLU(), torch.nn.GELU(), torch.nn.Sigmoid(), torch.nn.Tanh()]
    steps = [modules.Dense(DIM, DIM, activation_function=it) for it in functions]
    steps = [modules.Pooling(DIM, "cls"), modules.Normalize(), modules.Dropout(), *steps]
    save_embedder(root / "xlm-roberta", "xlm-roberta", steps)
    for name in ["qwen3", "qwen2", "llama", "mistral"]:
        steps = [modules.Pooling(DIM, "lasttoken"), modules.Normalize()]
        save_embedder(root / name, name, steps, prompts=PROMPTS)
    widths = [(DIM, 96), (96, DIM)]
    steps = [modules.Dense(*it, bias=False, activation_function=None) for it in widths]
    steps = [modules.Pooling(DIM, "mean"), *steps, modules.Normalize()]
    save_embedder(root / "gemma3", "gemma3_text", steps, prompts=PROMPTS)
    save_old_form(root / "old-form")
    save_body(root / "roberta-masked-lm", "roberta", transformers.AutoModelForMaskedLM)
    save_body(root / "distilbert-plain", "distilbert")


def save_rerankers(root: Path) -> None:
    for name in ["bert", "xlm-roberta", "camembert", "distilbert", "electra"]:
        save_body(root / f"rerank-{name}", name, transformers.AutoModelForSequenceClassification)
    model = CrossEncoder(str(root / "rerank-bert"), activation_fn=torch.nn.Identity())
    model.save(str(root / "rerank-new-form"), create_model_card=False)
    config = shutil.copytree(root / "rerank-bert", root / "rerank-old-form") / "config.json"
    changes = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def expected(folder: Path) -> list[dict[str, Any]]:
    """The texts go in one batch, so the shorter ones are padded."""
    if folder.name.startswith("rerank"):
        pairs = list(zip(TEXTS, TEXTS[1:] + TEXTS[:1], strict=True))
        scores = CrossEncoder(str(folder)).predict(pairs).tolist()
        found = zip(pairs, scores, strict=True)
        return [{"text": a, "second": b, "result": [score]} for (a, b), score in found]
    model = SentenceTransformer(str(folder))
    cases = []
    for name in [None] + ["query"] * bool(model.prompts.get("query")):
        vectors = model.encode(TEXTS, prompt_name=name).tolist()
        for text, vector in zip(TEXTS, vectors, strict=True):
            cases.append({"prompt_name": name, "text": text, "result": vector})
    return cases


def main() -> None:
    root = Path(sys.argv[1])
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    save_embedders(root)
    save_rerankers(root)
    for folder in root.iterdir():
        (folder / "expected.json").write_text(json.dumps(expected(folder)))


if __name__ == "__main__":
    main()
