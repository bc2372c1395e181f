"""Writes small programs into this folder, with samples and with the results for the first one.

A program has an output for each case. To test an operator, add a line to one of them.
"""

import runpy
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SAMPLES = 24
INFINITY = float("inf")
# The files are saved as Python's `ptero.export` saves them.
HANDOVER = runpy.run_path(str(Path(__file__).parents[3] / "python/ptero/_program.py"))
Cases = dict[str, Tensor]


def weight(*shape: int) -> Tensor:
    """A constant of the program, which is the same in every call."""
    values = np.random.default_rng(shape).standard_normal(shape) / np.prod(shape[1:]) ** 0.5
    return torch.tensor(values, dtype=torch.float32)


def activations(x: Tensor) -> Cases:
    cube = x + 0.044715 * x**3
    return {
        "relu": x.relu(),
        "relu6": F.relu6(4 * x),
        "hardtanh": F.hardtanh(x, -0.5, 2.0),
        "sigmoid": x.sigmoid(),
        "tanh": x.tanh(),
        "hardswish": F.hardswish(2 * x),
        "hardsigmoid": F.hardsigmoid(2 * x),
        "gelu": F.gelu(x),
        "gelu_tanh": F.gelu(x, approximate="tanh"),
        "spelled_gelu": 0.5 * x * (1 + torch.tanh(0.7978845608 * cube)),
        "silu": F.silu(x),
        "mish": F.mish(x),
        "leaky_relu": F.leaky_relu(x, 0.2),
        "prelu": F.prelu(x, weight(4)),
        "elu": F.elu(x, 0.7),
        "celu": F.celu(x, 0.7),
        "selu": F.selu(x),
        "softplus": F.softplus(x, 2.0),
        "log_sigmoid": F.logsigmoid(x),
        "threshold": F.threshold(x, 0.1, -1.0),
        "glu": F.glu(x, 1),
        "erf": x.erf(),
        "softmax": x.softmax(1),
        "log_softmax": x.log_softmax(-1),
    }


def arithmetic(x: Tensor, y: Tensor) -> Cases:
    positive = x.abs() + 0.5
    return {
        "add": torch.add(x, y, alpha=2) - 1,
        "rsub": 3 - x * y,
        "div": y / positive / 3,
        "reciprocal": positive.reciprocal(),
        "extremes": torch.maximum(x, y) - torch.min(x, -y) + torch.minimum(x, y),
        "clamp": x.clamp(-1, 0.5) + x.clamp_min(0.2) + x.clamp(max=y) + x.clamp_max(0.1),
        "pow": x**3 + positive**-2 + positive**0.3 + 2**x + x.square(),
        "roots": positive.sqrt() + positive.rsqrt(),
        "sin": (3 * x).sin(),
        "cos": (3 * x).cos(),
        "exp": (x / 2).exp() + (x / 2).expm1(),
        "log": positive.log() + positive.log1p() + positive.log2() + positive.log10(),
        "sign": x.sign(),
        "floor": (3 * x).floor() + (3 * y).ceil(),
        "round": (3 * x).round() + (3 * y).trunc(),
        "remainder": (3 * x) // 2 + x % 1.5 + torch.div(3 * y, 2, rounding_mode="trunc"),
        "addcmul": torch.addcmul(x, x, y, value=0.5) + torch.lerp(x, y, 0.3),
        "where": torch.where((x > y) & ~(x >= 1) | (y < -1) ^ (x <= 0), x, y * 2),
        "masked_fill": x.masked_fill(torch.logical_or(x.isnan(), x.isinf()) | (y > 0), 2.0),
        "sum": x.sum((0, 2)) + x.mean() + x.amax((0, 2)) - x.amin((0, 2)),
        "max": x.max(1, keepdim=True).values + x.min() + x.max(1, keepdim=True).indices,
        "argmax": x.argmax(-1) + x.argmin(-1),
        "any": (x > 1).any(-1).float() + (x > -1).all(-1),
        "variance": x.var(-1) + x.std(-1, unbiased=False) + torch.var_mean(x, -1)[1],
        "norm": F.normalize(x, dim=1) + x.norm(1, -1, True) + torch.linalg.norm(x, dim=0),
        "logsumexp": x.logsumexp(1),
        "cumsum": x.cumsum(-1),
    }


