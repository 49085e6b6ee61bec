"""BERT's encoder over packed tokens. It runs on the modules, and so the parameter names, of transformers."""

from collections import deque
from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastbert.model.batch import PackedTokens, Rows
from fastbert.model.embeddings import embed
from fastbert.model.families import dropout_rate, layers_of, parts_of
from fastbert.model.flat import call_with_weights
from fastbert_kernels import (
    BlockWeights,
    Sequences,
    add_layer_norm,
    attention_block,
    cross_attention,
    feed_forward_block,
)

Context = tuple[Tensor, Sequences]


def encode(bert: Any, tokens: PackedTokens, rows: Rows | None = None) -> Tensor:
    """A BertModel's last hidden state, [tokens, width], or only `rows` of it.

    For other rows the last layer then computes nothing but keys and values.
    """
    return deque(layer_outputs(bert, embed(bert, tokens), tokens.sequences, rows), maxlen=1).pop()


def layer_outputs(
    bert: Any,
    hidden: Tensor,
    sequences: Sequences,
    rows: Rows | None = None,
    keys: Rows | None = None,
    called: Container[nn.Module] = (),
) -> Iterator[Tensor]:
    """Each layer's output, and only `rows` of the last one's. Only `keys` are attended to.

    A layer in `called` has its linear maps called, where otherwise their weights are read, and so has a norm or
    a dropout that is in it too.
    """
    layers = layers_of(bert)
    for depth, layer in enumerate(layers, start=1):
        function = partial(_call_layer, called) if layer in called else _fuse_layer
        arguments = (layer, _select_rows, function, hidden, sequences, rows if depth == len(layers) else None, keys)
        # transformers marks the layers, perhaps only some, and says how to recompute. A flattened layer has no mark.
        marks = vars(layer)
        if (
            bert.training
            and marks.get("gradient_checkpointing", bert.gradient_checkpointing)
            and torch.is_grad_enabled()
        ):
            recompute = marks.get("_gradient_checkpointing_func", partial(checkpoint, use_reentrant=False))
            hidden = recompute(call_with_weights, *arguments)
        else:
            hidden = call_with_weights(*arguments)
        yield hidden


def _select_rows(
    layer: Any, function: Any, hidden: Tensor, sequences: Sequences, rows: Rows | None, keys: Rows | None
) -> Tensor:
    def select(chosen: Rows | None) -> Context:
        return (hidden, sequences) if chosen is None else (hidden.index_select(0, chosen.indices), chosen.sequences)

    return function(layer, *select(rows), None if rows is None and keys is None else select(keys))


def _fuse_layer(layer: Any, hidden: Tensor, sequences: Sequences, context: Context | None) -> Tensor:
    parts = parts_of(layer)
    projections = (parts.query, parts.key, parts.value)
    qkv = join([linear.weight for linear in projections]), join([linear.bias for linear in projections])
    hidden = attention_block(
        hidden,
        _block_weights(*qkv, parts.attention_output, parts.attention_norm),
        sequences,
        parts.heads,
        context=context,
        attention_dropout_p=parts.attention_rate,
        dropout_p=dropout_rate(parts.attention_output_dropout),
        eps=parts.attention_norm.eps,
    )
    weights = _block_weights(parts.intermediate.weight, parts.intermediate.bias, parts.output, parts.output_norm)
    return feed_forward_block(hidden, weights, dropout_p=dropout_rate(parts.output_dropout), eps=parts.output_norm.eps)


def _call_layer(
    called: Container[nn.Module], layer: Any, hidden: Tensor, sequences: Sequences, context: Context | None
) -> Tensor:
    def finish(out: Tensor, dropout: Any, norm: Any, residual: Tensor) -> Tensor:
        if norm in called or dropout in called:
            return norm((out if dropout is None else dropout(out)) + residual)
        return add_layer_norm(out, residual, norm.weight, norm.bias, dropout_p=dropout_rate(dropout), eps=norm.eps)

    parts, (tokens, keys) = parts_of(layer), context or (hidden, sequences)
    q = parts.query(hidden).unflatten(1, (parts.heads, -1))
    kv = torch.stack([parts.key(tokens), parts.value(tokens)], 1).unflatten(2, (parts.heads, -1))
    attended = cross_attention(q, kv, sequences, keys, parts.attention_rate).flatten(1)
    hidden = finish(parts.attention_output(attended), parts.attention_output_dropout, parts.attention_norm, hidden)
    return finish(parts.output(F.gelu(parts.intermediate(hidden))), parts.output_dropout, parts.output_norm, hidden)


def _block_weights(in_weight: Tensor, in_bias: Tensor, dense: Any, norm: Any) -> BlockWeights:
    return BlockWeights(in_weight, in_bias, dense.weight, dense.bias, norm.weight, norm.bias)


def join(parts: Sequence[Tensor]) -> Tensor:
    """torch.cat, with no copy when the parts already follow each other in one flat parameter."""
    if torch.compiler.is_compiling() or parts[0]._base is None:
        return torch.cat(list(parts))
    first = parts[0]
    adjacent = all(
        part._base is first._base
        and part.is_contiguous()
        and part.storage_offset() == first.storage_offset() + index * first.numel()
        for index, part in enumerate(parts)
    )
    return _Adjacent.apply(*parts) if adjacent else torch.cat(list(parts))


class _Adjacent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.parts, first = len(parts), parts[0].detach()
        return first.as_strided((len(parts) * len(first), *first.shape[1:]), first.stride())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return grad.chunk(ctx.parts)
