"""Asks models about a picture with `transformers`, for `tests/it/pictures.rs`.

Each folder given holds `model`. It gains `picture.png`, the prompt's `ids.json`, `logits.f32`,
`current`, which is the model as `transformers` saves it today, and `adapter` with `adapter.f32`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from reference_models import adapt
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3ImageProcessorPil
from transformers import Idefics3Processor as Processor


def main() -> None:
    torch.set_grad_enabled(False)
    for folder in map(Path, sys.argv[1:]):
        source = folder / "model"
        # SmolVLM's own processor prepares pictures alike, but needs packages for video.
        processor = Processor(
            Idefics3ImageProcessorPil.from_pretrained(source),
            AutoTokenizer.from_pretrained(source),
            json.loads((source / "processor_config.json").read_text())["image_seq_len"],
            json.loads((source / "chat_template.json").read_text())["chat_template"],
        )
        pixels = np.random.default_rng(0).integers(0, 256, (20, 50, 3), dtype=np.uint8)
        picture = Image.fromarray(pixels)
        picture.save(folder / "picture.png")
        content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}])
        inputs = processor(text=prompt, images=[picture], return_tensors="pt")
        (folder / "ids.json").write_text(json.dumps(inputs["input_ids"][0].tolist()))

        model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
        model(**inputs).logits.numpy().tofile(folder / "logits.f32")
        model.save_pretrained(folder / "current")
        processor.save_pretrained(folder / "current")
        adapted = adapt(model, {"target_modules": ["q_proj", "fc2", "proj"]}, folder / "adapter")
        adapted(**inputs).logits.numpy().tofile(folder / "adapter.f32")


if __name__ == "__main__":
    main()
