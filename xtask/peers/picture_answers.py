"""Let `transformers` answer questions about real photographs and screenshots.

Writes each picture, the float32 logits of its greedy answer, and `cases.json` into a folder.
The pictures come from the archives of scikit-image and Flask, and from scikit-learn.
"""

import json
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import sklearn.datasets
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

ANSWER_TOKENS = 32
PHOTOGRAPHS = [
    "astronaut.png",
    "brick.png",
    "camera.png",
    "chelsea.png",
    "clock_motion.png",
    "coffee.png",
    "coins.png",
    "grass.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "moon.png",
    "motorcycle_left.png",
    "page.png",
    "retina.jpg",
    "rocket.jpg",
    "text.png",
]
# It gets all its tiles, and each other picture gets one.
TILED = "motorcycle_left.png"
QUESTIONS = [
    "Can you describe this image?",
    "What is shown here? Give details.",
    "Write a long caption for this picture.",
]


def gather(archives: Path, folder: Path) -> list[Path]:
    with zipfile.ZipFile(next(archives.glob("scikit_image*.whl"))) as wheel:
        for name in PHOTOGRAPHS:
            (folder / name).write_bytes(wheel.read(f"skimage/data/{name}"))
    with tarfile.open(next(archives.glob("flask*.tar.gz"))) as sources:
        for member in sources:
            if member.name.endswith(".png") and (content := sources.extractfile(member)):
                (folder / Path(member.name).name).write_bytes(content.read())
    for path in (Path(sklearn.datasets.__file__).parent / "images").glob("*.jpg"):
        shutil.copy(path, folder)
    return sorted(it for it in folder.iterdir() if it.suffix in (".png", ".jpg"))


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit("usage: picture_answers.py MODEL ARCHIVES FOLDER")
    model_folder, archives, folder = map(Path, sys.argv[1:])
    processor = AutoProcessor.from_pretrained(model_folder, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(model_folder, dtype=torch.float32)
    cases = []
    for index, path in enumerate(gather(archives, folder)):
        question = QUESTIONS[index % len(QUESTIONS)]
        content = [{"type": "image"}, {"type": "text", "text": question}]
        chat = [{"role": "user", "content": content}]
        inputs = processor(
            text=processor.apply_chat_template(chat, add_generation_prompt=True),
            images=[Image.open(path)],
            do_image_splitting=path.name == TILED,
            return_tensors="pt",
        )
        answer = model.generate(
            **inputs, max_new_tokens=ANSWER_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        torch.cat(answer.logits).numpy().tofile(path.with_suffix(".logits"))
        start = inputs["input_ids"].shape[1]
        ids = answer.sequences[0].tolist()
        tiles = inputs["pixel_values"].shape[1]
        cases.append(
            {"picture": path.name, "tiles": tiles, "prompt": ids[:start], "answer": ids[start:]}
        )
        print(f"{path.name}: {processor.decode(ids[start:])!r}", file=sys.stderr)
    (folder / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main()
