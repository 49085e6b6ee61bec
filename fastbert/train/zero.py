"""All that touches DeepSpeed. It partitions and gathers the weights; the optimizer's arithmetic is ours.

Each flat parameter is a group of its own, so at every stage a rank owns one even slice of each. Below stage 3
DeepSpeed's hooks can only all-reduce, which sends twice what ZeRO needs, so there the reduce-scatter is called here.
"""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastbert.errors import InputError, first_line, require
from fastbert.model.batch import Batch
from fastbert.train.flat import FlatModel
from fastbert.train.partition import BatchFunction, Unpartitioned
from fastbert.train.plan import Plan
from fastbert.train.ranks import Ranks

NEEDLESS_NOTICES = "(?i)accelerator|untested optimizer"


@contextlib.contextmanager
def _contained(**variables: str) -> Iterator[None]:
    """DeepSpeed writes to standard output, which results own, and reads and sets environment variables."""
    before = dict(os.environ)
    os.environ.update(variables | before)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]


with _contained():
    logging.getLogger("DeepSpeed").addFilter(lambda record: not re.search(NEEDLESS_NOTICES, record.getMessage()))
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor|.*reduce_scatter_tensor", FutureWarning)
    import deepspeed
    from deepspeed import comm
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.utils import all_gather_dp_groups


class _Groups(torch.optim.Optimizer):
    """Tells DeepSpeed the groups. Its `step` is replaced."""

    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        super().__init__([{"params": [parameter]} for parameter in parameters], {"lr": 0.0})


class OnDeepSpeed(Unpartitioned):
    """What all stages share: the engine, and a process group of one for it if there is no launcher."""

    def __init__(self, model: FlatModel, ranks: Ranks, plan: Plan, config: Any) -> None:
        fp16_runs = not config["fp16"]["enabled"] or get_accelerator().is_fp16_supported()
        require(fp16_runs, "--precision fp16 needs a GPU under DeepSpeed: use bf16 or fp32 here")
        if not config["zero_optimization"]["stage"]:
            # The weights are in 16 bits all the same. DeepSpeed would wrap the optimizer in one with its own masters.
            config["bf16"]["enabled"] = config["fp16"]["enabled"] = False
        self.owns_group = not torch.distributed.is_initialized()
        # Even a group of one listens, and would do so on the machine's public address.
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if self.owns_group else {}
        if self.owns_group:
            with _contained(**loopback):
                store = torch.distributed.HashStore()
                torch.distributed.init_process_group(ranks.backend, store=store, rank=0, world_size=1)
        # On a CPU this op takes a minute to compile, needs a C++ compiler, and leaves files in /dev/shm.
        # The table is set whole, because reading it would first try the compiler on every op.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        groups = _Groups([unit.flat for unit in model.to(plan.dtype).units])
        try:
            with _contained(LOCAL_RANK=str(ranks.device.index or 0), **loopback):
                self.engine, self.optimizer, *_ = deepspeed.initialize(model=model, optimizer=groups, config=config)
        except ValueError as error:
            self._leave_group()
            raise InputError(
                f"DeepSpeed refuses its configuration: {first_line(error)}: see --deepspeed_config"
            ) from error
        # Only stage 3 leaves the gradients to DeepSpeed.
        self.engine.enable_backward_allreduce = config["zero_optimization"]["stage"] == 3
        super().__init__(model, ranks, plan)

    def forward(self, function: BatchFunction, batch: Batch) -> Tensor:
        # A graph holds launches alone. The engine's timers and hooks are for passes that are not captured.
        return super().forward(function, batch) if self.plan.graphs else self.engine(function, batch)

    def backward(self, loss: Tensor, last: bool) -> None:
        if self.plan.graphs:
            return super().backward(loss, last)
        self.engine.set_gradient_accumulation_boundary(last)
        self.engine.backward(loss, scale_wrt_gas=False)
        if not last:
            self.engine.step()

    def end_step(self, update: Callable[[], None]) -> None:
        self.engine.set_gradient_accumulation_boundary(True)
        self.optimizer.step = update
        self.engine.step()

    def close(self) -> None:
        self.engine.destroy()
        self._leave_group()

    def _leave_group(self) -> None:
        if self.owns_group:
            (comm if comm.is_initialized() else torch.distributed).destroy_process_group()
            comm.comm.cdb, deepspeed.utils.groups._WORLD_GROUP, self.owns_group = None, None, False


