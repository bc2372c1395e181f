"""Checks embeddings and pictures on the toys in the working folder, with NumPy and Pillow."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import ptero
from PIL import Image

ORIENTATION = 0x0112


def failure(kind: type[BaseException], work: Callable[[], object]) -> str:
    try:
        work()
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind.__name__}")


def check_embedder(embedder: ptero.Embedder) -> None:
    assert (embedder.task, embedder.dimensions, embedder.max_tokens) == ("embed", 26, 48)
    assert embedder.embed("aab", dimensions=2) == [[2, 1]] and embedder.embed([]) == []
    assert np.array(embedder.embed(iter("abc"), prompt_name="query")).shape == (3, 26)
    texts = ["a" * 40, "b" * 50]
    assert "index 1" in failure(ptero.ContextError, lambda: embedder.embed(texts))
    told: list[tuple[int, int]] = []
    cut = embedder.embed(texts, truncate=True, on_progress=lambda *counts: told.append(counts))
    assert cut.truncated == [0, 4] and "cut" in cut.notes[0] and told == [(0, 90), (48, 90)]
    failure(ZeroDivisionError, lambda: embedder.embed("a", on_progress=lambda done, _: 1 / done))
    raw: Any = b"text"
    assert "decode" in failure(ptero.SettingError, lambda: embedder.embed(raw))
    assert "embedding model" in failure(ptero.Error, lambda: embedder.rerank("a", ["b"]))


def saved(image: Any, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()


def check_pictures(model: ptero.Model) -> None:
    def seen(prompt: Any = "What?", images: Any = ()) -> float:
        answer = model.generate(prompt, images=images, max_tiles=1, max_tokens=1, logprobs=True)
        return answer.logprobs[0].logprob

    image = Image.open("photo.jpg")
    expected = seen(images=["photo.jpg"])
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    turned = saved(image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    opened = Image.open(io.BytesIO(turned))
    forms = [Path("photo.jpg"), turned, opened, image.convert("RGBA"), np.asfortranarray(image)]
    assert all(seen(images=form) == expected for form in forms)
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
    assert seen([{"role": "user", "content": parts}]) == expected
    deep = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    assert seen(images=deep) == seen(images=np.asarray(image.convert("L"))) != expected

    by_name = [{"role": "user", "content": [{"type": "image", "image": "photo.jpg"}]}]
    assert "fetches nothing" in failure(ptero.SettingError, lambda: seen(by_name))
    assert "absent.png" in failure(ptero.Error, lambda: seen(images="absent.png"))
    assert "uint8" in failure(ptero.SettingError, lambda: seen(images=np.zeros((2, 2, 3))))
    planes = np.zeros((3, 8, 8), np.uint8)
    assert "channels" in failure(ptero.SettingError, lambda: seen(images=planes))

    chat = model.chat()
    assert chat.send("What?", images=[image]).encoded_tiles == 13
    assert chat.send("And?").encoded_tiles == 0
    assert model.chat(messages=chat.messages).count_tokens() == chat.count_tokens()


with ptero.load_embedder("embedder.cpu.pte") as loaded:
    check_embedder(loaded)
assert "closed" in failure(ptero.Error, lambda: loaded.embed("a"))
assert "embedding model" in failure(ptero.Error, lambda: ptero.load("embedder.cpu.pte"))
with ptero.load_embedder("reranker.cpu.pte") as reranker:
    assert reranker.rerank("x", ["b", "aa"], top_n=1) == [ptero.Ranked(1, 197, "aa")]
with ptero.load("vlm.cpu.pte") as vlm:
    assert vlm.takes_pictures
    check_pictures(vlm)
