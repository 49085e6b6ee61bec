"""BERT (Devlin et al., 2018) over packed tokens, in the paper's order: embeddings, layers, heads.

Pre-training, fine-tuning, inference and the drop-in classes all run this file. The weights stay in transformers'
modules, under their names, and `families.py` says where. Sequences lie end to end with no padding:

    T tokens    S sequences    R rows that a head reads, of the T
    H width     A heads        D head size, H / A                    I inner width    V vocabulary

A layer is written out in `layer_by_modules`. Usually `run_layer` computes the same from the weights alone: on a GPU by
`fastbert_kernels/blocks/bert/fused.py`, which has the forward, the backward and what is saved, and on a CPU by
`reference.py` beside it.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbert.model.batch import PackedTokens
from fastbert.model.families import (
    LayerParts,
    Steps,
    dropout_rate,
    embedding_parts,
    family_of,
    layers_of,
    parts_of,
    resolve,
    task_steps,
)
from fastbert.model.internals import recompute_function
from fastbert.model.randomness import checkpointed, heads_dropout
from fastbert_kernels import Sequences, add_layer_norm, cross_attention, embed_layer_norm, linear_cross_entropy
from fastbert_kernels.blocks.bert.block import BERT
from fastbert_kernels.blocks.fused_layer import Hidden, Layer, draw_seeds, run_layer
from fastbert_kernels.sequences import AttentionLayout, Rows


def encode(base_model: Any, tokens: PackedTokens, rows: Rows | None = None) -> Tensor:
    """The last hidden state, [T, H], or [R, H] for `rows`. For the others the last layer computes only K and V."""
    return deque(layer_outputs(base_model, embed(base_model, tokens), tokens.sequences, rows), maxlen=1).pop()


# Embeddings


def embed(base_model: Any, tokens: PackedTokens) -> Tensor:
    """The first layer's input, [T, H]. The tokens' positions count from 0 in each sequence."""
    ids, positions = tokens.input_ids, tokens.position_ids
    if family_of(base_model).counts_positions:
        pad_id = base_model.embeddings.padding_idx
        counted = (ids != pad_id).long()
        before = counted.cumsum(0) - counted
        # A padding row has position 0, so it is a sequence of its own and stays inside the table.
        firsts = torch.arange(len(ids), device=ids.device) - positions
        positions = (before - before.index_select(0, firsts) + 1) * counted + pad_id
    return embed_at(base_model, ids, positions, tokens.token_type_ids)


def embed_at(base_model: Any, ids: Tensor, positions: Tensor, segments: Tensor) -> Tensor:
    """dropout(norm(word + position + segment)), from three vectors [T] of rows of the model's tables."""
    parts = embedding_parts(base_model)
    lookups, tables = [ids, positions], [parts.words.weight, parts.positions.weight]
    if parts.segments is not None:
        lookups.append(segments)
        # Every token is of ERNIE's task 0, so that row can join the segments'.
        tables.append(parts.segments.weight if parts.tasks is None else parts.segments.weight + parts.tasks.weight[0])
    x = embed_layer_norm(
        lookups,
        tables,
        parts.norm.weight,
        parts.norm.bias,
        padding_idx=parts.words.padding_idx,
        position_padding_idx=parts.positions.padding_idx,
        dropout_p=dropout_rate(parts.dropout),
        eps=parts.norm.eps,
    )
    return x if parts.projection is None else parts.projection(x)


# Layers


def layer_by_modules(parts: LayerParts, x: Tensor, layout: AttentionLayout, called: Container[nn.Module]) -> Tensor:
    """A layer, [T, H] to [T, H], with each linear map called, as one that a user has replaced or wrapped must be."""

    def add_and_norm(out: Tensor, residual: Tensor, dropout: Any, norm: Any) -> Tensor:
        if norm in called or dropout in called:
            return norm((out if dropout is None else dropout(out)) + residual)
        return add_layer_norm(out, residual, norm.weight, norm.bias, dropout_p=dropout_rate(dropout), eps=norm.eps)

    x, context = layout.select(x)
    context = x if context is None else context
    q = parts.query(x).unflatten(1, (-1, parts.head_size))  # [T, A, D]
    kv = torch.stack([parts.key(context), parts.value(context)], 1).unflatten(2, (-1, parts.head_size))  # [T, 2, A, D]
    attended = cross_attention(q, kv, layout.queries, layout.keys, parts.attention_dropout_p).flatten(1)  # [T, H]
    x = add_and_norm(parts.attention_output(attended), x, parts.attention_output_dropout, parts.attention_norm)
    inner = F.gelu(parts.intermediate(x))  # [T, I]
    return add_and_norm(parts.output(inner), x, parts.output_dropout, parts.output_norm)


