"""Exports small programs with ExecuTorch and records what its runtime makes of them.

Usage: export_cases.py FOLDER

Each case becomes FOLDER/NAME.pte. For call C of its `forward`, the bytes of input I go to
NAME.C.in.I and those of output O to NAME.C.out.O. If NAME starts with `near_`, its outputs are
floats that need not be equal to the last bit.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from executorch.kernels import quantized  # noqa: F401 (defines the quantized out variants)
from executorch.runtime import Runtime
from torch import Tensor
from torch._higher_order_ops.map import map as map_rows

aten = torch.ops.aten
codes = torch.ops.quantized_decomposed
llama = torch.ops.llama
Outputs = Sequence[Tensor]


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Outputs]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Outputs:
        return tuple(self.function(*inputs))


def copies(x: Tensor, row: Tensor) -> Outputs:
    last = x.unsqueeze(0).to(memory_format=torch.channels_last)
    return [
        x.permute(2, 0, 1),
        x.view(6, -1),
        x.view(4, 6) + 1,
        x[1],
        x.select(-1, -2),
        x[:, 1:],
        x[:, :, -3:100:2],
        x.unsqueeze(1),
        row.squeeze(0),
        aten.squeeze_copy.dim(row, 0),
        row.expand(2, 3, 4),
        x.clone(),
        aten.alias_copy(x),
        aten.copy(x, row),
        torch.cat([x, x[:, :1], x], dim=-2),
        torch.slice_scatter(x, x[:, :, :2], dim=2, start=1, step=2),
        torch.select_scatter(x, x[:, 0], dim=1, index=2),
        (x * 50).to(torch.int32),
        x.to(torch.float16),
        x.to(torch.bfloat16),
        x.to(torch.float64),
        x.to(torch.bool),
        last.contiguous(),
    ]


def conversions(x: Tensor) -> Outputs:
    return [x.clone(), x.to(torch.float16), x.view(-1) + 1, (x + 1).view(4, 6) * 2]


def arithmetic(x: Tensor, row: Tensor, n: Tensor) -> Outputs:
    ties = x.to(torch.int64)
    comparisons = [torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge]
    return [
        torch.add(x, row, alpha=2),
        torch.sub(x, n, alpha=4),
        x * row,
        x / row,
        n * n - n,
        x.half() * row.half(),
        aten.add.Scalar(x, 0.1),
        aten.sub.Scalar(n, 3),
        aten.mul.Scalar(n, 0.3),
        aten.div.Scalar(x, 4),
        -x,
        -n,
        ~n,
        n & (n + 5),
        (n.to(torch.uint8) * (n + 90).to(torch.uint8)) & (n - 7).to(torch.uint8),
        ~(x > 0),
        torch.logical_not(n),
        torch.logical_and(x > 0, n),
        (x > 2).any(1),
        aten.remainder.Scalar(n * n + 4, 3),
        torch.remainder(n * n + 4, n + 5),
        x.relu(),
        torch.where(x > row, x, -1.5),
        *(compare(ties, n) for compare in comparisons),
        *(compare(n, 1) for compare in comparisons),
        torch.arange(2, 11, 3) + n[:3],
        torch.arange(0.5, 1.4, 0.25) * row,
        torch.full((2, 4), 7.5) + row,
        torch.full_like(n, -3),
    ]


def products(a: Tensor, b: Tensor, bias: Tensor) -> Outputs:
    return [
        a @ b,
        torch.addmm(bias, a, b, beta=0.5, alpha=2),
        torch.bmm(a[None], b[None]),
        torch.nn.functional.linear(a[None], b.t().contiguous(), bias),
    ]


def reals(x: Tensor, wide: Tensor) -> Outputs:
    return [
        x.mean(-1, keepdim=True),
        x.mean((0, 2)),
        x.softmax(-1),
        x.softmax(1),
        (x * x).rsqrt(),
        x**3,
        x.sigmoid(),
        x.cos(),
        x.sin(),
        x.tanh(),
        llama.fast_hadamard_transform(wide[:, :32]),
        llama.fast_hadamard_transform(wide),
    ]


class Attention(torch.nn.Module):
    """Over more than one block of keys: causal, and through a mask as a sliding window is."""

    keys: Tensor
    ring: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("keys", torch.randn(1, 80, 2, 12))
        self.register_buffer("ring", torch.randn(1, 80, 2, 12))

    def forward(self, query: Tensor, new: Tensor, slots: Tensor, mask: Tensor) -> Outputs:
        llama.update_cache(new, self.keys, 62)
        llama.update_cache_with_indices(new, self.ring, 0, slots)
        return (
            llama.custom_sdpa(query, self.keys, self.ring, 62, None, 0, True),
            llama.custom_sdpa(query, self.ring, self.keys, 0, mask, 0, False, 0.5),
        )


def per_token(x: Tensor) -> Outputs:
    scale, zero = codes.choose_qparams_per_token_asymmetric(x, torch.int8)
    encoding = (scale, zero, -128, 127, torch.int8)
    code = codes.quantize_per_token(x, *encoding)
    return [zero, code, codes.dequantize_per_token(code, *encoding, torch.float32)]


def indexing(x: Tensor, i: Tensor, j: Tensor) -> Outputs:
    values = x[0, 0, :2]
    return [
        x[i],
        x[:, i],
        x[:, i, j],
        x[i, :, j],
        x[j, i],
        torch.index_select(x, 2, i * i),
        torch.nn.functional.embedding(j * j, x[0]),
        aten.index_put(x, [None, None, i], values),
        aten.index_put(x, [i, None, j], x[0, :, 0]),
        aten.index_put(x, [None, i * 0], x[:, :2], True),
    ]


class Quantized(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.signed = torch.randint(-128, 128, (5, 8), dtype=torch.int8)
        self.packed = torch.randint(0, 256, (5, 4), dtype=torch.uint8)
        self.rows = torch.rand(5)
        self.groups = torch.rand(5, 2)
        self.zeros = torch.randint(-3, 4, (5, 2)).float()
        self.halves = torch.rand(5, 4).half()

    def forward(self, x: Tensor, ids: Tensor, scale: Tensor, zero: Tensor) -> Outputs:
        outputs = [
            codes.embedding_byte(self.signed, self.rows, None, -128, 127, ids),
            codes.embedding_byte.dtype(
                self.signed, self.groups, self.zeros, -128, 127, ids, dtype=torch.float32
            ),
            codes.embedding_4bit(self.packed, self.groups, self.zeros, -8, 7, ids),
            codes.embedding_4bit.dtype(
                self.packed, self.halves, None, -8, 7, ids, dtype=torch.float16
            ),
        ]
        encodings: list[tuple[Any, ...]] = [
            (0.25, 3, 0, 255, torch.uint8),
            (0.013, -5, -127, 127, torch.int8),
            (1e-4, 32768, 0, 65535, torch.uint16),
        ]
        for encoding in encodings:
            code = codes.quantize_per_tensor(x, *encoding)
            outputs += [code, codes.dequantize_per_tensor(code, *encoding)]
        encoding = (scale, zero, 0, 255, torch.uint8)
        code = codes.quantize_per_tensor.tensor(x, *encoding)
        return (*outputs, code, codes.dequantize_per_tensor.tensor(code, *encoding))


class Cache(torch.nn.Module):
    """State as `export_llama` keeps it."""

    cache: Tensor
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("cache", torch.randn(1, 4, 2, 3))
        self.register_buffer("total", torch.randn(3))

    def forward(self, entry: Tensor, position: Tensor) -> Outputs:
        aten.index_put_(self.cache, [None, position], entry)
        self.total.add_(entry[0, 0, 0])
        return (self.cache * self.total,)


class Overwritten(torch.nn.Module):
    """State with no initial data. ExecuTorch leaves it undefined, so only written rows are read."""

    cache: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("cache", torch.zeros(1, 4, 2, 3))

    def forward(self, entry: Tensor, position: Tensor) -> Outputs:
        aten.index_put_(self.cache, [None, position], entry)
        return (self.cache[:, 2] + entry,)


def control_flow(x: Tensor, flag: Tensor, position: Tensor) -> Outputs:
    at = position.item()
    torch._check(at >= 0)
    torch._check(at <= 1)
    return [
        torch.cond(flag, lambda x: x + 1, lambda x: x * 3, [x]),
        map_rows(lambda row: row * row, x),
        x.select(1, at * 2 - at + 1),
    ]


@dataclass
class Case:
    module: torch.nn.Module
    calls: list[tuple[Tensor, ...]]
    config: dict[str, Any] = field(default_factory=dict)
    dim_order: bool = True


def cases() -> dict[str, Case]:
    torch.manual_seed(0)
    tensor, randn = torch.tensor, torch.randn
    x, row = randn(2, 3, 4) * 2, randn(1, 4)
    ties = torch.cat([torch.arange(-8, 8) / 8, randn(16) * 3])
    steps: list[tuple[Tensor, ...]] = [(randn(1, 1, 2, 3), tensor([at])) for at in (2, 0, 3, 2)]
    initialized = [InitializedMutableBufferPass(["cache", "total"])]
    unplanned = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    # Small integers, so that the order of a sum does not matter.
    matrices = tuple(torch.randint(-9, 9, shape).float() for shape in [(3, 5), (5, 4), (4,)])
    encoding = (tensor([0.02], dtype=torch.float64), tensor([100]))
    caches = [InitializedMutableBufferPass(["keys", "ring"])]
    mask = torch.where(randn(5, 80) > 0, randn(5, 80), -torch.inf)
    attended = (randn(1, 5, 6, 12), randn(1, 5, 2, 12), tensor([[78, 79, 0, 1, 2]]), mask)
    return {
        "copies": Case(Function(copies), [(x, row)]),
        "unplanned": Case(
            Function(conversions), [(x,)], {"memory_planning_pass": unplanned}, dim_order=False
        ),
        "arithmetic": Case(Function(arithmetic), [(x, row, tensor([1, 0, -2, 3]))]),
        "products": Case(Function(products), [matrices]),
        "near_reals": Case(Function(reals), [(x, randn(2, 28 * 4))]),
        "near_attention": Case(Attention(), [attended], {"passes": caches}),
        "per_token": Case(Function(per_token), [(torch.cat([x, x.abs(), x * 0, x / 1e4]),)]),
        "indexing": Case(Function(indexing), [(x, tensor([1, 0]), tensor([[0], [-1], [1]]))]),
        "quantized": Case(Quantized(), [(ties, tensor([4, 0, 2]), *encoding)]),
        "state": Case(Cache(), steps, {"passes": initialized}),
        "state_in_place": Case(Overwritten(), steps, {"run_reinplace_pass": True}),
        "control_flow": Case(
            Function(control_flow),
            [(x, tensor(True), tensor([0])), (x + 1, tensor(False), tensor([1]))],
        ),
    }


def raw(tensor: Tensor) -> bytes:
    return bytes(tensor.contiguous().flatten().view(torch.uint8).tolist())


def record(folder: Path, name: str, case: Case) -> None:
    exported = torch.export.export(case.module, case.calls[0], strict=False)
    options = EdgeCompileConfig(
        preserve_ops=[aten.select_scatter.default, aten.squeeze_copy.dim, aten.linear.default],
        _check_ir_validity=False,
        _skip_dim_order=not case.dim_order,
    )
    edge = to_edge(exported, compile_config=options)
    path = folder / f"{name}.pte"
    path.write_bytes(edge.to_executorch(ExecutorchBackendConfig(**case.config)).buffer)
    program = Runtime.get().load_program(path)
    method = program.load_method("forward")
    for call, inputs in enumerate(case.calls):
        for role, tensors in [("in", inputs), ("out", method.execute(inputs))]:
            for index, tensor in enumerate(tensors):
                (folder / f"{name}.{call}.{role}.{index}").write_bytes(raw(tensor))


def main() -> None:
    for name, case in cases().items():
        record(Path(sys.argv[1]), name, case)


if __name__ == "__main__":
    main()
