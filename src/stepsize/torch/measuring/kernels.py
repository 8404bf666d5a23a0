"""Kernels for second derivatives, in place of those that have none or a slow one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Run the model with such kernels. It computes the same function."""
    with ExitStack() as undo:
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            undo.enter_context(torch.backends.cudnn.flags(enabled=False))
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.sparse:
                undo.callback(setattr, module, "sparse", True)
                module.sparse = False
            elif type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d) and "_conv_forward" not in vars(module):
                undo.callback(vars(module).pop, "_conv_forward", None)
                vars(module)["_conv_forward"] = partial(_convolve, module)
        yield


def _convolve(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    is_plain = layer.padding_mode == "zeros" and not isinstance(layer.padding, str) and x.ndim == weight.ndim
    if not (is_plain and x.is_cpu and x.is_floating_point()) or torch.is_autocast_enabled("cpu"):
        return type(layer)._conv_forward(layer, x, weight, bias)
    geometry = (layer.stride, layer.padding, layer.dilation, False, layer.output_padding, layer.groups)
    return _Convolution.apply(x, weight, bias, geometry)  # type: ignore[no-untyped-call]


class _Convolution(torch.autograd.Function):
    """A convolution whose second derivative uses the kernels of the first.

    PyTorch's own swaps batch and channels and convolves with a kernel the size of the image, which is slower.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return torch.convolution(x, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        of_bias = upstream.sum((0, *range(2, upstream.ndim))) if ctx.needs_input_grad[2] else None
        return *_ConvolutionGradient.apply(upstream, *ctx.saved_tensors, ctx.geometry), of_bias, None  # type: ignore[no-untyped-call]


class _ConvolutionGradient(torch.autograd.Function):
    """The gradients of the input and the weight. Both are bilinear, so their derivatives are of the same two kinds."""

    @staticmethod
    def forward(ctx: Any, upstream: Tensor, x: Tensor, weight: Tensor, geometry: Any) -> Any:
        ctx.save_for_backward(upstream, x, weight)
        ctx.set_materialize_grads(False)
        ctx.geometry = geometry
        return _gradients(upstream, x, weight, geometry, ctx.needs_input_grad[1:3])

    @staticmethod
    def backward(ctx: Any, dx: Tensor | None, dweight: Tensor | None) -> Any:
        upstream, x, weight = ctx.saved_tensors
        pairs = [(a, b) for a, b in ((dx, weight), (x, dweight)) if a is not None and b is not None]
        terms = [torch.convolution(a, b, None, *ctx.geometry) for a, b in pairs]
        wanted = (ctx.needs_input_grad[1] and dweight is not None, ctx.needs_input_grad[2] and dx is not None)
        crossed = _gradients(
            upstream, x if dx is None else dx, weight if dweight is None else dweight, ctx.geometry, wanted
        )
        return sum(terms[1:], terms[0]) if terms else None, *crossed, None


def _gradients(upstream: Tensor, x: Tensor, weight: Tensor, geometry: Any, wanted: Sequence[bool]) -> Any:
    if not any(wanted):
        return None, None
    both = torch.ops.aten.convolution_backward(upstream, x, weight, None, *geometry, [*wanted, False])
    return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(both, wanted, strict=False))
