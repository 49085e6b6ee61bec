"""A block is a kind of encoder layer. All that the rest of fastbert knows of a layer, it asks of this record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from fastbert_kernels.sequences import AttentionLayout
from fastbert_kernels.sums import Unfinished, add_product

Weights = Any
"""A sublayer's named tuple of tensors. A tuple of tensors in a field stands for them stacked, as Q, K and V are."""


class LayerShape(NamedTuple):
    width: int
    heads: int
    inner: int
    """The feed-forward sublayer's width."""


class Settings(NamedTuple):
    """Of one sublayer."""

    dropout_p: float
    eps: float
    head_size: int = 0
    attention_dropout_p: float = 0.0


class Call(NamedTuple):
    """What a sublayer is given besides its inputs and weights."""

    settings: Settings
    layout: AttentionLayout
    seed: Tensor | None = None
    """For all its dropouts, which use different Philox counters."""
    save: Literal["nothing", "slope", "input", "traced"] = "nothing"
    """For backward: nothing at inference, and usually GELU's derivative (its slope) if that comes free.

    "input" is for short memory: backward computes GELU's output and the later sublayers' inputs again.
    """


class Inputs(NamedTuple):
    x: Tensor
    """The residual stream, [rows, width]. Under autocast it stays in fp32."""
    x_half: Tensor
    """x in the matmuls' type. Without autocast it is x itself."""
    context: Tensor | None = None
    """The rows that keys and values come from, if they are not x's, as in a last layer that computes only some."""


class Gradients(NamedTuple):
    """Where a sublayer's backward puts its weights' gradients."""

    of: Weights
    """A tensor for each weight, or None for a frozen matrix."""
    accumulate: bool
    unfinished: list[Unfinished]
    """The vectors' gradients wait here as partial sums, so that one launch can finish a whole layer's."""

    def write_matrix(self, target: Tensor | None, grad_out: Tensor, inputs: Tensor) -> None:
        if target is not None:
            add_product(target, grad_out.t(), inputs, overwrite=not self.accumulate)


class Ops(NamedTuple):
    """What a reference is written in. `reference_layer.py` has three sets."""

    cross_attention: Callable[..., Tensor]
    add_layer_norm: Callable[..., Tensor]


SUBLAYERS: dict[str, "Sublayer"] = {}
"""By name, since torch.compile's operators take no records."""


@dataclass(frozen=True)
class Sublayer:
    """A function of the residual stream, with its norm."""

    name: str
    weights: Any
    """The named tuple."""
    operands: tuple[str, ...]
    """The weights that matmuls read, and that autocast therefore casts."""
    shapes: Callable[[LayerShape], Weights]
    reference: Callable[[Tensor, Tensor | None, Weights, Call, Ops], Tensor]
    """From x and the context."""
    saved: Any
    """The named tuple of what `forward` keeps for `backward`, besides `x_half`, the context and the weights."""
    forward: Callable[[Inputs, Weights, Call, Tensor | None], tuple[Tensor, Any]]
    """Gives the output and what it saved, and fills the last argument with the output in the matmuls' type."""
    backward: Callable[[Tensor, Tensor, Tensor | None, Weights, Call, Any, Gradients], tuple[Tensor, Tensor | None]]
    """From the output's gradient, `x_half` and the context. Gives the gradients of x and the context."""
    output_again: Callable[[Any, Weights], Tensor]
    """From what was saved, for a backward that is short of memory."""

    def __post_init__(self) -> None:
        SUBLAYERS[self.name] = self


class Block(NamedTuple):
    sublayers: tuple[Sublayer, ...]
    ops: tuple[str, ...]
    """The kernels that it launches, by the names under which they are checked and tuned."""
    saved_bytes: Callable[[LayerShape, int, int, bool], float]
    """For one token, from the bytes of an element, the sequence's length, and whether backward recomputes."""
    reference_saved_bytes: Callable[[LayerShape, int, float], float]
    """The same for the reference, from the bytes of an element and attention's padded rows for each real one."""
    flops: Callable[[LayerShape, Any], Any]
    """Of forward's matmuls for one token, from the sequence's length. Backward does twice as many."""


def flattened(layer: Sequence[Weights]) -> list[Tensor]:
    return [
        piece for weights in layer for weight in weights for piece in (weight if type(weight) is tuple else (weight,))
    ]


def pieces_of(weight: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return weight if type(weight) is tuple else (weight,)  # type: ignore[return-value]


def mapped(function: Callable[[Any], Any], layer: Sequence[Weights]) -> list[Weights]:
    """The same names for `function` of each tensor, which is called in the order of `flattened`."""
    return [
        weights._make(tuple(map(function, weight)) if type(weight) is tuple else function(weight) for weight in weights)
        for weights in layer
    ]
