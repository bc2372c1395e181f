"""Runs models on `transformers` and saves them in other forms, for `tests/it/transformers.rs`.

Each folder given holds `model` and `request.json`. It gains `logits.f32` and the forms asked for.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

META_MODULES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def save_current(model: Any, folder: Path) -> None:
    """Today's config.json, and safetensors in shards."""
    model.save_pretrained(folder, max_shard_size="100KB")


def save_pickled(model: Any, folder: Path) -> None:
    """A training script's file: parameters that are transposed views of one storage."""
    model.config.save_pretrained(folder)
    state = model.state_dict()
    storage = torch.cat([tensor.t().flatten() for tensor in state.values()])
    parts = storage.split([tensor.numel() for tensor in state.values()])
    views = {
        name: torch.nn.Parameter(part.view(tensor.t().shape).t())
        for (name, tensor), part in zip(state.items(), parts, strict=True)
    }
    torch.save({"step": 9, "model": views}, folder / "pytorch_model.bin", pickle_protocol=4)


def save_meta(model: Any, folder: Path) -> None:
    """Meta's names, with the two rows of each RoPE pair side by side."""
    config, state = model.config, {}
    for name, tensor in model.state_dict().items():
        parts = name.removeprefix("model.").split(".")
        if parts[-2] in ("q_proj", "k_proj"):
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        state[".".join(META_MODULES.get(part, part) for part in parts)] = tensor
    params = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "use_scaled_rope": config.rope_parameters["rope_type"] == "llama3",
        "vocab_size": -1,
    }
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(params))
    torch.save(state, folder / "consolidated.00.pth")


FORMS: dict[str, Callable[[Any, Path], None]] = {
    "current": save_current,
    "pickled": save_pickled,
    "meta": save_meta,
}


def main() -> None:
    torch.set_grad_enabled(False)
    for folder in map(Path, sys.argv[1:]):
        request = json.loads((folder / "request.json").read_text())
        model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
        tokens = torch.tensor([request["tokens"]])
        logits = [
            model(tokens, position_ids=start + torch.arange(tokens.shape[1])[None]).logits
            for start in request["starts"]
        ]
        torch.cat(logits).numpy().tofile(folder / "logits.f32")
        for form in request["forms"]:
            FORMS[form](model, folder / form)


if __name__ == "__main__":
    main()
