"""Repeats a run of allocations, matmuls and launches on other tensors, without the Python that worked it out.

The layers of one pass launch the same kernels at the same sizes, and working those out takes the host longer than
launching them. Unlike a CUDA graph, a tape is cheap enough to record anew in each pass, and allocates its outputs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastbert_kernels.autograd import below_autograd
from fastbert_kernels.backend import launch

_ALLOCATIONS = (Tensor.new_empty, torch.empty_like)
_VIEWS = (Tensor.t, Tensor.split_with_sizes, Tensor.__getitem__)
# A temporary of up to this size serves every call. A larger one is freed after its last use, which lowers the peak,
# and its pass keeps a GPU busy for longer than the host needs.
MOST_KEPT_BYTES = 1 << 24
# What questions about a tensor return. They launch nothing.
_ANSWERS = {torch.Size, torch.dtype, torch.device, bool, int}
_TENSORS = {Tensor, torch.nn.Parameter}
_PLAIN = {int, float, bool, str, type(None), torch.dtype}


def untaped(function: Callable[..., Sequence[Any]], *inputs: Tensor | None) -> Sequence[Any]:
    """What a tape does for a call that nothing will repeat."""
    with below_autograd():
        return function(*inputs)


class Tape(TorchFunctionMode):
    """The first call runs `function(*inputs)`, which returns a sequence of tensors and Nones. Later calls repeat it.

    Their inputs must have the first one's shapes, strides, types and alignment. Any other tensor that `function`
    reads, and all that it decides on the host, stay as they were. Neither autograd nor autocast sees it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.erase()

    def erase(self) -> None:
        """Frees the temporaries. The next call records again."""
        # Every input, constant and result has a slot. A step reads some, fills some, and frees those that are done.
        self.slots: list[Any] = []
        self.steps: list[tuple[Callable[..., Any], Callable[..., Any] | None, int | slice, list[int]]] = []
        self.outputs: int | None = None
        # By the address of its memory: the step that allocates a small tensor, those that view it, and their results.
        self.small: dict[int, dict[int, Any]] = {}

    def __call__(self, function: Callable[..., Sequence[Any]], *inputs: Tensor | None) -> Sequence[Any]:
        if self.outputs is None:
            return self._record(function, inputs)
        slots = self.slots.copy()
        slots[: len(inputs)] = inputs
        with below_autograd():
            for call, arguments, results, done in self.steps:
                slots[results] = call(*arguments(slots)) if arguments else call()
                for slot in done:
                    slots[slot] = None
        return slots[self.outputs]

    def _record(self, function: Callable[..., Sequence[Any]], inputs: Sequence[Tensor | None]) -> Sequence[Any]:
        self.slots, self.steps = [None] * len(inputs), []
        self.slot_of: dict[int, int] = {}
        self.last_use: dict[int, int] = {}
        inputs = list(inputs)
        for slot, tensor in enumerate(inputs):
            if tensor is not None:
                if id(tensor) in self.slot_of:
                    # A tensor that is given twice, as a tied weight is, might be two on a later call.
                    tensor = inputs[slot] = tensor.detach()
                self.slot_of[id(tensor)] = slot
        with below_autograd(), self:
            outputs = function(*inputs)
        kept = self._add(_listed, outputs, None)
        for slot, step in self.last_use.items():
            self.steps[step][3].append(slot)
        self._keep_temporaries(outputs)
        self.outputs = kept
        return outputs

    def _keep_temporaries(self, outputs: Sequence[Any]) -> None:
        """Small tensors that no output shares memory with become constants, and so do their views."""
        for address in [_address(tensor) for tensor in outputs if tensor is not None]:
            self.small.pop(address, None)
        results = {step: result for made in self.small.values() for step, result in made.items()}
        for step, result in results.items():
            self.slots[self.steps[step][2]] = result
        self.steps = [entry for step, entry in enumerate(self.steps) if step not in results]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs) if kwargs else function(*args)
        if type(result) in _ANSWERS:
            return result
        if function is launch:
            self._add_launch(args, kwargs or {}, result)
        elif function in _ALLOCATIONS:
            self._add_allocation(result)
        elif (
            result is None
            or _holds_tensors(result)
            or (type(result) in _TENSORS and not _is_idle(function, args, result))
        ):
            if kwargs:
                function, args = _without_keywords(function, args, kwargs)
            self._add(function, args, result)
            if function in _VIEWS and (made := self.small.get(_address(result))):
                made[len(self.steps) - 1] = result
        return result

    def _add_allocation(self, tensor: Tensor) -> None:
        slot = self.slot_of[id(tensor)] = len(self.slots)
        self.last_use[slot] = len(self.steps)
        self.slots.append(None)
        if tensor.nbytes <= MOST_KEPT_BYTES:
            self.small[_address(tensor)] = {len(self.steps): tensor}
        self.steps.append((_allocation(tensor), None, slot, []))

    def _add_launch(self, args: Sequence[Any], options: dict[str, Any], kept: Any) -> None:
        if kept is None:
            self._add(partial(launch, *args[:2], **options), args[2:], None)
        else:
            run, before, constants = kept
            self._add(partial(run, *before), (*args[2:], *constants), None)

    def _add(self, call: Callable[..., Any], arguments: Sequence[Any], result: Any) -> int:
        """Returns the slot of the result, or of the first if there are several."""
        slots, slot_of, reads = self.slots, self.slot_of, []
        for argument in arguments:
            kind = type(argument)
            slot = None if kind in _PLAIN else slot_of.get(id(argument)) if kind in _TENSORS else self._holder(argument)
            if slot is None:
                slot = len(slots)
                slots.append(argument)
            reads.append(slot)
        first = len(slots)
        last_use, step, several = self.last_use, len(self.steps), _holds_tensors(result)
        for slot in last_use.keys() & reads:
            last_use[slot] = step
        for slot, tensor in enumerate(result if several else (result,), first):
            self.slots.append(None)
            if tensor is not None:
                self.slot_of[id(tensor)], last_use[slot] = slot, step
        self.steps.append((call, _getter(reads), slice(first, len(self.slots)) if several else first, []))
        return first

    def _holder(self, argument: Any) -> int | None:
        """The slot of a list of tensors or of a tensor descriptor, which a step of its own makes anew."""
        if _holds_tensors(argument):
            slot = self._add(_listed, argument, None)
        elif dataclasses.is_dataclass(argument):
            slot = self._add(type(argument), [getattr(argument, f.name) for f in dataclasses.fields(argument)], None)
        else:
            return None
        self.last_use[slot] = len(self.steps)
        return slot


def _holds_tensors(value: Any) -> bool:
    return (type(value) is tuple or type(value) is list) and bool(value) and isinstance(value[0], Tensor)


def _address(result: Any) -> int:
    return (result[0] if _holds_tensors(result) else result).untyped_storage().data_ptr()


def _is_idle(function: Any, args: Sequence[Any], result: Tensor) -> bool:
    return (function is Tensor.contiguous or function is Tensor.to) and result is args[0]


def _getter(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


def _listed(*items: Any) -> list[Any]:
    return list(items)


def _without_keywords(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, Sequence[Any]]:
    """The same call by position. The only tensor that may go by keyword is `out`."""
    others = partial(function, **{name: value for name, value in keywords.items() if name != "out"})
    if "out" not in keywords:
        return others, args
    return lambda out, *rest: others(*rest, out=out), (keywords["out"], *args)


def _allocation(like: Tensor) -> Callable[[], Tensor]:
    if like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        # What torch.compile's own code calls. It skips the dispatcher, which is half of an allocation's time.
        allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        return partial(allocate, tuple(like.shape), like.stride(), like.dtype)
    return partial(torch.empty, like.shape, dtype=like.dtype, device=like.device)