def movement(x: Tensor) -> Cases:
    changed = x * 2
    row = changed[0, 1]
    changed[:, :, 1::2] = x[:, :, :3] + 1
    changed.permute(0, 2, 3, 1)[..., 0].relu_()
    changed.view(2, -1)[1].zero_()
    changed.transpose(1, 2).reshape(-1).fill_(9.0)
    changed[:, [3, 1], 0] = 5.0
    with torch.no_grad():
        grid = torch.meshgrid(torch.arange(6), torch.linspace(0, 1, 8).long(), indexing="ij")
    return {
        "in_place": changed,
        "earlier_view": row,
        "views": x.flatten(1, 2).unflatten(1, (3, 8)).movedim(1, -1).unsqueeze(0)[..., 1].mT,
        "split": torch.cat([*x.split([1, 3], 1)[::-1], x.chunk(2, 1)[0], x.narrow(1, -3, 2)], 1),
        "stack": torch.stack(x.unbind(1), -1).squeeze().contiguous(),
        "expand": x[:, :1, :, :1].expand(2, 11, 6, 3).clone() + x[0, 0, :3].t()[0],
        "steps": x[:, ::3, 1::2, -7::3],
        "repeat": x.repeat(2, 1, 1, 3).repeat_interleave(2, 1) + x.tile(2, 2, 1, 3),
        "flip": x.flip(1, 3).roll((2, -1), (2, 3)) + x.roll(5),
        "triangles": x.tril(1) + 2 * x.triu(2) + torch.eye(6, 8) + grid[0] + torch.ones_like(x),
        "pad": F.pad(x, (1, 2, -1, 3)) + F.pad(x, (2, 1, 1, 1), value=1.5),
        "pad_modes": torch.cat([F.pad(x, (2, 1, 0, 3), it) for it in PAD_MODES]),
        "shuffles": F.pixel_unshuffle(F.pixel_shuffle(F.channel_shuffle(x, 2), 2)[..., 2:], 2),
        "unfold": x.unfold(3, 3, 2),
        "index": x[:, [2, -1, 0], :, torch.tensor([[1], [-2]])],
        "index_select": x.index_select(2, torch.tensor([5, 0, 3, 3, 1, 5])),
        "gather": x.gather(3, weight(2, 3, 6, 5).argmax(1, True).expand(2, 2, 6, 5)),
        "many_axes": (x.view(2, 2, 2, 3, 2, 8).permute(5, 3, 1, 4, 2, 0) + weight(2, 1, 2)).sum(1),
    }


PAD_MODES = ("reflect", "replicate", "circular")


