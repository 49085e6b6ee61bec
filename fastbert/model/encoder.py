"""BERT's encoder over packed tokens. It runs on the modules, and so the parameter names, of transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastbert.model.flat import call_with_weights
from fastbert.model.packing import PackedTokens, Rows
from fastbert_kernels import BlockWeights, Sequences, attention_block, embed_layer_norm, feed_forward_block


def encode(bert: Any, tokens: PackedTokens, rows: Rows | None = None) -> Tensor:
    """A BertModel's last hidden state, [tokens, width], or only `rows` of it.

    For other rows the last layer then computes nothing but keys and values.
    """
    hidden = embed(bert.embeddings, tokens)
    layers = bert.encoder.layer
    recompute = bert.training and bert.gradient_checkpointing and torch.is_grad_enabled()
    for depth, layer in enumerate(layers, start=1):
        arguments = (layer, encode_layer, hidden, tokens.sequences, rows if depth == len(layers) else None)
        if recompute:
            hidden = checkpoint(call_with_weights, *arguments, use_reentrant=False)
        else:
            hidden = call_with_weights(*arguments)
    return hidden


def embed(embeddings: Any, tokens: PackedTokens) -> Tensor:
    words, norm = embeddings.word_embeddings, embeddings.LayerNorm
    tables = (words.weight, embeddings.position_embeddings.weight, embeddings.token_type_embeddings.weight)
    return embed_layer_norm(
        tokens[:3],
        tables,
        norm.weight,
        norm.bias,
        padding_idx=words.padding_idx,
        dropout_p=rate(embeddings.dropout),
        eps=norm.eps,
    )


def encode_layer(layer: Any, hidden: Tensor, sequences: Sequences, rows: Rows | None) -> Tensor:
    attention, merge, output = layer.attention.self, layer.attention.output, layer.output
    projections = (attention.query, attention.key, attention.value)
    qkv = join([linear.weight for linear in projections]), join([linear.bias for linear in projections])
    hidden = attention_block(
        hidden if rows is None else hidden.index_select(0, rows.indices),
        _block_weights(*qkv, merge),
        sequences if rows is None else rows.sequences,
        attention.num_attention_heads,
        context=None if rows is None else (hidden, sequences),
        attention_dropout_p=rate(attention.dropout),
        dropout_p=rate(merge.dropout),
        eps=merge.LayerNorm.eps,
    )
    weights = _block_weights(layer.intermediate.dense.weight, layer.intermediate.dense.bias, output)
    return feed_forward_block(hidden, weights, dropout_p=rate(output.dropout), eps=output.LayerNorm.eps)


def rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0


def _block_weights(in_weight: Tensor, in_bias: Tensor, output: Any) -> BlockWeights:
    dense, norm = output.dense, output.LayerNorm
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
