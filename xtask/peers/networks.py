"""Everyday networks as programs of torch.export, and ExecuTorch's own export of them.

Usage: networks.py prepare|export|evaluate NAME...

Works in the current folder.
- `prepare` writes NAME.pt2, its samples, and PyTorch's results for the first sample.
- `export` writes NAME.executorch.pte, from the samples that ptero calibrates on.
- `evaluate` runs that and NAME.pte on ExecuTorch's runtime, and writes NAME.cosines.json.

The folder holds scikit-image's wheel for its photographs, and Debian's pocketsphinx-testdata,
unpacked as `speech`. Texts are from PTERO_TEST_DATA.
"""

import json
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Samples = dict[str, Tensor]
SAMPLES = 16
# The samples that ptero keeps from calibration.
HELD_OUT = [0, 5, 10, 15]
PHOTOGRAPHS = """chelsea.png astronaut.png brick.png camera.png clock_motion.png coffee.png
coins.png grass.png hubble_deep_field.jpg ihc.png motorcycle_left.png moon.png page.png retina.jpg
gravel.png rocket.jpg"""


def photographs(size: int, mean: Any = (0.485, 0.456, 0.406), spread: Any = 0.226) -> Tensor:
    from PIL import Image, ImageOps

    wheel = zipfile.ZipFile(next(Path().glob("scikit_image*.whl")))
    pictures = [Image.open(wheel.open(f"skimage/data/{name}")) for name in PHOTOGRAPHS.split()]
    pixels = np.stack([ImageOps.fit(it.convert("RGB"), (size, size)) for it in pictures]) / 255
    scaled = torch.tensor((pixels - mean) / spread, dtype=torch.float32)
    return scaled.permute(0, 3, 1, 2).contiguous()[:, None]


