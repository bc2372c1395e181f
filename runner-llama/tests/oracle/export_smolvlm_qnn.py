"""Exports a tiny SmolVLM with ExecuTorch's Qualcomm script, and decodes with its runtime.

Usage: export_smolvlm_qnn.py OUT

OUT gets the three .pte files, the tokenizer's files, picture.png, and answer.json with the prompt's
ids, their greedy continuation, and its log-probabilities. The weights are random.
"""

import json
import sys
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch
from executorch.runtime import Runtime
from PIL import Image
from transformers import AutoProcessor, Idefics3Config, Idefics3ForConditionalGeneration

NAME = "smolvlm_500m_instruct"
CONTEXT = 96
PREFILL = 8
VOCAB = 49280
IMAGE_TOKEN = 49190
WIDTH = 32
HEAD = 16
NEW_TOKENS = 6
QUESTION = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}


def save_model(folder: Path) -> None:
    from executorch.examples.models.smolvlm.convert_weights import smolvlm_tune_to_meta

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": WIDTH // HEAD}
    config = Idefics3Config(
        vision_config=sizes | {"image_size": 512, "patch_size": 32},
        text_config=sizes | {"model_type": "llama", "vocab_size": VOCAB, "pad_token_id": 2},
        scale_factor=2,
        image_token_id=IMAGE_TOKEN,
        pad_token_id=2,
        tie_word_embeddings=False,
    )
    model = Idefics3ForConditionalGeneration(config)
    # With the usual small weights, the picture would hardly move the logits.
    for weight in model.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=1.5 * weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    torch.save(smolvlm_tune_to_meta(model.state_dict()), folder / "decoder.pth")
    params = {"dim": WIDTH, "hidden_dim": 64, "n_layers": 1, "n_heads": WIDTH // HEAD}
    (folder / "params.json").write_text(
        json.dumps(params | {"vocab_size": VOCAB, "use_hf_rope": True})
    )
    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor.save_pretrained(folder)


def export(folder: Path, out: Path) -> None:
    # The script imports these for other models, data sets and evaluations.
    unused = ["datasets", "lm_eval", "lm_eval.evaluator", "torchtune.models.convert_weights"]
    for module in [*unused, "torchtune.training", "pydot", "lm_eval.models.huggingface"]:
        sys.modules[module] = MagicMock(__spec__=MagicMock())
    sys.modules["executorch.examples.models.llama.evaluate.eager_eval"] = MagicMock(
        EagerEvalWrapper=object
    )
    from executorch.examples.qualcomm.oss_scripts.llama import SUPPORTED_LLM_MODELS, llama

    type(SUPPORTED_LLM_MODELS[NAME]).repo_id = str(folder)
    picture = out / "picture.png"
    sample = {"files": [str(picture)], "messages": [QUESTION]}
    (folder / "samples.json").write_text(json.dumps([sample]))
    flags = {
        "decoder_model": NAME,
        "checkpoint": folder / "decoder.pth",
        "params": folder / "params.json",
        "calib_samples": folder / "samples.json",
        "image_path": picture,
        "prompt": "What?",
        "model_mode": "hybrid",
        "prefill_ar_len": PREFILL,
        "max_seq_len": CONTEXT,
        "soc_model": "SM8650",
        "build_folder": folder,
        "artifact": out,
    }
    sys.argv[1:] = [f"--{name}={value}" for name, value in flags.items()]
    sys.argv += ["--compile_only", "--enable_x86_64"]
    llama.main()


def decode(folder: Path, out: Path) -> dict[str, Any]:
    processor = AutoProcessor.from_pretrained(folder)
    inputs = processor(
        text=processor.apply_chat_template([QUESTION], add_generation_prompt=True),
        images=[Image.open(out / "picture.png")],
        size={"height": 512, "width": 512},
        return_tensors="pt",
    )
    names = ["vision_encoder_qnn", "tok_embedding_qnn", "hybrid_llama_qnn"]
    encoder, table, decoder = (Runtime.get().load_program(out / f"{it}.pte") for it in names)
    pixels = inputs["pixel_values"][0].contiguous()
    rows = iter(encoder.load_method("forward").execute([pixels])[0][0].clone())
    scale = decoder.load_method("get_logits_scale").execute([])[0]
    keys = torch.zeros(1, WIDTH // HEAD, HEAD, CONTEXT, dtype=torch.uint16)
    values = torch.zeros(1, WIDTH // HEAD, CONTEXT, HEAD, dtype=torch.uint16)
    prompt = inputs["input_ids"][0].tolist()
    tokens = list(prompt)
    logprobs: list[float] = []
    start = 0
    while len(logprobs) < NEW_TOKENS:
        name, width = ("kv_forward", 1) if logprobs else ("prefill_forward", PREFILL)
        chunk = tokens[start : start + width]
        end = start + len(chunk)
        slots = CONTEXT - width
        ids = torch.tensor([chunk + [0] * (width - len(chunk))], dtype=torch.int32)
        embedded = table.load_method(f"tok_embedding_{name}").execute([ids])[0].clone()
        for index, token in enumerate(chunk):
            if token == IMAGE_TOKEN:
                embedded[0, index] = next(rows)
        cached = (torch.arange(slots) < start).expand(width, slots)
        seen = torch.cat([cached, torch.ones(width, width).tril().bool()], dim=1)
        codes, new_keys, new_values = decoder.load_method(name).execute(
            [
                embedded,
                (seen * 65535).to(torch.uint16)[None, None],
                torch.arange(start, start + width, dtype=torch.int32)[None],
                keys[..., :slots].contiguous(),
                values[:, :, :slots].contiguous(),
            ]
        )
        keys[..., start:end] = new_keys[..., : len(chunk)]
        values[:, :, start:end] = new_values[:, :, : len(chunk)]
        start = end
        if end == len(tokens):
            best = (codes[0, len(chunk) - 1].double() * scale).log_softmax(0).max(0)
            tokens.append(int(best.indices))
            logprobs.append(float(best.values))
    return {"prompt": prompt, "token_ids": tokens[len(prompt) :], "logprobs": logprobs}


def main() -> None:
    out = Path(sys.argv[1]).resolve()
    folder = out / "checkpoint"
    folder.mkdir(parents=True, exist_ok=True)
    if not (out / "vision_encoder_qnn.pte").exists():
        fractal = Image.effect_mandelbrot((256, 256), (-2, -1, 1, 1), 50)
        channels = [fractal, Image.linear_gradient("L"), Image.radial_gradient("L")]
        Image.merge("RGB", channels).crop((0, 0, 256, 200)).save(out / "picture.png")
        save_model(folder)
        export(folder, out)
    (out / "answer.json").write_text(json.dumps(decode(folder, out)))


if __name__ == "__main__":
    main()
