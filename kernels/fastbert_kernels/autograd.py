"""Joins a forward and a backward launcher into a differentiable operator."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Launcher = Callable[..., list[Any]]


def _register(name: str, launcher: Launcher) -> Any:
    """Keyword-only parameters are for direct callers, and no part of the operator, which also cannot return None."""

    def positional(*arguments: Any) -> list[Tensor]:
        return [arguments[0].new_empty(0) if output is None else output for output in launcher(*arguments)]

    vars(positional)["__signature__"] = inspect.Signature(_positional(launcher), return_annotation=list[Tensor])
    operator = torch.library.custom_op(f"fastbert::{name}", positional, mutates_args=())
    operator.register_fake(positional)
    return operator


def _positional(launcher: Launcher) -> list[inspect.Parameter]:
    return [entry for entry in inspect.signature(launcher).parameters.values() if entry.kind is not entry.KEYWORD_ONLY]


def refuse_second_order() -> None:
    """For a backward that runs kernels. `once_differentiable` would let a second-order gradient go wrong in silence."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "fastbert's kernels have no second derivatives, which create_graph=True asks for: "
            "set FASTBERT_BACKEND=torch to run the PyTorch references instead"
        )


def differentiable(
    name: str, forward: Launcher, backward: Launcher, *, outputs: Sequence[str], gradients: Sequence[str]
) -> Callable[..., Tensor]:
    """Define `torch.ops.fastbert.<name>`, and return a function that gives its first output.

    `outputs` names what `forward` returns. `backward` takes the first output's gradient, then any of
    forward's arguments and outputs by name: those, and no others, are saved. It returns a gradient for
    each argument named in `gradients`.
    """
    arguments = [entry.name for entry in _positional(forward)]
    wanted = [entry.name for entry in _positional(backward)][1:]
    forward_op, backward_op = _register(name, forward), _register(f"{name}_backward", backward)

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        known = dict(zip([*arguments, *outputs], [*inputs, *output], strict=True))
        ctx.tensor_names = [key for key in wanted if isinstance(known[key], Tensor)]
        ctx.constants = {key: known[key] for key in wanted if key not in ctx.tensor_names}
        ctx.save_for_backward(*(known[key] for key in ctx.tensor_names))
        ctx.mark_non_differentiable(*(tensor for tensor in output[1:] if tensor is not None))
        ctx.set_materialize_grads(False)

    def differentiate(launcher: Launcher, ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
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
        def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
            return differentiate(backward, ctx, grad)

    def call(*inputs: Any) -> Tensor:
        dense = [value.contiguous() if isinstance(value, Tensor) else value for value in inputs]
        eager = Eager.apply if torch.is_grad_enabled() else forward
        return (forward_op if torch.compiler.is_compiling() else eager)(*dense)[0]

    return call


def backward_follows(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> None:
        pass


def inside_functorch() -> bool:
    """Whether a transform of torch.func is running. They refuse a function that has no `setup_context`."""
    try:
        _Probe.apply()
    except RuntimeError:
        return True
    return False