class WeightHolder(nn.Module):
    """Stands in the place of a layer whose weights it keeps, as the engine's flat parameters do."""

    parts: LayerParts

    def forward(self, settings: Any, hidden: Hidden, layout: AttentionLayout, seeds: Any) -> Hidden:
        """`run_layer` on those weights."""
        raise NotImplementedError


def layer_outputs(
    base_model: Any,
    x: Tensor,
    sequences: Sequences,
    rows: Rows | None = None,
    keys: Rows | None = None,
    called: Container[nn.Module] = (),
    observe: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[Tensor]:
    """Each layer's output, [T, H], and only `rows` of the last one's. Only `keys` are attended to.

    The layers, norms and dropouts in `called` are run as modules. Each output passes through `observe`, which must
    keep its values.
    """
    layers = list(layers_of(base_model))
    parts = [layer.parts if isinstance(layer, WeightHolder) else parts_of(layer) for layer in layers]
    settings = [() if layer in called else own.settings() for layer, own in zip(layers, parts, strict=True)]
    seeds = draw_seeds(BERT, settings, x.device)
    usual_layout, last_layout = AttentionLayout.of(sequences, None, keys), AttentionLayout.of(sequences, rows, keys)

    def run(depth: int, x: Tensor, x_half: Tensor | None = None) -> Hidden:
        layer, layout = layers[depth], last_layout if depth == len(layers) - 1 else usual_layout
        if isinstance(layer, WeightHolder):
            return layer(settings[depth], Hidden(x, x_half), layout, seeds[depth])
        if layer in called:
            return Hidden(layer_by_modules(parts[depth], x, layout, called))
        return run_layer(Layer(BERT, parts[depth].weights(), settings[depth]), Hidden(x, x_half), layout, seeds[depth])

    def output_alone(depth: int, x: Tensor) -> Tensor:
        return run(depth, x).x

    training, x_half = base_model.training and torch.is_grad_enabled(), None
    all_marked = vars(base_model).get("gradient_checkpointing")
    for depth, layer in enumerate(layers):
        # transformers marks the layers, perhaps only some, and says how to recompute. A WeightHolder has no mark.
        if training and vars(layer).get("gradient_checkpointing", all_marked):
            x, x_half = (recompute_function(layer) or checkpointed)(partial(output_alone, depth), x), None
        else:
            x, x_half = run(depth, x, x_half)
        x = observe(x) if observe else x
        yield x


# Heads. `model` is a transformers model with that head, and the family lists the head's steps.


def _run_head(model: Any, steps: Steps, x: Tensor) -> Tensor:
    with heads_dropout():
        for step in steps:
            x = resolve(model, step)(x)
    return x


def masked_lm_logits(model: Any, x: Tensor) -> Tensor:
    """[R, H] to [R, V]: a dense map, GELU, a norm, and the decoder, which is the word table."""
    return _run_head(model, family_of(model).masked_lm, x)


def masked_lm_loss_sum(model: Any, x: Tensor, labels: Tensor) -> Tensor:
    """The same with its cross-entropy, a chunk of rows at a time, so that [R, V] never exists."""
    *transform, last = family_of(model).masked_lm
    x, decoder = _run_head(model, tuple(transform), x), resolve(model, last)
    return linear_cross_entropy(x, decoder.weight, decoder.bias, labels, reduction="sum", select_rows=False)


def next_sentence_logits(model: Any, first_rows: Tensor) -> Tensor:
    """[S, H] to [S, 2], through the pooler."""
    return _run_head(model, family_of(model).next_sentence, first_rows[:, None])


def sequence_logits(model: Any, first_rows: Tensor) -> Tensor:
    """[S, H] to [S, labels], for sequence classification or multiple choice."""
    return _run_head(model, task_steps(model), first_rows[:, None])


def token_logits(model: Any, x: Tensor) -> Tensor:
    """[R, H] to [R, labels]."""
    return _run_head(model, family_of(model).token, x)


def span_logits(model: Any, x: Tensor) -> Tensor:
    """[R, H] to [R, 2]: that an answer starts there, and that it ends there."""
    return _run_head(model, family_of(model).span, x)


def class_loss_sum(logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Cross-entropy in at least fp32, over the rows whose label is not ignored."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, labels, class_weights, reduction="sum")
