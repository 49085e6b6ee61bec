"""Faults that are planted in a copy of a module, which then stands in for the product's."""

import importlib.util
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple


class Fault(NamedTuple):
    check: str
    """The one that must fail."""
    module: str
    function: str
    right: str
    wrong: str
    harms_inference: bool = False


NORM = ("layer norm", "layer_norm.kernels")
NORM_FORWARD, NORM_BACKWARD = (*NORM, "layer_norm_forward_kernel"), (*NORM, "layer_norm_backward_kernel")
ATTENTION = ("attention", "varlen_attention.forward_kernels", "attention_forward_kernel")
ATTENTION_BACKWARD = ("attention", "varlen_attention.backward_kernels", "attention_key_gradient_kernel")
ADAM = ("adamw", "optimizer.kernels", "update_kernel")
FAULTS = {
    "norm 2% high": Fault(
        *NORM_FORWARD, "(Out, rows, live, columns, out,", "(Out, rows, live, columns, out * 1.02,", True
    ),
    "norm at inference": Fault(
        *NORM_FORWARD, "columns, out, WIDTH)\n    if", "columns, out * (1 + (Normalized is None)), WIDTH)\n    if", True
    ),
    "norm forgets a tile": Fault(*NORM_BACKWARD, "grad_weight += grad", "grad_weight = grad"),
    "norm's mask in backward": Fault(
        *NORM_BACKWARD, "None:\n            grad = drop(grad, rows", "None:\n            grad = drop(grad, rows + 1"
    ),
    "sums forget a tile": Fault("layer norm", "sums", "column_sums_kernel", "total += tl.load", "total = tl.load"),
    "scores 2% high": Fault(*ATTENTION, "LOG2_E / DIM**0.5", "LOG2_E / DIM**0.5 * 1.02", True),
    "no key past 256": Fault(*ATTENTION, "range(0, k_length, KEYS)", "range(0, tl.minimum(k_length, 256), KEYS)", True),
    "no last key": Fault(*ATTENTION, "keys < k_length - first_key", "keys < k_length - first_key - 1", True),
    "attention at inference": Fault(
        *ATTENTION, "tl.where(k_length > 0,", "tl.where(k_length > (LogSums is None) * 9999,", True
    ),
    "keys' gradient 2% high": Fault(*ATTENTION_BACKWARD, "grad_k * DIM**-0.5", "grad_k * DIM**-0.5 * 1.02"),
    "attention's mask in backward": Fault(
        *ATTENTION_BACKWARD,
        "rows, queries, first_key, KEYS)\n                kept",
        "rows, queries * 0, first_key, KEYS)\n                kept",
    ),
    "another seed in backward": Fault(
        "whole layers",
        "blocks.fused_layer",
        "_backward",
        "run.calls[n], saved",
        "run.calls[n]._replace(seed=run.calls[0].seed), saved",
    ),
    "softmax forgets a chunk": Fault(
        "masked-LM softmax", "cross_entropy.op", "kernel_losses", "overwrite=number == 0", "overwrite=True"
    ),
    "eps under the root": Fault(*ADAM, "Factors + 3)) + eps", "Factors + 3) + eps)"),
    "biases decay": Fault(*ADAM, "weight_decay, 0.0)", "weight_decay, weight_decay)"),
    "step 2% long": Fault(*ADAM, "Factors + 4) * update", "Factors + 4) * update * 1.02"),
}


def plant(fault, monkeypatch, folder):
    module = import_module(f"fastbert_kernels.{fault.module}")
    source = Path(module.__file__).read_text()
    assert fault.right in source
    # The copy's operators need names of their own.
    copy = source.replace(fault.right, fault.wrong).replace('"linear_cross_entropy",', '"faulty_cross_entropy",')
    (path := folder / "faulty.py").write_text(copy)
    spec = importlib.util.spec_from_file_location("faulty", path)
    spec.loader.exec_module(faulty := importlib.util.module_from_spec(spec))
    sound = getattr(module, fault.function)
    for name, user in list(sys.modules.items()):
        if name.startswith("fastbert") and vars(user).get(fault.function) is sound:
            monkeypatch.setattr(user, fault.function, getattr(faulty, fault.function))
