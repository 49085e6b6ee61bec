"""torch's stream sanitizer, taught about Triton's launches and about slices of one buffer.

It knows a tensor only by the address of its first element, and so misses a race between a buffer and a slice of it,
which is the kind that ZeRO could have. Its record of which stream has waited for which is used as it is.
"""

import re
import sys
import traceback
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.cuda import _gpu_trace
from torch.cuda import _sanitizer as sanitizer
from torch.cuda._sanitizer import Access, AccessType

from nullgpu import library


class Span(NamedTuple):
    """The bytes from a tensor's first element to its last."""

    allocation: int
    start: int
    stop: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Span":
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start = tensor.data_ptr()
        return cls(tensor.untyped_storage().data_ptr(), start, start + (last + 1) * tensor.element_size())

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.stop and other.start < self.stop


# For each allocation, the latest read and write of each span by each stream.
_latest: dict[int, dict[tuple[Span, int, AccessType], Access]] = defaultdict(dict)


def note_argument(arguments, value, is_write, metadata_only, name=None, is_output=False) -> None:
    if not (isinstance(value, torch.Tensor) and value.is_cuda and value.numel()):
        return
    span = Span.of(value)
    if is_write or not metadata_only:
        (arguments.dataptrs_written if is_write else arguments.dataptrs_read).add(span)
    arguments.tensor_aliases.setdefault(span, []).extend([name] if name else [])
    if is_output:
        arguments.outputs.add(span)


def find_races(events, stream, read, written, outputs, operator, names) -> list:
    # Captured work does not run, so it cannot race.
    if not (read or written) or library.is_captured(stream):
        return []
    events.seq_num += 1
    events.syncs.update_seq_num(stream, events.seq_num)
    stack = traceback.StackSummary.extract(traceback.walk_stack(sys._getframe()), lookup_lines=False)
    stack.reverse()
    races = []
    for kind, spans in (AccessType.READ, read), (AccessType.WRITE, written):
        for span in spans:
            access = Access(kind, events.seq_num, stream, operator, names[span], span in outputs, stack)
            for (other, *_), earlier in _latest[span.allocation].items():
                conflicts = span.overlaps(other) and AccessType.WRITE in (kind, earlier.type)
                if conflicts and not events.syncs.is_ordered_after(stream, earlier.seq_num, earlier.stream):
                    races.append(sanitizer.UnsynchronizedAccessError(span.start, None, access, earlier))
            _latest[span.allocation][span, stream, kind] = access
    return races[:1]


def declare_launch(kernel, tensors: list[tuple[str, torch.Tensor]]) -> None:
    """Nothing says which tensors a kernel writes, so all count as written."""
    noted = sanitizer.ArgumentHandler()
    for name, value in tensors:
        note_argument(noted, value, is_write=True, metadata_only=False, name=name)
    events, stream = sanitizer.cuda_sanitizer.dispatch.event_handler, torch.cuda.current_stream().cuda_stream
    if races := find_races(events, stream, set(), noted.dataptrs_written, set(), kernel.__name__, noted.tensor_aliases):
        print(*races, file=sys.stderr)
        raise sanitizer.CUDASanitizerErrors(races)


def install() -> None:
    # These read no element of their argument. torch's pattern forgets the namespace, and so misses `new_empty`.
    sanitizer.FACTORY_FUNCTION_REGEX = re.compile(r"aten::(new_.*|.*_like)")
    sanitizer.ArgumentHandler._handle_argument = note_argument
    sanitizer.EventHandler._handle_kernel_launch = find_races
    _gpu_trace.register_callback_for_memory_allocation(lambda address: _latest.pop(address, None))
    sanitizer.enable_cuda_sanitizer()
