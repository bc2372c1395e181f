"""Exports language models for XNNPACK with ExecuTorch, and records its runtime's logits.

    export_llama.py FOLDER NAME...            tiny models with random weights; see VARIANTS
    export_llama.py FOLDER --from CHECKPOINT  a Hugging Face Llama checkpoint, as 8da4w

Each model becomes NAME.pte. A tiny one also gets NAME.logits.npy, the last row of logits after
each of CALLS. A layer takes about half a minute to export.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.examples.models.llama.export_llama_lib import build_args_parser, export_llama
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from executorch.extension.llm.export.config.llm_config import LlmConfig
from executorch.extension.pybindings import portable_lib
from executorch.kernels import quantized  # noqa: F401
from safetensors.torch import load_file

Params = dict[str, Any]
Weights = dict[str, torch.Tensor]

CALLS = [[1, 17, 230, 45, 511], [99], [3, 404, 77], [256], [8]]
TINY: Params = dict(dim=64, n_layers=1, n_heads=4, n_kv_heads=2, vocab_size=512, hidden_dim=128)
CUSTOM = "--use_sdpa_with_kv_cache"
EXTENDED = "--xnnpack-extended-ops"
INT4 = "-qmode 8da4w -G 32"

# The changes to the architecture, and the flags.
VARIANTS: dict[str, tuple[Params, str]] = {
    "qwen2_biases": (
        dict(attention_qkv_bias=True, use_hf_rope=True),
        f"{CUSTOM} {INT4} --generate_full_logits",
    ),
    "qlora_ptd": (
        dict(quantization_args=dict(group_size=32), lora_args=dict(rank=16, scale=2.0)),
        f"{CUSTOM} {EXTENDED} --use_qat --use_lora 16 --preq_mode 8da4w_output_8da8w "
        "--preq_group_size 32 --preq_embedding_quantize 8,0",
    ),
    "int8_static": ({}, f"{EXTENDED} --pt2e_quantize xnnpack_dynamic --disable_dynamic_shape"),
}


def export(folder: Path, name: str, params: Params, weights: Weights, flags: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch) / "weights.pth"
        params_file = Path(scratch) / "params.json"
        torch.save(weights, checkpoint)
        params_file.write_text(json.dumps(params))
        arguments = ["-c", str(checkpoint), "-p", str(params_file), "-o", str(folder)]
        arguments += ["-n", str(folder / f"{name}.pte"), "-kv", "-X", "-d", "fp32"]
        config = LlmConfig.from_args(build_args_parser().parse_args(arguments + flags.split()))
        if name.endswith("_ptd"):
            config.export.foundation_weights_file = name
        export_llama(config)


def random_weights(params: Params) -> Weights:
    torch.manual_seed(0)
    weights = {}
    for key, value in construct_transformer(ModelArgs(**params)).named_parameters():
        noise = torch.randn(value.shape)
        if "norm" in key:
            weights[key] = 1 + noise / 10
        else:
            weights[key] = noise if "tok_" in key else noise / value.shape[-1] ** 0.5
    return weights


def as_qlora(weights: Weights) -> Weights:
    """The layout of Meta's checkpoints: integer weights with their scales, and adapters."""
    # The exporter takes the first tensor's type for that of the checkpoint.
    result = {"norm.weight": weights["norm.weight"]}
    for key, value in weights.items():
        layer = key.removesuffix(".weight")
        if value.dim() == 1:
            result[key] = value
            continue
        rows, columns = value.shape
        inner = key.startswith("layers.")
        groups = value.view(rows, -1, 32 if inner else columns)
        scales = groups.abs().amax(-1) / (7 if inner else 127)
        result[key] = (groups / scales[..., None]).round().to(torch.int8).view(rows, columns)
        result[f"{layer}.scales"] = scales
        if inner:
            result[f"{layer}.adaptor.A.weight"] = (torch.randn(16, columns) / 16).bfloat16()
            result[f"{layer}.adaptor.B.weight"] = (torch.randn(rows, 16) / 16).bfloat16()
    return result


def record_logits(folder: Path, name: str) -> None:
    data = str(folder / f"{name}.ptd") if name.endswith("_ptd") else None
    module = portable_lib._load_for_executorch(str(folder / f"{name}.pte"), data)
    rows = []
    position = 0
    for call in CALLS:
        for tokens in [[token] for token in call] if name.endswith("_static") else [call]:
            logits = module.forward((torch.tensor([tokens]), torch.tensor([position])))[0]
            position += len(tokens)
        rows.append(logits.reshape(-1, TINY["vocab_size"])[-1].clone())
    np.save(folder / f"{name}.logits.npy", torch.stack(rows).numpy())


def export_tiny(folder: Path, name: str) -> None:
    changes, flags = VARIANTS[name]
    params = TINY | changes
    weights = random_weights(params)
    if "lora_args" in params:
        weights = as_qlora(weights)
    export(folder, name, params, weights, f"--max_seq_length 32 --max_context_length 64 {flags}")
    record_logits(folder, name)


def export_checkpoint(folder: Path, source: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    params = dict(
        dim=config["hidden_size"],
        n_layers=config["num_hidden_layers"],
        n_heads=config["num_attention_heads"],
        n_kv_heads=config["num_key_value_heads"],
        vocab_size=config["vocab_size"],
        hidden_dim=config["intermediate_size"],
        norm_eps=config["rms_norm_eps"],
        rope_theta=config["rope_theta"],
        use_hf_rope=True,
    )
    renames = {
        "model.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    } | {f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"}
    weights = {}
    for key, value in load_file(source / "model.safetensors").items():
        for old, new in renames.items():
            key = key.replace(old, new)
        weights[key] = value.float()
    weights.setdefault("output.weight", weights["tok_embeddings.weight"].clone())
    ids = dict(get_bos_id=config["bos_token_id"], get_eos_ids=[config["eos_token_id"]])
    metadata = json.dumps(ids, separators=(",", ":"))
    flags = f"{CUSTOM} {EXTENDED} {INT4} -E 8,0 --metadata {metadata}"
    flags += " --max_seq_length 129 --max_context_length 1024"
    export(folder, f"{source.name}.8da4w", params, weights, flags)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    if sys.argv[2] == "--from":
        export_checkpoint(target, Path(sys.argv[3]).resolve())
    else:
        for variant in sys.argv[2:]:
            export_tiny(target, variant)