def images(x: Tensor) -> Cases:
    line = x[:, :, 0]
    statistics = weight(4), weight(4).abs() + 0.5
    sizes: list[dict[str, Any]] = [{"scale_factor": 2.0}, {"size": (7, 13)}]
    resized = {
        f"{mode}_{index}": F.interpolate(x, mode=mode, **how)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
        for index, how in enumerate(sizes)
    }
    return resized | {
        "conv2d": F.conv2d(x, weight(6, 4, 3, 2), weight(6), (2, 1), (1, 0)),
        "same": F.conv2d(x, weight(4, 4, 2, 4), padding="same"),
        "grouped": F.conv2d(x, weight(6, 2, 3, 3), groups=2, padding=3),
        "depthwise": F.conv2d(x, weight(4, 1, 5, 5), None, 2, 2, groups=4),
        "dilated": F.conv2d(x, weight(4, 4, 3, 3), None, 1, (2, 1), (2, 3)),
        "dilated_stride": F.conv2d(x, weight(4, 4, 3, 3), None, (2, 1), 2, 2),
        "conv1d": F.conv1d(line, weight(6, 4, 3), weight(6), 2, 1),
        "dilated1d": F.conv1d(line, weight(4, 1, 3), None, 1, "same", 3, 4),
        "transposed": F.conv_transpose2d(x, weight(4, 3, 2, 2), weight(3), 2),
        "overlapping": F.conv_transpose2d(x, weight(4, 3, 3, 4), None, (2, 3), 1, (1, 2), 2),
        "transposed1d": F.conv_transpose1d(line, weight(4, 2, 3), None, 2, 2, 1, 1, 2),
        "max_pool": F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        "avg_pool": F.avg_pool2d(x, 3, 2, 1, True) + F.avg_pool2d(x, 3, 2, 1, True, False),
        "pool1d": F.max_pool1d(line, 3) + F.avg_pool1d(line, 3),
        "adaptive": F.adaptive_avg_pool2d(x, (4, 5)) + F.adaptive_max_pool2d(x, (4, 5)),
        "global": F.adaptive_avg_pool2d(x, 1) + F.adaptive_max_pool2d(x, (3, 2)),
        "adaptive1d": F.adaptive_avg_pool1d(line, 2) + F.adaptive_max_pool1d(line, 2),
        "corners": F.interpolate(x, (14, 5), mode="bilinear", align_corners=True),
        "factor": F.interpolate(line, None, 1.7, "linear") + F.interpolate(line, None, 1.7),
        "antialias": F.interpolate(x, (4, 3), mode="bilinear", antialias=True),
        "soft_cubic": F.interpolate(x, (4, 12), mode="bicubic", antialias=True),
        "batch_norm": F.batch_norm(x, *statistics, weight(4), weight(4)),
        "group_norm": F.group_norm(x, 2, weight(4), weight(4)),
        "instance_norm": F.instance_norm(x, weight=weight(4)),
        "layer_norm": F.layer_norm(x, (9, 10), weight(9, 10)) + F.rms_norm(x, (10,), weight(10)),
    }


def text(ids: Tensor, mask: Tensor) -> Cases:
    is_word = ids.ne(1).int()
    positions = (is_word.cumsum(1).type_as(is_word) * is_word).long() + 1
    x = 3 * F.embedding(ids, weight(50, 16)) + F.embedding(positions, weight(12, 16))
    heads = x.view(2, 8, 4, 4).transpose(1, 2)
    keeps = mask[:, None, None, :]
    scores = heads @ heads.mT
    attend = F.scaled_dot_product_attention
    centred = x - x.mean(-1, keepdim=True)
    return {
        "linear": F.linear(x, weight(5, 16), weight(5)) * weight(5) + 1,
        "products": torch.addmm(weight(8), x[0], x[1].t(), beta=2) + weight(8, 16) @ x.mT,
        "vectors": torch.outer(x[0] @ x[1, 0], x[0, 0]) + torch.baddbmm(x, x[..., :8], x, alpha=2),
        "einsum": torch.einsum("bhqd,bhkd,...k->bqh", heads, heads, x[:, :4, :8]),
        "masked": attend(heads, heads, heads, keeps.bool(), scale=0.7),
        "causal": attend(heads, heads[:, :2], heads[:, :2], is_causal=True, enable_gqa=True),
        "added_mask": (scores + (1.0 - keeps.float()) * torch.finfo().min).softmax(-1),
        "filled_mask": scores.masked_fill(keeps == 0, -INFINITY).softmax(-1),
        "mean_pool": (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1e-9),
        "max_pool": x.masked_fill(mask[..., None] == 0, -1e9).amax(1),
        "last_token": x[torch.arange(2), mask.sum(1) - 1],
        "one_hot": F.one_hot(ids % 5, 5),
        "spelled_norm": centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt(),
    }


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class Sequences(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.front = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 1))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.lstm = nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 4, bias=False)

    def forward(self, sound: Tensor) -> Cases:
        x = self.encoder(self.front(sound).transpose(1, 2))
        steps, (_, cell) = self.lstm(x)
        return {"encoder": x, "lstm": steps, "cell": cell, "gru": self.gru(x.transpose(0, 1))[1]}


