"""Runs the packed encoder on the padded arguments of transformers' BertModel."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastbert.model import support
from fastbert.model.encoder import embed, layer_outputs
from fastbert.model.heads import pool
from fastbert.model.packing import PackedTokens
from fastbert.model.places import Places, find_places
from fastbert_kernels.backend import backend_for


class Encoded(NamedTuple):
    rows: Tensor
    """The last layer's output at `places`."""
    places: Places
    real: Places
    read: Places
    pooled: Tensor | None
    hidden_states: tuple[Tensor, ...] | None

    def at(self, places: Places) -> Tensor:
        return places.take(self.rows, self.places)


def tokens_of(call: Mapping[str, Any]) -> Tensor:
    if ("input_ids" in call) == ("inputs_embeds" in call):
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    name, dimensions = ("input_ids", 2) if "input_ids" in call else ("inputs_embeds", 3)
    if call[name].ndim != dimensions or not call[name].shape[1]:
        shape = "[batch, length]" if dimensions == 2 else "[batch, length, width]"
        raise ValueError(f"{name} must be {shape} with a length of at least 1, not {list(call[name].shape)}")
    return call[name]


def encode_padded(bert: Any, call: Mapping[str, Any], read: Tensor | bool = False, only_read: bool = False) -> Encoded:
    """Encode the real tokens, and also the places that a head reads: `read`, and the first if there is a pooler.

    A padded place that is read runs as a query and never as a key, which is how it gets transformers' value.
    With `only_read`, the last layer may leave out the others.
    """
    tokens, config = tokens_of(call), bert.config
    support.check_call(bert, call, tokens)
    keep_states = call.get("output_hidden_states", config.output_hidden_states)
    support.refuse(not isinstance(keep_states, bool | None), "its output_hidden_states picks layers")
    called = _modules_to_call(bert, tokens.device)

    real, labelled = find_places(tokens.shape[:2], tokens.device, call.get("attention_mask", True), read)
    first = Places(np.zeros_like(real.chosen) | (np.arange(tokens.shape[1]) == 0), tokens.device)
    wanted = labelled if bert.pooler is None else labelled | first
    places = real | wanted
    if places is not real and config._attn_implementation == "eager":
        # With no key to attend to, SDPA and the kernels give zeros, and eager attention the mean of the padding.
        support.refuse((places.chosen.any(1) != real.chosen.any(1)).any(), "eager attention reads an empty sequence")
    last = wanted if only_read and not keep_states and len(bert.encoder.layer) else places

    rows = _embed(bert.embeddings, call, places)
    states = [rows]
    outputs = layer_outputs(bert, rows, places.sequences, last.among(places), real.among(places), called)
    for rows in outputs:
        states = [*states, rows] if keep_states else []
    pooled = None if bert.pooler is None else pool(bert, first.take(rows, last))
    padded_states = tuple(real.pad(real.take(state, places)) for state in states) if keep_states else None
    return Encoded(rows, last, real, labelled, pooled, padded_states)


def _modules_to_call(bert: Any, device: torch.device) -> set[nn.Module]:
    if bert.pooler is not None:
        support.check_known(bert.pooler)
    called, layers = support.must_call(bert.encoder), bert.encoder.layer
    # The fused blocks copy Q, K and V into one matrix, which only the kernels repay, and form every weight's gradient.
    if backend_for(device) == "torch":
        called.update(layers)
    elif torch.is_grad_enabled():
        called.update(
            [layer for layer in layers if layer not in called and not layer.output.dense.weight.requires_grad]
        )
    return called


def _embed(embeddings: Any, call: Mapping[str, Any], places: Places) -> Tensor:
    shape, limit = places.chosen.shape, embeddings.position_ids.shape[1]
    if "position_ids" not in call and shape[1] > limit:
        raise ValueError(f"the input is {shape[1]} tokens long, but the model has {limit} positions")
    if "inputs_embeds" in call or not support.is_stock(embeddings):
        arguments = {name: call[name] for name in support.INPUTS if name in call and name != "attention_mask"}
        return places.pack(embeddings(**arguments))
    ids = places.pack(call["input_ids"])
    positions = places.pack(call["position_ids"].expand(shape)) if "position_ids" in call else places.positions()
    types = places.pack(call["token_type_ids"].expand(shape)) if "token_type_ids" in call else torch.zeros_like(ids)
    return embed(embeddings, PackedTokens(ids, positions, types, places.sequences))
