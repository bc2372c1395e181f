"""Makes a SpinQuant and a QLoRA checkpoint as Meta publishes them, and runs ExecuTorch's loader.

Arguments: token ids with commas between, then Hugging Face models of Llama's architecture. The
first two layers of the N-th become `spinquant-N` and `qlora-N`. Each folder holds the checkpoint,
`upstream.f32`, which has the logits of ExecuTorch's model, and `exact.f32`, the same with its
activations left in float.
"""

import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from executorch.examples.models.llama.model import Llama2Model
from executorch.examples.models.llama.source_transformation import spin_quant
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from executorch.extension.llm.export.config.llm_config import LlmConfig, PreqMode, SpinQuant
from reference_models import save_meta
from torchao.quantization import linear_quant_modules, utils
from transformers import AutoModelForCausalLM

GROUP_SIZE = 32
RANK = 16


def hadamard(size: int) -> torch.Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix * size**-0.5


def quantize_state(state: dict[str, Any], width: int, kind: str) -> dict[str, Any]:
    """The MLP is padded with zeros to `width`, a power of two, as the transform needs."""
    result = {}
    for name, weight in state.items():
        module = name.removesuffix(".weight")
        if weight.ndim == 1:
            result[name] = weight
            continue
        if module.endswith(("w1", "w3")):
            weight = torch.nn.functional.pad(weight, (0, 0, 0, width - len(weight)))
        if module.endswith("w2"):
            weight = torch.nn.functional.pad(weight, (0, width - weight.shape[1]))
            weight = weight @ hadamard(width) if kind == "spinquant" else weight
        in_layer = module.startswith("layers")
        if in_layer and kind == "qlora":
            a = (0.05 * torch.randn(RANK, weight.shape[1])).bfloat16()
            b = (0.05 * torch.randn(len(weight), RANK)).bfloat16()
            result |= {f"{module}.adaptor.A.weight": a, f"{module}.adaptor.B.weight": b}
            weight = weight - 2 * b.float() @ a.float()
        size, top = (GROUP_SIZE, 7) if in_layer else (weight.shape[1], 127)
        groups = weight.unflatten(1, (-1, size))
        scales = groups.abs().amax(2).clamp(min=1e-8) / top
        result[name] = (groups / scales[..., None]).round().flatten(1).to(torch.int8)
        result[f"{module}.scales"] = scales
    return result


def load_upstream(folder: Path, kind: str) -> Any:
    config = LlmConfig()
    config.base.checkpoint = str(folder / "consolidated.00.pth")
    config.base.params = str(folder / "params.json")
    config.base.preq_mode = PreqMode("8da4w_output_8da8w")
    config.base.preq_group_size = GROUP_SIZE
    config.base.preq_embedding_quantize = "8,0"
    config.debug.generate_full_logits = True
    if kind == "qlora":
        config.quantization.use_qat, config.base.use_lora = True, RANK
        return Llama2Model(config).get_eager_model()
    config.quantization.use_spin_quant = SpinQuant("native")
    model = Llama2Model(config).get_eager_model()
    return spin_quant.inject_fast_hadamard_transform_native_for_spin_quant(model)


def keep(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return x


def convert(source: str, index: int, tokens: torch.Tensor) -> None:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, num_hidden_layers=2)
    for kind in ("spinquant", "qlora"):
        folder = Path(f"{kind}-{index}")
        save_meta(model, folder)
        weights, params = folder / "consolidated.00.pth", folder / "params.json"
        settings = json.loads(params.read_text())
        width = 1 << (settings["hidden_dim"] - 1).bit_length()
        settings |= {"hidden_dim": width, "vocab_size": model.config.vocab_size}
        settings["quantization_args"] = {"group_size": GROUP_SIZE}
        if kind == "qlora":
            settings["lora_args"] = {"rank": RANK, "scale": 2.0}
        params.write_text(json.dumps(settings))
        torch.save(quantize_state(torch.load(weights), width, kind), weights)

        upstream = load_upstream(folder, kind).float()
        upstream(tokens).numpy().tofile(folder / "upstream.f32")
        with (
            mock.patch.object(linear_quant_modules, "per_token_dynamic_quant", keep),
            mock.patch.object(utils, "per_token_dynamic_quant", keep),
        ):
            upstream(tokens).numpy().tofile(folder / "exact.f32")


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    ids, *sources = sys.argv[1:]
    for index, source in enumerate(sources):
        convert(source, index, torch.tensor([[int(it) for it in ids.split(",")]]))


if __name__ == "__main__":
    main()
