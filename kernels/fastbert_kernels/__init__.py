"""Fused operators for BERT over packed tokens. Each runs as Triton kernels or as its PyTorch reference."""

from fastbert_kernels.blocks.bert.op import EncoderLayer, attention_block, feed_forward_block
from fastbert_kernels.blocks.bert.weights import BlockWeights
from fastbert_kernels.cross_entropy.op import linear_cross_entropy
from fastbert_kernels.embedding.op import embed_layer_norm
from fastbert_kernels.layer_norm.op import add_layer_norm
from fastbert_kernels.sequences import Sequences
from fastbert_kernels.varlen_attention.op import attention, cross_attention

__all__ = [
    "BlockWeights",
    "EncoderLayer",
    "Sequences",
    "add_layer_norm",
    "attention",
    "attention_block",
    "cross_attention",
    "embed_layer_norm",
    "feed_forward_block",
    "linear_cross_entropy",
]
