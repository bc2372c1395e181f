"""Measures the CPU time of a saved state, of checksums and of a constraint.

python costs.py PTERO_RUN restore MODEL.cpu.pte           (a context of 2,048 or more)
python costs.py PTERO_RUN checksums MODEL.cpu.pte         (the larger, the better)
python costs.py PTERO_RUN constraint PTERO TOKENIZER_JSON (exports a tiny random model first)
"""

import json
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

TOKENS = 2000
VOCAB, WIDTH = 151_936, 64
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "guest"]},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
}
PEOPLE = {"type": "object", "properties": PERSON, "required": list(PERSON)}


def seconds(model: object, *flags: object, repeat: int = 5) -> float:
    """The median CPU time of `run` on one thread."""

    def once() -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.argv[1], "run", model, "--threads", 1, "--json", *flags]
        answer = subprocess.check_output([str(it) for it in command])
        assert json.loads(answer)["stop"] == "max_new_tokens"
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return statistics.median(once() for _ in range(repeat))


def restore(folder: Path, model: str) -> None:
    one = ["--max-new-tokens", 1, "--prompt-ids"]
    ids, state = ",".join(str(100 + it) for it in range(TOKENS + 1)), folder / "state"
    load = seconds(model, *one, 100)
    computed = seconds(model, *one, ids, "--state", state, repeat=1)
    restored = seconds(model, *one, ids, "--state", state)
    print(f"one token {load:.3f} s, computed {computed:.3f} s, restored {restored:.3f} s")
    print(f"{(computed - load) / (restored - load):.0f} times; {state.stat().st_size} bytes")


def checksums(model: str) -> None:
    """`doctor` verifies the file and `inspect` does not. The first run fills the page cache."""

    def once(command: str) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.check_output([sys.argv[1], command, model])
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    cost = statistics.median(once("doctor") - once("inspect") for _ in range(5))
    gigabytes = Path(model).stat().st_size / 1e9
    print(f"{cost / gigabytes:.3f} s a gigabyte, with the load of the tokenizer")


def enlarged(tokenizer: str) -> str:
    """Fills a smaller vocabulary up with pairs of its own tokens."""
    parsed = json.loads(tokenizer)
    vocab, rng = parsed["model"]["vocab"], random.Random(0)
    words = list(vocab)
    vocab.update((it["content"], it["id"]) for it in parsed["added_tokens"])
    while len(vocab) < VOCAB:
        vocab.setdefault(rng.choice(words)[:20] + rng.choice(words)[:20], len(vocab))
    return json.dumps(parsed)


def export_random_model(folder: Path, ptero: str, tokenizer: str) -> Path:
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": VOCAB}
    (folder / "config.json").write_text(json.dumps(config | sizes | {"tie_word_embeddings": True}))
    (folder / "tokenizer.json").write_text(enlarged(Path(tokenizer).read_text()))
    square = [f"self_attn.{it}" for it in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    shapes = {f"layers.0.{it}_proj": (WIDTH, WIDTH) for it in square}
    shapes["embed_tokens"] = (VOCAB, WIDTH)
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.4, shape) for name, shape in shapes.items()}
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        weights[norm] = np.ones(WIDTH)
    named = {f"model.{name}.weight": it.astype(np.float32) for name, it in weights.items()}
    save_file(named, folder / "model.safetensors")
    model = folder / "m.cpu.pte"
    recipe, text = (
        folder / "quick.toml",
        subprocess.check_output([ptero, "recipe", "16a8w"], text=True),
    )
    recipe.write_text(re.sub(r"(?m)^calibration_tokens.*", "calibration_tokens = 512", text))
    flags = ["--backend", "cpu", "--context", "2048", "--max-kl", "100", "--recipe", str(recipe)]
    subprocess.run([ptero, "export", folder, "-o", model, *flags], check=True)
    return model


def constraint(folder: Path, ptero: str, tokenizer: str) -> None:
    model, schema = export_random_model(folder, ptero, tokenizer), folder / "schema.json"
    schema.write_text(json.dumps({"type": "array", "items": PEOPLE, "minItems": TOKENS}))
    sampled = ["--temperature", 0.7, "--top-p", 0.9, "--seed", 1]
    held = [
        *sampled,
        "--repetition-penalty",
        1.1,
        "--frequency-penalty",
        0.2,
        "--json-schema",
        schema,
    ]
    for name, flags in [("sampled", sampled), ("with penalties and a schema", held)]:
        short, long = (
            seconds(model, "--prompt-ids", 100, "--max-new-tokens", tokens, *flags, repeat=3)
            for tokens in (1, TOKENS + 1)
        )
        each = (long - short) / TOKENS * 1e3
        print(f"{name}: {short:.2f} s to the first token, {each:.3f} ms a token")


with tempfile.TemporaryDirectory() as scratch:
    if sys.argv[2] == "restore":
        restore(Path(scratch), sys.argv[3])
    elif sys.argv[2] == "checksums":
        checksums(sys.argv[3])
    else:
        constraint(Path(scratch), sys.argv[3], sys.argv[4])
