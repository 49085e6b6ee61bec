"""BERT's encoder over packed tokens. It runs on the modules, and so the parameter names, of transformers."""

from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastbert.model.batch import PackedTokens, Rows
from fastbert.model.embeddings import embed
from fastbert.model.families import LayerParts, dropout_rate, layers_of, parts_of
from fastbert.model.internals import recompute_function
from fastbert_kernels import Sequences, add_layer_norm, cross_attention
from fastbert_kernels.blocks.whole import LayerSettings, LayerWeights, Layout, Pass, encoder_layer


class WeightHolder(nn.Module):
    """Stands in the place of a layer whose weights it keeps."""

    module: nn.Module

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(weights, *arguments)`, with the layer's LayerWeights."""
        raise NotImplementedError


def encode(base_model: Any, tokens: PackedTokens, rows: Rows | None = None) -> Tensor:
    """The last hidden state, [tokens, width], or only `rows` of it.

    For other rows the last layer then computes nothing but keys and values.
    """
    return deque(layer_outputs(base_model, embed(base_model, tokens), tokens.sequences, rows), maxlen=1).pop()


def layer_outputs(
    base_model: Any,
    hidden: Tensor,
    sequences: Sequences,
    rows: Rows | None = None,
    keys: Rows | None = None,
    called: Container[nn.Module] = (),
    observe: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[Tensor]:
    """Each layer's output, and only `rows` of the last one's. Only `keys` are attended to.

    A layer in `called` has its linear maps called, where otherwise their weights are read, and so has a norm or
    a dropout that is in it too. Each output passes through `observe`, which must keep its values.
    """
    layers = list(layers_of(base_model))
    shared, narrow = Pass(len(layers), hidden), None
    training = base_model.training and torch.is_grad_enabled()
    all_marked = training and vars(base_model).get("gradient_checkpointing")
    for depth, layer in enumerate(layers):
        layout = Layout(sequences, rows if depth == len(layers) - 1 else None, keys)
        run = partial(_run_layer, layer, layout, called, shared, depth)
        # transformers marks the layers, perhaps only some, and says how to recompute. A WeightHolder has no mark.
        if training and vars(layer).get("gradient_checkpointing", all_marked):
            recompute = recompute_function(layer) or partial(checkpoint, use_reentrant=False)
            hidden, narrow = recompute(partial(_first_output, run), hidden), None
        else:
            hidden, narrow = run(hidden, narrow)
        hidden = observe(hidden) if observe else hidden
        yield hidden


def _first_output(run: Callable[..., Sequence[Any]], hidden: Tensor) -> Tensor:
    return run(hidden, None)[0]


def _run_layer(
    layer: Any, layout: Layout, called: Container[nn.Module], shared: Pass, depth: int, hidden: Tensor,
    narrow: Tensor | None,
) -> Sequence[Any]:  # fmt: skip
    """`narrow` is `hidden` in 16 bits, if the layer before has left that."""
    if isinstance(layer, WeightHolder):
        return layer(encoder_layer, _settings(parts_of(layer.module)), hidden, narrow, layout, shared, depth)
    parts = parts_of(layer)
    if layer in called:
        return _call_layer(parts, called, hidden, layout), None
    return encoder_layer(LayerWeights(layer_parameters(parts)), _settings(parts), hidden, narrow, layout, shared, depth)


def layer_parameters(parts: LayerParts) -> list[Tensor]:
    """In the order of LayerWeights, with Q, K and V apart."""
    owners = (parts.query, parts.key, parts.value, parts.attention_output, parts.attention_norm)
    found: list[Tensor] = []
    for owner in (*owners, parts.intermediate, parts.output, parts.output_norm):
        # `_parameters` skips nn.Module's slow attribute lookup. DataParallel's replicas have plain attributes.
        own = owner._parameters
        found += (own["weight"], own["bias"]) if "weight" in own else (owner.weight, owner.bias)
    return found[0:6:2] + found[1:6:2] + found[6:]


def _settings(parts: LayerParts) -> LayerSettings:
    first, second = dropout_rate(parts.attention_output_dropout), dropout_rate(parts.output_dropout)
    return LayerSettings(
        parts.heads, parts.attention_rate, first, parts.attention_norm.eps, second, parts.output_norm.eps
    )


def _call_layer(parts: LayerParts, called: Container[nn.Module], hidden: Tensor, layout: Layout) -> Tensor:
    def finish(out: Tensor, dropout: Any, norm: Any, residual: Tensor) -> Tensor:
        if norm in called or dropout in called:
            return norm((out if dropout is None else dropout(out)) + residual)
        return add_layer_norm(out, residual, norm.weight, norm.bias, dropout_p=dropout_rate(dropout), eps=norm.eps)

    hidden, tokens = layout.select(hidden)
    tokens = hidden if tokens is None else tokens
    q = parts.query(hidden).unflatten(1, (parts.heads, -1))
    kv = torch.stack([parts.key(tokens), parts.value(tokens)], 1).unflatten(2, (parts.heads, -1))
    attended = cross_attention(q, kv, layout.queried, layout.attended, parts.attention_rate).flatten(1)
    hidden = finish(parts.attention_output(attended), parts.attention_output_dropout, parts.attention_norm, hidden)
    return finish(parts.output(F.gelu(parts.intermediate(hidden))), parts.output_dropout, parts.output_norm, hidden)