def unit(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = unit(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = unit(outputs, outputs, 3)
        self.downsample = nn.Sequential(*(unit(inputs, outputs, 1, 2) if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = unit(3, 64, 7, 2)
        for index, width in enumerate([64, 128, 256, 512]):
            blocks = BasicBlock(max(width // 2, 64), width), BasicBlock(width, width)
            self.add_module(f"layer{index + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(512, 1000)

    def forward(self, image: Tensor) -> Any:
        x = F.max_pool2d(self.bn1(self.conv1(image)).relu_(), 3, 2, 1)
        for index in range(4):
            x = self.get_submodule(f"layer{index + 1}")(x)
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


class Bottleneck(nn.Module):
    """MobileNetV3's block, with squeeze and excitation."""

    def __init__(self, inputs: int, size: int, hidden: int, outputs: int, stride: int) -> None:
        super().__init__()
        activation = nn.Hardswish() if size == 5 else nn.ReLU()
        depthwise = unit(hidden, hidden, size, stride, hidden)
        self.expand = nn.Sequential(*unit(inputs, hidden, 1), activation, *depthwise, activation)
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(hidden, hidden // 4, 1), nn.ReLU()
        self.gate = nn.Sequential(*squeeze, nn.Conv2d(hidden // 4, hidden, 1), nn.Hardsigmoid())
        self.project = nn.Sequential(*unit(hidden, outputs, 1))

    def forward(self, x: Tensor) -> Any:
        hidden = self.expand(x)
        y = self.project(hidden * self.gate(hidden))
        return x + y if x.shape == y.shape else y


def mobilenet() -> nn.Module:
    """MobileNetV3-Small's sizes, with a gate in every block."""
    sizes = [3, 3, 3, 5, 5, 5, 5, 5, 5, 5, 5]
    hidden = [16, 72, 88, 96, 240, 240, 120, 144, 288, 576, 576]
    widths = [16, 16, 24, 24, 40, 40, 40, 48, 48, 96, 96, 96]
    strides = [2, 2, 1, 2, 1, 1, 1, 1, 2, 1, 1]
    blocks = map(Bottleneck, widths, sizes, hidden, widths[1:], strides)
    pool = *unit(96, 576, 1), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    head = nn.Linear(576, 1024), nn.Hardswish(), nn.Dropout(0.2), nn.Linear(1024, 1000)
    return nn.Sequential(*unit(3, 16, 3, 2), nn.Hardswish(), *blocks, *pool, *head)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> nn.Module:
            first = *unit(inputs, outputs, 3), nn.ReLU()
            return nn.Sequential(*first, *unit(outputs, outputs, 3), nn.ReLU())

        self.down = nn.ModuleList([twice(3, 16), twice(16, 32), twice(32, 64)])
        self.widen = nn.ConvTranspose2d(64, 32, 2, 2)
        self.up = nn.ModuleList([twice(64, 32), twice(48, 16)])
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, image: Tensor) -> Any:
        fine = self.down[0](image)
        middle = self.down[1](F.max_pool2d(fine, 2))
        x = self.down[2](F.max_pool2d(middle, 2))
        x = self.up[0](torch.cat([self.widen(x), middle], 1))
        x = F.interpolate(x, scale_factor=2, mode="bilinear")
        return self.head(self.up[1](torch.cat([x, fine], 1)))


def with_statistics(model: nn.Module, size: int) -> tuple[nn.Module, Samples]:
    """Without real statistics in its batch norms, a random network ignores its input."""
    images = photographs(size)
    torch.optim.swa_utils.update_bn([images[:, 0]], model)
    return model, {"image": images}


def resnet18() -> tuple[nn.Module, Samples]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model, {"image": photographs(224)}


def pretrained(kind: str, name: str, **options: Any) -> Any:
    import transformers

    return getattr(transformers, kind).from_pretrained(name, **options)


class Logits(nn.Module):
    """ExecuTorch takes only tensors as results."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Any:
        return self.model(pixel_values).logits


def vit() -> tuple[nn.Module, Samples]:
    model = pretrained("ViTForImageClassification", "google/vit-base-patch16-224")
    return Logits(model), {"pixel_values": photographs(224, 0.5, 0.5)}


def distilbert() -> tuple[nn.Module, Samples]:
    name = "distilbert/distilbert-base-uncased"
    lines = Path(os.environ["PTERO_TEST_DATA"], "text/dev.txt").read_text().split("\n")
    texts = [line for line in lines if len(line) > 100][:SAMPLES]
    sizes = {"padding": "max_length", "truncation": True, "max_length": 128}
    tokens = pretrained("AutoTokenizer", name)(texts, return_tensors="pt", **sizes)
    samples = {key: tokens[key][:, None] for key in ("input_ids", "attention_mask")}
    return pretrained("AutoModel", name), samples


def whisper() -> tuple[nn.Module, Samples]:
    name = "openai/whisper-tiny"
    files = sorted(Path("speech").rglob("*.wav"))
    header = 22
    sounds = [np.fromfile(file, "<i2")[header:] / 32768 for file in files]
    extract = pretrained("AutoFeatureExtractor", name)
    features = extract(sounds, sampling_rate=16000, return_tensors="pt").input_features
    return pretrained("WhisperModel", name).encoder, {"input_features": features[:, None]}


NETWORKS: dict[str, Callable[[], tuple[nn.Module, Samples]]] = {
    "unet": lambda: with_statistics(UNet(), 128),
    "mobilenet": lambda: with_statistics(mobilenet(), 224),
    "resnet18": resnet18,
    "distilbert": distilbert,
    "dinov2": lambda: (
        pretrained("AutoModel", "facebook/dinov2-small"),
        {"pixel_values": photographs(224)},
    ),
    "vit": vit,
    "whisper": whisper,
}


def prepare(name: str) -> None:
    torch.manual_seed(0)
    model, samples = NETWORKS[name]()
    first = tuple(it[0] for it in samples.values())
    torch.export.save(torch.export.export(model.eval(), first), f"{name}.pt2")
    np.savez(f"{name}.npz", *[it.numpy() for it in samples.values()])
    Path(name).mkdir(exist_ok=True)
    results = torch.utils._pytree.tree_leaves(model(*first))
    for side, tensors in ("input", first), ("output", results):
        for index, tensor in enumerate(tensors):
            np.save(f"{name}/{side}{index}.npy", tensor.detach().numpy())


def load(name: str) -> tuple[nn.Module, Tensor]:
    samples = torch.from_numpy(np.load(f"{name}.npz")["arr_0"])
    return torch.export.load(f"{name}.pt2").module(), samples


def export(name: str) -> None:
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.utils import utils
    from executorch_export import log_compiler_summary
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    log_compiler_summary()
    model, samples = load(name)
    chip = utils.QcomChipset.SM8650
    quantizer = QnnQuantizer(soc_model=chip)
    by_channel = {"is_conv_per_channel": True, "is_linear_per_channel": True}
    quantizer.set_default_quant_config(QuantDtype.use_16a8w, **by_channel)
    observed = prepare_pt2e(model, quantizer)
    with torch.no_grad():
        for index in sorted(set(range(SAMPLES)) - set(HELD_OUT)):
            observed(samples[index])
    htp = utils.generate_htp_compiler_spec(use_fp16=False)
    spec = utils.generate_qnn_executorch_compiler_spec(soc_model=chip, backend_options=htp)
    edge = utils.to_edge_transform_and_lower_to_qnn(convert_pt2e(observed), (samples[0],), spec)
    Path(f"{name}.executorch.pte").write_bytes(edge.to_executorch().buffer)


def evaluate(name: str) -> None:
    import executorch.kernels.quantized  # noqa: F401
    from executorch.runtime import Runtime

    model, samples = load(name)
    report = json.loads(Path(f"{name}.report.json").read_text())
    [given], [taken] = report["inputs"], report["outputs"]
    programs = [Runtime.get().load_program(f"{name}{end}") for end in (".pte", ".executorch.pte")]
    ours, theirs = (program.load_method("forward") for program in programs)
    cosines: dict[str, list[float]] = {"ptero": [], "executorch": []}
    for image in samples[HELD_OUT[:2]]:
        expected = torch.utils._pytree.tree_leaves(model(image))[0]
        codes = ((image / given["scale"]).round() + given["zero_point"]).clamp(0, 65535)
        steps = ours.execute([codes.to(torch.uint16)])[0].float() - taken["zero_point"]
        found = {"ptero": steps * taken["scale"], "executorch": theirs.execute([image])[0]}
        for tool, logits in found.items():
            cosines[tool].append(F.cosine_similarity(logits.double(), expected.double()).item())
    means = {tool: float(np.mean(values)) for tool, values in cosines.items()}
    Path(f"{name}.cosines.json").write_text(json.dumps(means))


if __name__ == "__main__":
    for network in sys.argv[2:]:
        {"prepare": prepare, "export": export, "evaluate": evaluate}[sys.argv[1]](network)
