"""Counts what a whole step asks of a GPU: its peak memory, by torch's allocator, and the bytes that it moves.

Each launch is taken to read or write each of its operands once. The time that follows is a model, not a measurement.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops import triton_kernel_wrap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.batches import draw_examples, new_model, shape_of
from benchmarks.floors import Shape
from benchmarks.parts import Row
from benchmarks.profiling import part_of
from benchmarks.step import new_system
from benchmarks.systems.ours import choices_of
from benchmarks.timing import DTYPE, repeatable
from benchmarks.workloads import Workload
from fastbert.errors import require

# The model of an H100: cuBLAS's mean at BERT's shapes in modded-nanogpt's published trace, an estimate for attention
# with dropout, 90% of the rate of a copy, and an estimate for the least of launches.
MATMUL_FLOPS_PER_S, ATTENTION_FLOPS_PER_S, BYTES_PER_S, LAUNCH_SECONDS = 710e12, 265e12, 2.7e12, 2e-6

# These write their first argument without reading it, or take only its shape.
OVERWRITING = {"copy_", "fill_", "zero_", "random_", "uniform_", "_foreach_copy_", "_foreach_zero_"}
NO_LAUNCH = {"_unsafe_view", "_local_scalar_dense", "record_stream", "is_pinned", "set_", "resize_"}
COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
# torch 2.11 can tell only what a Triton kernel writes.
SEES_READS = hasattr(triton_kernel_wrap, "identify_accessed_tensors")
MATMULS = {"mm", "addmm", "addmm_"}


class Launch(NamedTuple):
    name: str
    operands: list[Tensor]
    """One that is both read and written is there twice."""
    flops: float = 0


def _bytes(tensor: Tensor) -> int:
    distinct = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size]
    return torch.Size(distinct).numel() * tensor.element_size()


def _on_device(values: Any) -> list[Tensor]:
    leaves = [leaf.base if isinstance(leaf, TensorDescriptor) else leaf for leaf in tree_leaves(values)]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_cuda]


def operator_launch(op: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Launch | None:
    name = op.overloadpacket.__name__
    if (
        op.namespace != "aten"
        or op.is_view
        or torch.Tag.inplace_view in op.tags
        or "empty" in name
        or name in NO_LAUNCH
    ):
        return None
    unread = name in OVERWRITING or name.startswith("new_") or name.endswith("_like")
    read = _on_device([args[unread:], [value for key, value in kwargs.items() if key != "out"]])
    # An op that works in place on lists returns nothing, but its schema marks them.
    marked = [value for value, formal in zip(args, op._schema.arguments, strict=False) if formal.is_write]
    written = _on_device(marked or result)
    left, right = read[-2:] if name in MATMULS and read else (None, None)
    flops = 0 if left is None or right is None else 2 * left.numel() * right.shape[1]
    return Launch(f"aten::{name}", read + written, flops) if read + written else None


def accessed_arguments(kernel: JITFunction, arguments: dict[str, Any]) -> list[str]:
    """Those that the kernel's code loads from, then those that it stores to."""
    descriptors = {name: value for name, value in arguments.items() if isinstance(value, TensorDescriptor)}
    blocks: Any = {
        name: triton_kernel_wrap.create_tma_stable_metadata(x.block_shape) for name, x in descriptors.items()
    }
    arguments = arguments | {name: descriptor.base for name, descriptor in descriptors.items()}
    accesses = triton_kernel_wrap.identify_accessed_tensors(kernel, arguments, blocks).read_writes
    reads, writes = ([access.name for access in side] for side in (accesses.reads, accesses.writes))
    # That is torch's answer when its analysis fails.
    require(len(reads) < 2 or reads != writes, f"torch cannot tell what {kernel.__name__} reads and writes")
    return reads + writes


