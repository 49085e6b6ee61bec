"""Joins a forward and a backward launcher into a differentiable operator."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Launcher = Callable[..., list[Tensor]]


def _register(name: str, launcher: Launcher) -> Any:
    operator = torch.library.custom_op(f"fastbert::{name}", launcher, mutates_args=())
    operator.register_fake(launcher)
    return operator


def differentiable(
    name: str, forward: Launcher, backward: Launcher, *, outputs: Sequence[str], gradients: Sequence[str]
) -> Callable[..., Tensor]:
    """Define `torch.ops.fastbert.<name>`, and return a function that gives its first output.

    `outputs` names what `forward` returns. `backward` takes the first output's gradient, then any of
    forward's arguments and outputs by name: those, and no others, are saved. It returns a gradient for
    each argument named in `gradients`.
    """
    arguments = list(inspect.signature(forward).parameters)
    wanted = list(inspect.signature(backward).parameters)[1:]
    forward_op, backward_op = _register(name, forward), _register(f"{name}_backward", backward)

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        known = dict(zip([*arguments, *outputs], [*inputs, *output], strict=True))
        ctx.tensor_names = [key for key in wanted if isinstance(known[key], Tensor)]
        ctx.constants = {key: known[key] for key in wanted if key not in ctx.tensor_names}
        ctx.save_for_backward(*(known[key] for key in ctx.tensor_names))
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    def differentiate(launcher: Launcher, ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(arguments)
        saved = dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        found = dict(zip(gradients, launcher(grad.contiguous(), **saved, **ctx.constants), strict=True))
        return tuple(found[key] if need else None for key, need in zip(arguments, ctx.needs_input_grad, strict=True))

    forward_op.register_autograd(lambda ctx, grads: differentiate(backward_op, ctx, grads[0]), setup_context=save)

    # Eager calls skip the dispatcher, which costs more host time than a launch does.
    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
            output = forward(*inputs)
            save(ctx, inputs, output)
            return tuple(output)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
            return differentiate(backward, ctx, grad)

    def call(*inputs: Any) -> Tensor:
        dense = [value.contiguous() if isinstance(value, Tensor) else value for value in inputs]
        eager = Eager.apply if torch.is_grad_enabled() else forward
        return (forward_op if torch.compiler.is_compiling() else eager)(*dense)[0]

    return call


def backward_follows(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
