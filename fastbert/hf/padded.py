"""Runs the packed encoder on the padded arguments of transformers' BertModel."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastbert.hf import support
from fastbert.hf.places import Places, find_places
from fastbert.model.batch import PackedTokens
from fastbert.model.embeddings import embed
from fastbert.model.encoder import layer_outputs
from fastbert.model.heads import pool
from fastbert_kernels.backend import backend_for

# Fewer than these save less in the last layer, on a CPU, than packing costs.
ROWS_WORTH_SKIPPING = 32
# On fewer, a GPU waits for the host, and a Triton launch takes the host longer than one of PyTorch's.
ROWS_WORTH_A_KERNEL = 128


class Encoded(NamedTuple):
    rows: Tensor
    """The last layer's output at `places`."""
    places: Places
    real: Places
    read: Places
    pooled: Tensor | None
    hidden_states: Any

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


def _check_length(embeddings: Any, call: Mapping[str, Any], length: int) -> None:
    positions = getattr(embeddings, "position_ids", None)
    if "position_ids" not in call and positions is not None and length > positions.shape[1]:
        raise ValueError(f"the input is {length} tokens long, but the model has {positions.shape[1]} positions")


def encode_padded(bert: Any, call: Mapping[str, Any], read: Tensor | bool = False, only_read: bool = False) -> Encoded:
    """Encode the real tokens, and also the places that a head reads: `read`, and the first if there is a pooler.

    A padded place that is read runs as a query and never as a key, which is how it gets transformers' value.
    With `only_read`, the last layer may leave out the others.
    """
    tokens, config = tokens_of(call), bert.config
    support.check_call(bert, call, tokens)
    _check_length(bert.embeddings, call, tokens.shape[1])
    keep_states = call.get("output_hidden_states", config.output_hidden_states)
    support.refuse(not isinstance(keep_states, bool | None), "its output_hidden_states picks layers")

    real, labelled = find_places(tokens.shape[:2], tokens.device, call.get("attention_mask", True), read)
    first = None if bert.pooler is None else real.first_column()
    wanted = labelled if first is None else labelled | first
    places = real | wanted
    if places is not real and config._attn_implementation == "eager":
        # With no key to attend to, SDPA and the kernels give zeros, and eager attention the mean of the padding.
        support.refuse((places.chosen.any(1) != real.chosen.any(1)).any(), "eager attention reads an empty sequence")
    last = wanted if only_read and not keep_states and len(bert.encoder.layer) else places

    kernels = backend_for(tokens.device) == "triton"
    if not bert.training and real.everywhere and _nothing_to_gain(kernels, places, last):
        last, outputs = places, _unpadded_states(bert, call)
    else:
        outputs = _packed_states(bert, call, real, places, last, _modules_to_call(bert, kernels))
    states = deque(outputs, maxlen=None if keep_states else 1)
    pooled = None if first is None else pool(bert, first.in_batch_order(first.take(states[-1], last)))
    padded_states = tuple(real.pad(real.take(state, places)) for state in states) if keep_states else None
    return Encoded(states[-1], last, real, labelled, pooled, padded_states)


def _nothing_to_gain(kernels: bool, places: Places, last: Places) -> bool:
    """At inference with no padding, over transformers' layers. Kernels that are asked for by name always run."""
    if not kernels:
        return len(places) - len(last) < ROWS_WORTH_SKIPPING
    return len(places) < ROWS_WORTH_A_KERNEL and backend_for(torch.device("cpu")) != "triton"


def _packed_states(
    bert: Any, call: Mapping[str, Any], real: Places, places: Places, last: Places, called: set[nn.Module]
) -> Iterator[Tensor]:
    rows = _embed(bert, call, places)
    yield rows
    yield from layer_outputs(bert, rows, places.sequences, last.among(places), real.among(places), called)


def _unpadded_states(bert: Any, call: Mapping[str, Any]) -> Iterator[Tensor]:
    hidden = _call_embeddings(bert.embeddings, call)
    yield hidden.flatten(0, 1)
    for layer in bert.encoder.layer:
        hidden = layer(hidden, None, None)
        yield hidden.flatten(0, 1)


def _modules_to_call(bert: Any, kernels: bool) -> set[nn.Module]:
    called, layers = support.must_call(bert.encoder), bert.encoder.layer
    # The fused blocks copy Q, K and V into one matrix, which only the kernels repay, and form every weight's gradient.
    if not kernels:
        called.update(layers)
    elif torch.is_grad_enabled():
        called.update(
            [layer for layer in layers if layer not in called and not layer.output.dense.weight.requires_grad]
        )
    return called


def _call_embeddings(embeddings: Any, call: Mapping[str, Any]) -> Tensor:
    return embeddings(**{name: call[name] for name in support.INPUTS if name in call and name != "attention_mask"})


def _embed(bert: Any, call: Mapping[str, Any], places: Places) -> Tensor:
    embeddings = bert.embeddings
    if "inputs_embeds" in call or not support.is_stock(embeddings):
        return places.pack(_call_embeddings(embeddings, call))
    shape = places.chosen.shape
    ids = places.pack(call["input_ids"])
    positions = places.pack(call["position_ids"].expand(shape)) if "position_ids" in call else places.positions()
    types = places.pack(call["token_type_ids"].expand(shape)) if "token_type_ids" in call else torch.zeros_like(ids)
    return embed(bert, PackedTokens(ids, positions, types, places.sequences))
