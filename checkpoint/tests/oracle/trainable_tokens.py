"""Save adapters with trainable tokens, in each form that `peft` has for them.

Takes a folder. For each adapter, prints a line of JSON with its folder, and with the embedding
table and the head that the adapted model computes with.
"""

# mypy: ignore-missing-imports

import itertools
import json
import sys
from pathlib import Path

import peft
import torch
import transformers

WIDTH = 8
TOKENS = 20


def write_base(folder: Path, tied: bool) -> None:
    config = transformers.LlamaConfig(
        vocab_size=TOKENS,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=1,
        tie_word_embeddings=tied,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


@torch.no_grad()
def write_adapter(base: Path, folder: Path, size: int, trains_head: bool, whole: bool) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(size, mean_resizing=False)
    config = peft.LoraConfig(
        r=1,
        target_modules=["q_proj"],
        modules_to_save=["lm_head"] if trains_head else None,
        trainable_token_indices=[size - 1, 3, size - 2],
    )
    adapted = peft.get_peft_model(model, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.normal_()
    adapted.save_pretrained(folder, save_embedding_layers=whole)
    table = model.model.embed_tokens(torch.arange(size)).flatten().tolist()
    head = model.lm_head(torch.eye(WIDTH)).T.flatten().tolist()
    print(json.dumps({"folder": str(folder), "table": table, "head": head}))


def main() -> None:
    torch.manual_seed(0)
    root = Path(sys.argv[1])
    for tied in (False, True):
        base = root / f"base-{tied}"
        write_base(base, tied)
        for size, trains_head, whole in itertools.product(
            (18, 20, 22), (False, True), (False, True)
        ):
            # `peft` cannot run a tied head that is trained, nor load an unsaved resized one.
            works = not trains_head if tied else size == TOKENS or trains_head or whole
            shows_size = size >= TOKENS or trains_head or whole
            if works and shows_size:
                folder = root / f"tied-{tied}-{size}-head-{trains_head}-whole-{whole}"
                write_adapter(base, folder, size, trains_head, whole)


if __name__ == "__main__":
    main()
