"""Saves pictures with Pillow, and prepares them with the processor of `transformers`.

Usage: idefics3_processor.py OUT

It writes each picture's file and its tiles in 8-bit RGB into OUT, and prints a list of the cases.
"""

import io
import json
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, list_repo_files
from PIL import Image, ImageDraw, ImageOps
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ORIENTATION = 0x0112
SMALL = {"tile": 32, "longest_edge": 128, "split": True, "resample": 1}
RANDOM = np.random.default_rng(0)
Settings = dict[str, Any]


def drawing(width: int, height: int) -> Image.Image:
    """Soft colours, grain, hard edges and text, with an alpha that varies."""
    soft = Image.fromarray(RANDOM.integers(0, 256, (5, 7, 4), dtype=np.uint8))
    values = np.asarray(soft.resize((width, height), Image.Resampling.BICUBIC)).astype(np.int16)
    grain = RANDOM.integers(-20, 21, values.shape, dtype=np.int16)
    picture = Image.fromarray((values + grain).clip(0, 255).astype(np.uint8))
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0, 0, width // 3, height // 4), fill="white", outline="black")
    pen.line((0, height, width, 0), fill="red", width=2)
    pen.text((3, 3), "Text 123", fill="black")
    return picture


def saved(picture: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def turned(code: int) -> Image.Exif:
    exif = Image.Exif()
    exif[ORIENTATION] = code
    return exif


def png_of_16_bits(picture: Image.Image, interlaced: bool) -> bytes:
    """Pillow reads these, and cannot write them."""
    upper = np.asarray(picture).astype(np.uint16) << 8
    values = (upper | RANDOM.integers(0, 256, upper.shape, dtype=np.uint16)).astype(">u2")
    passes = [(0, 0, 1, 1)]
    if interlaced:
        passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4)]
        passes += [(2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    rows = [row for top, left, down, right in passes for row in values[top::down, left::right]]
    colour_type = {"RGB": 2, "RGBA": 6}[picture.mode]
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *picture.size, 16, colour_type, 0, 0, interlaced),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    ]
    framed = [struct.pack(">I", len(it) - 4) + it + zlib.crc32(it).to_bytes(4) for it in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def files() -> Iterator[tuple[str, bytes]]:
    rgba = drawing(203, 151)
    rgb = rgba.convert("RGB")
    for sampling in ["4:4:4", "4:2:2", "4:2:0"]:
        for progressive in [False, True]:
            name = f"JPEG {sampling}, progressive {progressive}"
            yield name, saved(rgb, "JPEG", subsampling=sampling, progressive=progressive)
    for mode in ["L", "CMYK"]:
        yield f"JPEG {mode}", saved(rgb.convert(mode), "JPEG")
        yield f"JPEG {mode}, progressive", saved(rgb.convert(mode), "JPEG", progressive=True)
    inks = Image.frombytes("CMYK", rgba.size, rgba.tobytes())
    yield "JPEG with black ink", saved(inks, "JPEG")
    yield "JPEG in RGB", saved(rgb, "JPEG", keep_rgb=True)
    yield "JPEG with restarts", saved(rgb, "JPEG", restart_marker_rows=1)
    yield "JPEG with a video after it", saved(rgb, "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(99)
    yield "JPEG with a gain map", saved(rgb, "MPO", save_all=True, append_images=[rgb.reduce(4)])
    yield "JPEG with stray bytes", saved(rgb, "JPEG").replace(b"\xff\xc4", b"\0\0\xff\xc4", 1)
    yield "JPEG with broken EXIF", saved(rgb, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")
    for code in range(10):
        yield f"JPEG turned {code}", saved(rgb, "JPEG", exif=turned(code))
    for mode in ["1", "L", "LA", "P", "RGB", "RGBA"]:
        yield f"PNG {mode}", saved(rgba.convert(mode), "PNG")
    yield "PNG with a transparent colour", saved(rgb, "PNG", transparency=(255, 0, 0))
    yield "PNG of 4 bits", saved(rgb.quantize(16), "PNG", bits=4, transparency=3)
    yield "PNG of 16 bits", png_of_16_bits(rgb, interlaced=False)
    yield "PNG of 16 bits, interlaced", png_of_16_bits(rgba, interlaced=True)
    yield "PNG turned", saved(rgb, "PNG", exif=turned(6))
    for picture in [rgb, rgba]:
        yield f"WebP {picture.mode}", saved(picture, "WEBP")
        yield f"WebP {picture.mode}, lossless", saved(picture, "WEBP", lossless=True)
    yield "WebP turned", saved(rgb, "WEBP", exif=turned(8))


def cases() -> Iterator[tuple[str, bytes, Settings]]:
    for name, file in files():
        yield name, file, SMALL
    sizes = [(1, 1), (2, 900), (900, 2), (9, 1500), (100, 100), (128, 96), (129, 32), (640, 481)]
    sizes += RANDOM.integers(3, 400, (12, 2)).tolist()
    for width, height in sizes:
        picture = drawing(width, height).convert("RGB")
        yield f"PNG {width}x{height}", saved(picture, "PNG"), SMALL
        yield f"JPEG {width}x{height}", saved(picture, "JPEG", exif=turned(6)), SMALL
    changes: list[Settings] = [{"split": False}, {"resample": 2}, {"resample": 3}]
    changes += [{"longest_edge": edge} for edge in [None, 32, 75]]
    changes += [{"longest_edge": None, "split": False}]
    for change in changes:
        yield f"PNG with {change}", saved(drawing(150, 233), "PNG"), SMALL | change
    large = drawing(1900, 1300).convert("RGB")
    yield "large, turned", saved(large, "JPEG", exif=turned(6)), SMALL
    yield "the model's sizes", saved(large, "JPEG"), SMALL | {"tile": 512, "longest_edge": 2048}


def image_processor(settings: Settings) -> Idefics3ImageProcessorPil:
    return Idefics3ImageProcessorPil(
        do_resize=settings["longest_edge"] is not None,
        size={"longest_edge": settings["longest_edge"] or 1},
        max_image_size={"longest_edge": settings["tile"]},
        do_image_splitting=settings["split"],
        resample=settings["resample"],
    )


def pixels(out: Path) -> Iterator[dict[str, Any]]:
    for index, (name, file, settings) in enumerate(cases()):
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        values = image_processor(settings)(upright)["pixel_values"][0].transpose(0, 2, 3, 1)
        (out / f"{index}.picture").write_bytes(file)
        ((values + 1) * 127.5).round().astype(np.uint8).tofile(out / f"{index}.tiles")
        yield {"name": name, "first_values": values[0, 0, 0].tolist()} | settings


def prompts(folder: Path) -> Iterator[dict[str, Any]]:
    """Tiles of 8 pixels, 4 a side, give the grids of the model's own sizes at no cost."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    own = image_processor(SMALL | {"tile": 8, "longest_edge": 32})
    processor = Idefics3Processor(own, tokenizer, image_seq_len=4, chat_template=template)
    image = {"type": "image"}

    def turn(role: str, *parts: Any) -> dict[str, Any]:
        content = [{"type": "text", "text": it} if isinstance(it, str) else it for it in parts]
        return {"role": role, "content": content}

    conversations = [
        [turn("user", image, "What is this?")],
        [turn("user", image)],
        [turn("user", "Compare ", image, " with\n", image, "\n")],
        [turn("system", "Be brief."), turn("user", image, image, " Which?")],
        [turn("user", image, "What?"), turn("assistant", "A cat."), turn("user", "And", image)],
    ]
    budgets: list[Settings] = [{}, {"do_image_splitting": False}]
    for messages in conversations * 4:
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        sizes = RANDOM.integers(1, 200, (text.count("<image>"), 2)).tolist()
        pictures = [Image.new("RGB", size) for size in sizes]
        for budget in budgets:
            ids = processor(text=text, images=pictures, **budget)["input_ids"][0]
            max_tiles = 1 if budget else None
            yield {"messages": messages, "sizes": sizes, "max_tiles": max_tiles, "ids": ids}


def grids() -> Iterator[list[int]]:
    """The tiles of many sizes under the model's own settings."""
    processor = image_processor(SMALL | {"tile": 512, "longest_edge": 2048})
    sizes = RANDOM.integers(1, 9000, (2000, 2)).tolist()
    sizes += [[4 * unit, share * unit] for unit in range(1, 400) for share in [1, 2, 3]]
    for width, height in sizes + [size[::-1] for size in sizes]:
        yield [width, height, processor.get_number_of_image_patches(height, width, {})[0]]


def main() -> None:
    names = [name for name in list_repo_files(MODEL) if name.endswith(".json")]
    files = {name: hf_hub_download(MODEL, name) for name in names}
    folder = Path(files["config.json"]).parent
    answer = {
        "folder": str(folder),
        "pixels": list(pixels(Path(sys.argv[1]))),
        "prompts": list(prompts(folder)),
        "grids": list(grids()),
    }
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
