"""Turns a traced graph into a package of machine code, with torch's ahead-of-time compiler, AOTInductor."""

from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._inductor import lowering
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.ir import TensorBox
from torch._inductor.mkldnn_ir import LinearUnary
from torch.utils._pytree import tree_leaves, tree_map_only

from apex.jit.tracing import Graph, Variable

_OPTIONS = {
    "fallback_random": True,  # The same draws as without compiling.
    "pattern_matcher": False,  # It would undo `_addmm`.
    "compile_threads": 1,
    # These two spare work that pays only with Inductor's own cache: probing the compiler, and saving its headers.
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
}
_LARGE_PRODUCT = 1 << 22
"""In multiplications. A call of oneDNN costs some 15 µs more than one of MKL, which less work does not win back."""


class Interpreter(nn.Module):
    """Runs a graph's operators, for torch to trace."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = [graph]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        (graph,) = self._graph
        values = {each.variable: tensor for each, tensor in zip(graph.inputs, inputs, strict=True)}
        for call in graph.calls:
            operator: Any = _STAND_INS.get(call.operator) or reduce(getattr, call.operator.split("."), torch.ops)
            arguments, keywords = tree_map_only(Variable, values.__getitem__, (call.arguments, call.keywords))
            results = zip(call.results, tree_leaves(operator(*arguments, **keywords)), strict=False)
            values |= {variable: result for variable, result in results if variable}
        return tuple(values[variable] for variable in graph.outputs)


def compile_graph(package: Path, *, graph: Graph, threads: int, matmul_precision: str, deterministic: bool) -> None:
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision(matmul_precision)
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    with torch._subclasses.FakeTensorMode():
        inputs = [torch.empty_strided(i.shape, i.strides, dtype=i.dtype, device=i.device) for i in graph.inputs]
    # On a CPU, moving the channels of small images last and back costs more than it saves.
    options = _OPTIONS | {"layout_optimization": any(each.device.type != "cpu" for each in graph.inputs)}
    device = graph.inputs[0].device
    with (
        torch.no_grad(),
        _for_any_index(device),
        _with_scan() if device.type == "cpu" else nullcontext(),
        _with_onednn() if device.type == "cpu" and _is_mkl_slow() else nullcontext(),
    ):
        program = torch.export.export(Interpreter(graph), tuple(inputs))
        torch._inductor.aoti_compile_and_package(program, package_path=str(package), inductor_configs=options)


def _for_any_index(device: torch.device) -> AbstractContextManager[object]:
    """Makes the code use the device that it is loaded onto, in the place of this one.

    AOTInductor does so for its buffers and kernels, but writes a fixed index into calls such as `randn`.
    """
    fixed: Any = CppWrapperCpu.codegen_device

    def codegen_device(wrapper: CppWrapperCpu, named: torch.device) -> str:
        kind, index = fixed(wrapper, named).split(", ")
        return f"{kind}, {'this->device_idx_' if named == device else index}"

    return patch.object(CppWrapperCpu, "codegen_device", codegen_device)


def _with_scan() -> AbstractContextManager[object]:
    """Adds `scan.cpp` to the code."""
    end: Any = CppWrapperCpu.generate_end

    def generate_end(wrapper: CppWrapperCpu, code: Any) -> None:
        end(wrapper, code)
        code.splice(Path(__file__).with_name("scan.cpp").read_text())

    return patch.object(CppWrapperCpu, "generate_end", generate_end)


def _is_mkl_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, and so multiplies half as fast as oneDNN there."""
    processor = torch.cpu.get_capabilities()
    return bool(processor.get("avx512_f")) and "AMD" in processor["cpu_name"] and torch._C._has_mkldnn


def _with_onednn() -> AbstractContextManager[object]:
    """Gives large matrix products to oneDNN. Inductor itself does that only for weights that never change."""
    by_mkl = lowering.lowerings[torch.ops.aten.mm.default]

    def mm(left: TensorBox, right: TensorBox) -> Any:
        if left.get_dtype() != torch.float32 or left.get_numel() * right.get_size()[1] < _LARGE_PRODUCT:
            return by_mkl(left, right)
        rows, columns = right.get_size()
        if list(_Linear.realize_input(right).get_stride()) not in ([columns, 1], [1, rows]):
            return by_mkl(left, right)  # On a slice or a broadcast, oneDNN is hundreds of times slower.
        weights = lowering.permute(right, [1, 0])
        return TensorBox.create(_Linear.create(left, weights, None, "none", [], ""))  # type: ignore[no-untyped-call]

    return patch.dict(lowering.lowerings, {torch.ops.aten.mm.default: mm})


class _Linear(LinearUnary):
    """oneDNN's linear layer, on operands as they lie. Inductor would first copy those that are transposed."""

    @classmethod
    def require_contiguous(cls, operand: Any) -> Any:
        return operand


def _constant(values: Any, *, like: tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]) -> Tensor:
    shape, strides, dtype, device = like
    constant = torch.tensor(values, dtype=dtype, device=device).reshape(shape)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(constant)


def _adam(*lists: list[Tensor], lr: Tensor, beta1: float, beta2: float, eps: float, **_: object) -> None:
    """Adam spelt out, so that it joins the kernels that finish each gradient. Inductor cannot see into torch's."""
    parameters, gradients, means, squares, _unused, steps = lists
    counts = torch.stack(steps).double()
    scalars = torch.stack([lr / (1 - beta1**counts), (1 - beta2**counts).rsqrt()], 1).float()
    scalars = force_stride_order(scalars, scalars.stride())  # Or Inductor would work them out anew for each element.
    for parameter, gradient, mean, square, own in zip(parameters, gradients, means, squares, scalars, strict=True):
        mean.copy_(mean + (1 - beta1) * (gradient - mean))
        square.copy_(beta2 * square + (1 - beta2) * gradient * gradient)
        parameter.sub_(own[0] * mean / (square.sqrt() * own[1] + eps))


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """Adds the bias after the product, so that it joins the next kernel and is not first copied into every row."""
    return alpha * (left @ right) + (beta * bias if beta else 0)


def _norms(tensors: list[Tensor], order: float = 2) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order) for tensor in tensors]


_STAND_INS = {
    "constant": _constant,
    "aten._fused_adam_.tensor_lr": _adam,
    "aten._foreach_norm.Scalar": _norms,
    "aten.addmm.default": _addmm,
}
