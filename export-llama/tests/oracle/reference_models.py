"""Runs models on `transformers` and saves them in other forms, for `tests/it/transformers.rs`.

Each folder given holds `model` and `request.json`. It gains `logits.f32`, the forms asked for,
and each adapter asked for, as `adapter-N` with its logits in `adapter-N.f32`.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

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


def save_with_vision(model: Any, folder: Path) -> None:
    """The decoder behind an image encoder, as Gemma 3 from 4B up and others are published."""
    outer, encoder = {
        "gemma3_text": ("gemma3", "siglip_vision_model"),
        "ministral3": ("mistral3", "pixtral"),
        "lfm2": ("lfm2_vl", "siglip2_vision_model"),
        "qwen3_5_text": ("qwen3_5", "qwen3_5_vision"),
    }[model.config.model_type]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 32, "patch_size": 2}
    vision = {"model_type": encoder, "num_hidden_layers": 1, "num_attention_heads": 1, **sizes}
    if outer == "qwen3_5":
        vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": model.config.hidden_size}
    config = AutoConfig.for_model(outer, text_config=model.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    if outer == "qwen3_5":
        whole.lm_head.load_state_dict(model.lm_head.state_dict())
        # Its files also hold a head for drafts, whose modules have the decoder's names.
        whole.mtp = torch.nn.ModuleDict({"norm": torch.nn.RMSNorm(8)})
    whole.save_pretrained(folder)


def save_with_encoders(model: Any, folder: Path) -> None:
    """The decoder behind encoders of images and of sound, as Gemma 4 is published."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = {"intermediate_size": 8, "num_key_value_heads": 1, "position_embedding_size": 4}
    config = AutoConfig.for_model(
        "gemma4",
        text_config=model.config.to_dict(),
        vision_config=sizes | vision | {"use_clipped_linears": True},
        audio_config=sizes,
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.save_pretrained(folder)


def adapt(model: Any, settings: dict[str, Any], folder: Path) -> Any:
    """Saves an adapter whose every parameter has moved, as if by training."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    if count := settings.pop("new_tokens", 0):
        model.resize_token_embeddings(model.config.vocab_size + count, mean_resizing=False)
    pickled = settings.pop("pickled", False)
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, safe_serialization=not pickled)
    return adapted.eval()


FORMS: dict[str, Callable[[Any, Path], None]] = {
    "current": save_current,
    "pickled": save_pickled,
    "meta": save_meta,
    "with_vision": save_with_vision,
    "with_encoders": save_with_encoders,
}


def load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)


def save_logits(model: Any, request: dict[str, Any], path: Path) -> None:
    tokens = torch.tensor([request["tokens"]])
    logits = [
        model(tokens, position_ids=start + torch.arange(tokens.shape[1])[None]).logits
        for start in request["starts"]
    ]
    torch.cat(logits).numpy().tofile(path)


def main() -> None:
    torch.set_grad_enabled(False)
    for folder in map(Path, sys.argv[1:]):
        request = json.loads((folder / "request.json").read_text())
        model = load(folder)
        save_logits(model, request, folder / "logits.f32")
        for form in request["forms"]:
            FORMS[form](model, folder / form)
        for index, settings in enumerate(request["adapters"]):
            adapted = adapt(load(folder), settings, folder / f"adapter-{index}")
            save_logits(adapted, request, folder / f"adapter-{index}.f32")


if __name__ == "__main__":
    main()
