"""Runs the packed encoder on the padded arguments of transformers' base models."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbert.device.checks import measures_itself, require_checked_kernels
from fastbert.device.work import Work
from fastbert.hf import support
from fastbert.hf.selection import TokenSelection, select_tokens, send
from fastbert.model.bert import embed_at, layer_outputs
from fastbert.model.families import family_of, layers_of, projection_of
from fastbert.model.internals import attention_name
from fastbert_kernels.backend import backend_for

# Fewer rows than these save less, on a CPU, than packing costs.
ROWS_WORTH_SKIPPING = 32


class Encoded(NamedTuple):
    rows: Tensor
    """The last layer's output at `places`."""
    places: TokenSelection
    shown: TokenSelection
    """Where the caller gets transformers' values: everywhere, or with `skip_padding` at the real tokens."""
    read: TokenSelection
    first: TokenSelection | None
    hidden_states: Any

    def at(self, places: TokenSelection) -> Tensor:
        return places.take(self.rows, self.places)

    def first_rows(self) -> Tensor:
        if self.first is None or self.places.everywhere:
            return self.places.pad(self.rows)[:, 0]
        return self.first.in_batch_order(self.at(self.first))

    def last_hidden_state(self) -> Tensor:
        return self.hidden_states[-1] if self.hidden_states else self.shown.pad(self.at(self.shown))


def tokens_of(call: Mapping[str, Any]) -> Tensor:
    if ("input_ids" in call) == ("inputs_embeds" in call):
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    name, dimensions = ("input_ids", 2) if "input_ids" in call else ("inputs_embeds", 3)
    if call[name].ndim != dimensions or not call[name].shape[1]:
        shape = "[batch, length]" if dimensions == 2 else "[batch, length, width]"
        raise ValueError(f"{name} must be {shape} with a length of at least 1, not {list(call[name].shape)}")
    return call[name]


def encode_padded(
    base_model: Any, call: Mapping[str, Any], read: Tensor | bool = False, first: bool = False, only_read: bool = False
) -> Encoded:
    """Encode the positions that the caller sees, and those that a head reads: `read`, and with `first` the first.

    A padded position runs as a query and never as a key, which is how it gets transformers' value.
    With `only_read`, the caller sees no output of the encoder but the hidden states that it asks for.
    """
    tokens, config = tokens_of(call), base_model.config
    kernels = backend_for(tokens.device) == "triton"
    called = support.check_call(base_model, call, tokens, kernels)
    _check_length(base_model, call, tokens.shape[1])
    keep_states = call.get("output_hidden_states", config.output_hidden_states)
    support.refuse(not isinstance(keep_states, bool | None), "its output_hidden_states picks layers")

    masked_lm, only_read = only_read and read is not False, only_read and not keep_states
    everything = not call["skip_padding"] and not only_read
    real, labelled = select_tokens(
        tokens, call.get("attention_mask", True), read, longest_first=not (everything or kernels)
    )
    shown = real.all() if everything else real
    firsts = real.first_column() if first and not everything else None
    wanted = labelled if firsts is None else labelled | firsts
    places = shown | wanted
    if places is not real and attention_name(config) == "eager":
        # With no key to attend to, SDPA and the kernels give zeros, and eager attention the mean of the padding.
        support.refuse((places.chosen.any(1) != real.chosen.any(1)).any(), "eager attention reads an empty sequence")
    layers = layers_of(base_model)
    last = wanted if only_read and len(layers) else places

    if not kernels and (everything or only_read or real.everywhere) and _packing_gains_nothing(config, real, last):
        padded = _padded_states(base_model, call, None if real.everywhere else call["attention_mask"])
        kept, places = deque(padded, maxlen=None if keep_states else 1), shown.all()
        return Encoded(places.pack(kept[-1]), places, shown, labelled, firsts, tuple(kept) if keep_states else None)
    _send_ahead(places, last, real, labelled, firsts)
    states: list[Tensor] = []
    if kernels:
        _check_kernels(base_model, places, masked_lm)
    else:
        # The fused layer copies Q, K and V into one matrix, which only the kernels repay.
        called.update(layers)
    rows, observe = _embed(base_model, call, places), _collector(states, shown, places) if keep_states else None
    rows = observe(rows) if observe else rows
    outputs = layer_outputs(base_model, rows, places.sequences, last.among(places), real.among(places), called, observe)
    rows = deque(outputs, maxlen=1).pop() if len(layers) else rows
    return Encoded(rows, last, shown, labelled, firsts, tuple(states) if keep_states else None)