class Launches(TorchDispatchMode):
    """Hands each of torch's operators and each Triton kernel to `note`."""

    def __init__(self, note: Callable[[Launch], None]) -> None:
        super().__init__()
        self.note, self.accessed = note, dict[Any, list[str]]()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        # Autograd would take `linear` and the like apart, but inference mode skips it.
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE):
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        if launch := operator_launch(op, args, kwargs or {}, result):
            self.note(launch)
        return result

    def note_kernel(self, kernel: JITFunction, args: tuple, kwargs: dict[str, Any]) -> None:
        bound = kernel.signature.bind(*args, **{name: kwargs[name] for name in kernel.arg_names if name in kwargs})
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        key = (
            kernel,
            *(repr(arguments[p.name]) if p.is_constexpr else arguments[p.name] is None for p in kernel.params),
        )
        if key not in self.accessed:
            with torch._C._DisableTorchDispatch():
                self.accessed[key] = accessed_arguments(kernel, arguments)
        operands, flops = _on_device([arguments[name] for name in self.accessed[key]]), 0
        if "matmul" in kernel.__name__:
            # Of its 16-bit matrices, all but the weight have a row for each token.
            matrices = [x for x in operands if x.ndim == 2 and x.dtype == DTYPE]
            tokens = Counter(len(x) for x in matrices).most_common(1)[0][0]
            flops = 2 * tokens * next((x for x in matrices if len(x) != tokens), matrices[1]).numel()
        self.note(Launch(kernel.__name__, operands, flops))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        run = JITFunction.run

        def run_and_note(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            self.note_kernel(kernel, args, kwargs)
            return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

        JITFunction.run = run_and_note
        try:
            with self:
                yield
        finally:
            JITFunction.run = run


def traffic(step: Callable[[], object], shape: Shape) -> dict[str, Counter[str]]:
    """By part: launches, bytes, and the model's seconds."""
    parts: dict[str, Counter[str]] = {}
    names: Counter[str] = Counter()

    def note(launch: Launch) -> None:
        size = sum(map(_bytes, launch.operands))
        seconds = LAUNCH_SECONDS + max(size / BYTES_PER_S, launch.flops / MATMUL_FLOPS_PER_S)
        part = part_of(launch.name, [x.shape for x in launch.operands], shape.vocabulary)
        parts.setdefault(part, Counter()).update({"launches": 1, "moved_bytes": size, "modelled_seconds": seconds})
        names[launch.name] += 1

    with Launches(note).watching():
        step()
    # Attention's arithmetic follows from the lengths, which its operands do not show. Backward is 2.5 forwards.
    forwards = sum(count for name, count in names.items() if "attention_forward" in name)
    flops = shape.attention()[0].flops * (forwards + 2.5 * shape.layers) * (1 - 1 / shape.layers)
    if attention := parts.get("attention"):
        attention["modelled_seconds"] = max(attention["modelled_seconds"], flops / ATTENTION_FLOPS_PER_S)  # type: ignore
    return parts


def rows(workload: str, system: str, by_part: bool) -> Iterator[Row]:
    sizes = Workload.named(workload)
    with choices_of(system), new_system(system, new_model(sizes), sizes) as counted:
        (batch,) = counted.prepare([draw_examples(sizes, 0)])
        torch.cuda.reset_peak_memory_stats()
        # The second step holds the optimizer's state throughout.
        step = repeatable(partial(counted.step, batch), warm_up=2)
        row = counted.notes | {"peak_bytes": torch.cuda.max_memory_allocated()}
        # A graph's replay does not show its launches.
        countable = SEES_READS and system != "eager" and "graphs" not in counted.notes.get("plan", "")
        parts = traffic(step, shape_of(sizes, DTYPE.itemsize)) if countable else {}
    yield row | sum(parts.values(), Counter())
    for part, counts in sorted(parts.items(), key=lambda entry: -entry[1]["moved_bytes"]) if by_part else ():
        yield {"kind": "traffic", "part": part} | counts
