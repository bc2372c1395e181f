"""Print seeded cases of each operator, with PyTorch's results, as one JSON list.

A case is a graph in ptero's text form whose operands are all constants, and its result's elements.
"""

import json
import random
from collections.abc import Callable

import torch
import torch.nn.functional as F

Case = tuple[str, dict[str, torch.Tensor], torch.Tensor]


def shape() -> list[int]:
    return [random.randint(1, 6) for _ in range(random.randint(1, 4))]


def layer_norm() -> Case:
    x = 3 * torch.randn(*shape(), random.randint(2, 70)) + 5
    weight = torch.randn(x.shape[-1])
    bias = torch.randn(x.shape[-1])
    epsilon = random.choice([1e-12, 1e-5, 0.1])
    y = F.layer_norm(x.double(), x.shape[-1:], weight.double(), bias.double(), epsilon)
    return f"layer_norm(x, w, b) epsilon={epsilon}", {"x": x, "w": weight, "b": bias}, y


def reduction() -> Case:
    x = torch.randn(shape())
    axes = sorted(random.sample(range(x.dim()), random.randint(1, x.dim())))
    name = random.choice(["sum", "mean", "max", "min"])
    function = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))
    return f"reduce_{name}(x) axes={axes}", {"x": x}, function(x, axes, keepdim=True)


def division() -> Case:
    a = torch.randn(shape())
    b = torch.randn([random.choice([1, size]) for size in a.shape[random.randrange(a.dim()) :]])
    return "div(a, b)", {"a": a, "b": b}, a / b


def exponential() -> Case:
    x = 8 * torch.randn(shape())
    return "exp(x)", {"x": x}, x.exp()


def padding() -> Case:
    x = torch.randn([random.randint(1, 6) for _ in range(4)])
    name = random.choice(["zero", "edge", "reflect"])
    mode = {"zero": "constant", "edge": "replicate"}.get(name, name)
    limits = [size if name == "reflect" else 8 for size in x.shape[1:]]
    widths = [[random.randrange(limit), random.randrange(limit)] for limit in limits]
    y = F.pad(x, [width for pair in reversed(widths) for width in pair], mode)
    return f"pad_{name}(x) widths={[[0, 0], *widths]}", {"x": x}, y


def convolution() -> Case:
    groups = random.randint(1, 5)
    inputs = random.choice([1, 1, 3])
    window = [random.randint(1, 3), random.randint(1, 4)]
    stride = [random.randint(1, 2), random.randint(1, 2)]
    pads = [random.randrange(size) for size in window]
    x = torch.randn(2, groups * inputs, 5, 6)
    weight = torch.randn(groups * random.randint(1, 3), inputs, *window)
    y = F.conv2d(x, weight, None, stride, pads, 1, groups)
    x, weight, y = (tensor.permute(0, 2, 3, 1) for tensor in (x, weight, y))
    return f"conv2d(x, w) stride={stride} padding={pads}", {"x": x, "w": weight}, y


def composite() -> Case:
    x = 3 * torch.randn(shape())
    results = {
        "gelu(x)": F.gelu(x),
        "gelu_tanh(x)": F.gelu(x, approximate="tanh"),
        "soft_cap(x) cap=2": 2 * torch.tanh(x / 2),
        "l2_norm(x) epsilon=1e-24": F.normalize(x, dim=-1),
    }
    call = random.choice(list(results))
    return call, {"x": x}, results[call]


def described(make: Callable[[], Case]) -> dict[str, object]:
    call, operands, result = make()
    lines = [
        f"{name} = constant values={tensor.flatten().tolist()} : f32{list(tensor.shape)}"
        for name, tensor in operands.items()
    ]
    lines = ["graph g {", *lines, f"y = {call} : f32{list(result.shape)}", "return y", "}"]
    return {"graph": "\n".join(lines), "result": result.flatten().tolist()}


if __name__ == "__main__":
    random.seed(1)
    torch.manual_seed(1)
    kinds = [layer_norm, reduction, division, exponential, padding, convolution, composite]
    print(json.dumps([described(make) for make in kinds for _ in range(30)]))