class Classifier(nn.Module):
    """A stem, a residual block, a block as MobileNet has them, and a head."""

    def __init__(self) -> None:
        super().__init__()

        def unit(inputs: int, size: int, groups: int, activation: nn.Module) -> nn.Module:
            norm = nn.BatchNorm2d(16)
            for statistic in norm.running_mean, norm.running_var, norm.weight, norm.bias:
                assert statistic is not None
                nn.init.uniform_(statistic, 0.1, 0.6)
            convolution = nn.Conv2d(inputs, 16, size, 1, size // 2, 1, groups, False)
            return nn.Sequential(convolution, norm, activation)

        self.stem = nn.Sequential(unit(3, 3, 1, nn.ReLU(True)), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.ModuleList([unit(16, 3, 1, nn.ReLU6()), unit(16, 5, 16, nn.Hardswish())])
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(16, 10))

    def forward(self, image: Tensor) -> Cases:
        x = self.stem(image.contiguous(memory_format=torch.channels_last))
        for block in self.blocks:
            x = x + block(x)
        return {"logits": self.head(x.mean((2, 3)))}


class Unsupported(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ranking = Function(lambda x: x.sort().values.cumprod(0))
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x: Tensor) -> Any:
        return self.ranking(x), self.norm(x), x.nonzero()


def normal(*shapes: tuple[int, ...]) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def tokens() -> tuple[Tensor, ...]:
    mask = (torch.arange(8) < torch.randint(3, 9, (2, 1))).long()
    return torch.randint(2, 50, (2, 8)) * mask + (1 - mask), mask


def write(
    name: str, model: nn.Module, draw: Callable[[], tuple[Tensor, ...]], **options: Any
) -> None:
    samples = [draw() for _ in range(SAMPLES)]
    example = options.pop("example", samples[1])
    program = torch.export.export(model.eval(), example, **options)
    HANDOVER["as_file"](program, f"{name}.pte", ".")
    torch.export.save(program.run_decompositions(), f"{name}-decomposed.pt2")
    Path(HANDOVER["with_files"]({"calibration": samples}, ".")["calibration"]).rename(f"{name}.npz")
    Path(name).mkdir()
    for index, tensor in enumerate(samples[0]):
        np.save(f"{name}/input{index}.npy", tensor.numpy())
    with torch.no_grad():
        cases = model(*samples[0])
    for index, tensor in enumerate(cases.values()):
        np.save(f"{name}/output{index}.npy", tensor.numpy())
    Path(name, "cases.txt").write_text("\n".join(cases))


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    write("activations", Function(activations), normal((2, 4, 16)))
    write("arithmetic", Function(arithmetic), normal((4, 12, 10), (12, 1)))
    write("movement", Function(movement), normal((2, 4, 6, 8)))
    write("images", Function(images), normal((2, 4, 9, 10)))
    write("text", Function(text), tokens)
    write("sequences", Sequences(), normal((2, 8, 3)))
    free = torch.export.Dim.AUTO
    write(
        "classifier",
        Classifier().to(memory_format=torch.channels_last),
        normal((1, 3, 16, 12)),
        example=(torch.randn(2, 3, 20, 20),),
        dynamic_shapes=[{0: free, 2: free, 3: free}],
    )
    torch.export.save(torch.export.export(Unsupported(), (torch.randn(3, 4),)), "unsupported.pt2")


if __name__ == "__main__":
    main()
