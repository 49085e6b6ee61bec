"""Work replayed from CUDA graphs, one for each size of its inputs."""

import contextlib
import gc
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastbert.errors import first_line, require
from fastbert.model.batch import Batch
from fastbert.model.randomness import Draws
from fastbert_kernels.launch import private

# Sizes beyond these run uncaptured.
MOST_GRAPHS = 64
log = logging.getLogger(__name__)


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor
    trusted: bool
    captured_at: Hashable
    """The value that the call had, which the graph may have frozen."""
    right_there: bool = False

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        for static, given in zip(self.inputs, inputs, strict=True):
            static.copy_(given, non_blocking=True)
        self.graph.replay()
        # Another graph of the pool may keep a temporary where this output lies.
        return self.output.clone()


class Graphs:
    """Runs a size uncaptured when it first comes, and then captures it.

    If `checked`, the size's next call runs both ways from the same seed, and the graph is trusted only if they agree.
    That call has other inputs, so whatever the graph has frozen shows. `state` is all that the work changes.
    """

    def __init__(
        self, name: str, device: torch.device, checked: bool, state: Sequence[Tensor] = (), tolerance: float = 0.0
    ) -> None:
        self.name, self.device, self.checked, self.state, self.tolerance = name, device, checked, state, tolerance
        self.graphs: dict[Hashable, _Graph] = {}
        self.pool, self.stream, self.on = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device), True

    def __call__(
        self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor, value: Hashable = None
    ) -> Tensor:
        """`function(*inputs)` on the device. Calls with one `key` and the same shapes must launch the same work.

        `value` is that of an input which may stay the same for long, as a learning rate does. A check at the captured
        value vouches for no other, so the graph is checked again when it first changes.
        """
        key = (key, *(tensor.shape for tensor in inputs))
        graph = self.graphs.get(key)
        if graph and (graph.trusted or (graph.right_there and value == graph.captured_at)):
            return graph.replay(inputs)
        on_device = [tensor.to(self.device, non_blocking=True) for tensor in inputs]
        replayed = None
        if graph:
            with self._or_giving_up("a graph's check failed"):
                replayed = self._replay_aside(graph, inputs)
        output = function(*on_device)
        if graph and replayed:
            self._compare(graph, replayed, [output, *self.state], value)
        elif self.on and len(self.graphs) < MOST_GRAPHS:
            with self._or_giving_up("its capture failed"):
                self.graphs[key] = self._capture(function, on_device, value)
        return output

    @contextlib.contextmanager
    def _or_giving_up(self, what: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self._give_up("they left too little memory")
        except RuntimeError as error:
            require(self.checked, f"--cuda_graphs true: {self.name} cannot be captured: {first_line(error)}")
            self._give_up(f"{what}: {first_line(error)}")

    def run_batch(self, key: Hashable, function: Callable[..., Tensor], batch: Batch, *others: Tensor) -> Tensor:
        """`function(batch, *others)`, for a batch that has been rounded up."""
        tensors = batch.tensors()

        def from_tensors(*inputs: Any) -> Tensor:
            return function(replace(batch, **dict(zip(tensors, inputs, strict=False))), *inputs[len(tensors) :])

        return self((key, batch.max_seqlen, batch.max_read_rows, *tensors), from_tensors, *tensors.values(), *others)

    def or_uncaptured(self, work: Callable[[], Tensor]) -> Tensor:
        """If `work` runs out of memory while graphs hold some, drop them and start it again from the same seed."""
        draws = Draws(self.device)
        try:
            return work()
        except torch.OutOfMemoryError:
            if not self.graphs:
                raise
        # Only out here are the failed attempt's tensors free.
        self._give_up("they left too little memory")
        draws.rewind()
        return work()

    def _give_up(self, reason: str) -> None:
        log.warning("%s runs without CUDA graphs from here on, since %s", self.name, reason)
        self.close()

    def close(self) -> None:
        self.graphs.clear()
        self.on = False

    def _capture(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], value: Hashable) -> _Graph:
        graph, static = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        # While it captures, the allocator cannot take back what it has cached.
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()
        with torch.cuda.stream(self.stream), _without_collector():
            # Other threads go on pinning batches and watching collectives.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                output = function(*static)
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    self._end_capture(graph)
                raise
            self._end_capture(graph)
        return _Graph(graph, static, output, not self.checked, value)

    def _end_capture(self, captured: torch.cuda.CUDAGraph) -> None:
        try:
            captured.capture_end()
        except RuntimeError:
            # torch may have left its allocator and its generator in capture mode.
            # An empty capture resets the generator.
            if leave_pool := private("leave pool"):
                with contextlib.suppress(RuntimeError):
                    leave_pool(self.device.index, self.pool)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self.device)
            empty.capture_end()
            raise

    def _replay_aside(self, graph: _Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The output and the state after a replay. The state itself and the generator are put back."""
        aside = [tensor.clone() for tensor in self.state]
        # The swap must not run out of memory half way.
        spare = torch.empty(max([0, *(tensor.nbytes for tensor in aside)]), dtype=torch.uint8, device=self.device)
        with Draws(self.device).repeated():
            output = graph.replay(inputs)
        for tensor, copy in zip(self.state, aside, strict=True):
            after = spare[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            tensor.copy_(copy)
            copy.copy_(after)
        return [output, *aside]

    def _compare(self, graph: _Graph, replayed: list[Tensor], expected: list[Tensor], value: Hashable) -> None:
        """Each tensor against its own size, or the median's if it is smaller: some true gradients are only noise."""
        # An output may hold minus infinity for masked logits, and NaN for empty sequences.
        for side in (replayed, expected):
            side[0] = side[0].float().nan_to_num(0, 0, 0)
        errors, sizes = _norms(list(map(Tensor.sub_, replayed, expected))), _norms(expected)
        # After an overflow in fp16 there is nothing to compare, and the next call tries again.
        if sizes.isfinite().all():
            graph.right_there = bool((errors <= self.tolerance * sizes.clamp(min=sizes.median() / 100)).all())
            graph.trusted = graph.right_there and (value is None or value != graph.captured_at)
            if not graph.right_there:
                self._give_up("a replay gave other values than the uncaptured run")


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Freeing any old graph during a capture spoils it, and Python's collector could do that at any time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _norms(tensors: list[Tensor]) -> Tensor:
    norms = [torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in tensors]
    return torch.stack([norm.double() for norm in norms]).cpu()


def rounding_tolerance(dtype: torch.dtype) -> float:
    """The kernels give the same bits on every run. Some of PyTorch's operators sum in no fixed order."""
    return max(torch.finfo(dtype).eps, 1e-4)