class Replicated(OnDeepSpeed):
    """Stage 0: the ranks sum their gradients, each unit's as soon as backward has finished with it."""

    def start(self) -> None:
        self.overlapping, self.sent = False, set[int]()
        self.in_flight: deque[tuple[Any, Tensor, Tensor]] = deque()
        if self.plan.whole_gradients:
            self.sums = [self.own_part(buffer) for buffer in self.new_buffers()]
            return
        # Layers take turns in two buffers: one is written while the other is sent.
        rest, *turns = (unit.flat.new_zeros(unit.size, dtype=torch.float32) for unit in self.units[:3])
        self.use_buffers([rest, *(turns[depth % len(turns)] for depth in range(len(self.units) - 1))], accumulate=False)
        self.sums = [self.own_part(buffer).clone() for buffer in self.buffers]

    def own_part(self, whole: Tensor) -> Tensor:
        return whole

    def reduce(self, gradient: Tensor) -> Any:
        """Start leaving the sum over ranks in this rank's part of `gradient`."""
        return comm.all_reduce(gradient, async_op=True)

    def begin_step(self) -> None:
        self.sent = set()
        if self.plan.whole_gradients:
            return super().begin_step()
        for total in self.sums:
            total.zero_()

    def backward(self, loss: Tensor, last: bool) -> None:
        self.overlapping = (last or not self.plan.whole_gradients) and not self.plan.graphs
        super().backward(loss, last)
        self._wait(leaving=0)

    def on_written(self, number: int) -> None:
        if self.overlapping:
            self._send(number)

    def _send(self, number: int) -> None:
        self.sent.add(number)
        if self.ranks.count == 1:
            return
        gradient = self.buffers[number].to(self.engine.communication_data_type)
        self.in_flight.append((self.reduce(gradient), self.own_part(gradient), self.sums[number]))
        if not self.engine.zero_overlap_comm():
            self._wait(leaving=0)
        elif not self.plan.whole_gradients:
            self._wait(leaving=1)

    def _wait(self, leaving: int) -> None:
        """On a GPU the stream waits, and not the host."""
        while len(self.in_flight) > leaving:
            work, received, total = self.in_flight.popleft()
            work.wait()
            if not self.plan.whole_gradients:
                total += received
            elif received.dtype != total.dtype:
                total.copy_(received)

    def end_step(self, update: Callable[[], None]) -> None:
        for number in sorted(set(range(len(self.units))) - self.sent):
            self._send(number)
        self._wait(leaving=0)
        super().end_step(update)

    def weights(self) -> list[Tensor]:
        return [unit.flat.detach() for unit in self.units]


class ShardedState(Replicated):
    """Stages 1 and 2. They differ only where memory is short: see `Plan.whole_gradients`."""

    sharded = True

    def start(self) -> None:
        # These views, for DeepSpeed's own checkpoints, would keep offloaded master weights on the GPU.
        for unit in self.units:
            vars(unit.flat)["_hp_mapping"] = None
        super().start()

    def own_part(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.ranks.count)[self.ranks.rank]

    def reduce(self, gradient: Tensor) -> Any:
        return comm.reduce_scatter_tensor(self.own_part(gradient), gradient, async_op=True)

    def masters(self) -> list[Tensor]:
        return self.optimizer.single_partition_of_fp32_groups

    def weights(self) -> list[Tensor]:
        return [slices[self.ranks.rank].detach() for slices in self.optimizer.parallel_partitioned_bit16_groups]

    def publish_weights(self) -> None:
        zero = self.optimizer
        slices, groups = zero.parallel_partitioned_bit16_groups, zero.real_dp_process_group
        alignment = zero.nccl_start_alignment_factor
        all_gather_dp_groups(zero.bit16_groups_flat, slices, groups, alignment, zero.allgather_bucket_size)


class ShardedWeights(OnDeepSpeed):
    """Stage 3: DeepSpeed gathers a unit for each call, and reduce-scatters its gradient after each pass."""

    sharded = True

    def start(self) -> None:
        for unit in self.units:
            unit.flat.grad_dtype = torch.float32

    def masters(self) -> list[Tensor]:
        return self.optimizer.fp32_partitioned_groups_flat

    def weights(self) -> list[Tensor]:
        return [flat.detach() for flat in self.optimizer.fp16_partitioned_groups_flat]

    def begin_step(self) -> None:
        pass

    def backward(self, loss: Tensor, last: bool) -> None:
        # DeepSpeed takes the mean over ranks, where the sum is wanted.
        super().backward(loss * self.ranks.count, last)

    def gradients(self) -> list[Tensor]:
        self.optimizer._pre_step()
        gradients, self.optimizer.averaged_gradients = self.optimizer.averaged_gradients, {}
        return [piece for group in range(len(self.units)) for piece in gradients[group]]

    def publish_weights(self) -> None:
        # The next gather runs on another stream, and must not overtake the update.
        get_accelerator().synchronize()
        self.optimizer._partition_all_parameters()
        self.optimizer._post_step(set())


def partition(model: FlatModel, ranks: Ranks, plan: Plan, config: Any) -> Unpartitioned:
    """Hand `model` to a DeepSpeed engine."""
    options = config["zero_optimization"]
    if ranks.count == 1:
        # A lone rank's shard is the whole, so gathering it would only cost time.
        options["stage"] = min(options["stage"], 2)
        config.pop("data_types", None)
    return (Replicated, ShardedState, ShardedState, ShardedWeights)[options["stage"]](model, ranks, plan, config)