def _check_kernels(base_model: Any, places: TokenSelection, masked_lm: bool) -> None:
    if not measures_itself(places.device):
        return
    weights = support.dtype_of(base_model)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else weights
    job = {"training": torch.is_grad_enabled(), "autocast": dtype != weights, "masked_lm": masked_lm}
    work = Work.of(base_model.config, places.device, dtype, family_of(base_model), **job)  # type: ignore[arg-type]
    require_checked_kernels(work.for_pass(len(places), places.sequences))


def _packing_gains_nothing(config: Any, real: TokenSelection, last: TokenSelection) -> bool:
    """For the references, over transformers' layers. Asked for by name, they run wherever gradients may follow."""
    if real.chosen.size - len(last) >= ROWS_WORTH_SKIPPING or (
        not real.everywhere and attention_name(config) != "sdpa"
    ):
        return False
    return not (torch.is_grad_enabled() and os.environ.get("FASTBERT_BACKEND") == "torch")


def _padded_states(base_model: Any, call: Mapping[str, Any], mask: Tensor | None) -> Iterator[Tensor]:
    states = _call_embeddings(base_model, call)
    keys = None if mask is None else mask.to(states.device, torch.bool)[:, None, None]
    yield states
    for layer in layers_of(base_model):
        states = layer(states, keys)
        yield states


def _send_ahead(
    places: TokenSelection,
    last: TokenSelection,
    real: TokenSelection,
    read: TokenSelection,
    first: TokenSelection | None,
) -> None:
    """The vectors that a call is known to need. Any other is sent when it is asked for."""
    wanted: list[Any] = [(places, "indices"), (places, "cu_seqlens"), (places, "positions")]
    for part in (last, real):
        if len(part) < len(places):
            wanted += [(part, "cu_seqlens"), (part, places)]
    if len(read):
        wanted += [(read, "indices"), (read, last)]
    if first is not None:
        wanted += [(first, last), (first, "batch_order")]
    send(wanted)


def _collector(states: list[Tensor], shown: TokenSelection, places: TokenSelection) -> Callable[[Tensor], Tensor]:
    """The encoder goes on from each padded state that it collects, so that gradients pass through them."""

    def collect(rows: Tensor) -> Tensor:
        states.append(shown.pad(shown.take(rows, places)))
        return shown.put(shown.pack(states[-1]), rows, places)

    return collect


def _check_length(base_model: Any, call: Mapping[str, Any], length: int) -> None:
    embeddings = base_model.embeddings
    if "position_ids" in call or (table := getattr(embeddings, "position_ids", None)) is None:
        return
    counts = family_of(base_model).counts_positions
    usable = table.shape[1] - (embeddings.padding_idx + 1 if counts else 0)
    if length > usable and counts and "input_ids" in call:
        length = int((call["input_ids"] != embeddings.padding_idx).sum(1).max())
    if length > usable:
        raise ValueError(f"the input is {length} tokens long, but the model has {usable} positions")


def _call_embeddings(base_model: Any, call: Mapping[str, Any]) -> Tensor:
    inputs = {name: call[name] for name in support.EMBEDDED if name in call}
    states, projection = base_model.embeddings(**{"input_ids": None} | inputs), projection_of(base_model)
    return states if projection is None else projection(states)


def _embed(base_model: Any, call: Mapping[str, Any], places: TokenSelection) -> Tensor:
    if "inputs_embeds" in call or "task_type_ids" in call or not support.has_stock_embeddings(base_model):
        return places.pack(_call_embeddings(base_model, call))
    shape, ids = places.chosen.shape, places.pack(call["input_ids"])
    if "position_ids" in call:
        positions = places.pack(call["position_ids"].expand(shape))
    elif family_of(base_model).counts_positions:
        # Before packing: a token that the mask hides still counts, unless it is the pad token.
        counted = call["input_ids"] != (pad_id := base_model.embeddings.padding_idx)
        positions = places.pack(counted.cumsum(1) * counted + pad_id)
    else:
        positions = places.vector("positions")
    segments = places.pack(call["token_type_ids"].expand(shape)) if "token_type_ids" in call else torch.zeros_like(ids)
    return embed_at(base_model, ids, positions, segments)
