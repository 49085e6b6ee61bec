"""Under --zeros, true values for the integers that a step reads back, such as the lengths in an attention mask.

Computing them takes a dispatch mode, which would swamp the host time that --zeros is for. So one rehearsal computes
them, and later calls are handed the same bytes.
"""

import ctypes
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves

from nullgpu import library
from nullgpu.values import Values

Copy = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class Integers(Values):
    """Values for the ops that take no floats."""

    computing = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        kinds = [getattr(leaf, "dtype", leaf) for leaf in tree_leaves((args, kwargs))]
        kinds = [kind for kind in kinds if isinstance(kind, torch.dtype)]
        # A tensor that is made with no type given is a float, unless it is a range.
        if not (kinds or op.overloadpacket is torch.ops.aten.arange) or any(kind.is_floating_point for kind in kinds):
            return op(*args, **kwargs)
        before, self.computing = self.computing, True
        try:
            return super().__torch_dispatch__(op, types, args, kwargs)
        finally:
            self.computing = before


def _call_with(copy: Copy, step: Callable[[], object]) -> object:
    library.set_callback("read_back", copy)
    try:
        return step()
    finally:
        library.set_callback("read_back", None)


def rehearsed(step: Callable[[], object]) -> Callable[[], object]:
    """Runs `step` once. The function that it returns runs it again, and fails if it then reads something else."""
    mode, tape, sizes = Integers(), [], []

    @Copy
    def record(target, source, size):
        tape.append(ctypes.string_at(source, size) if mode.computing else bytes(size))
        ctypes.memmove(target, tape[-1], size)

    @Copy
    def play(target, source, size):
        taped = tape[len(sizes)] if len(sizes) < len(tape) else b""
        ctypes.memmove(target, taped.ljust(size, b"\0"), size)
        sizes.append(size)

    def again():
        sizes.clear()
        result = _call_with(play, step)
        if sizes != list(map(len, tape)):
            raise RuntimeError(f"null GPU: the step read back {sizes} bytes, its rehearsal {list(map(len, tape))}")
        return result

    with mode:
        _call_with(record, step)
    return again
