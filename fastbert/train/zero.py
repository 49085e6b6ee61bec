"""All that touches DeepSpeed. It partitions, reduces and gathers; the optimizer's arithmetic is ours.

Each flat parameter is a group of its own, so at every stage a rank owns one even slice of each.
"""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from fastbert.errors import InputError, first_line, require
from fastbert.train.ranks import Ranks

# Results own standard output, and DeepSpeed binds its log to whatever that is when it is imported.
with contextlib.redirect_stdout(sys.stderr):
    logging.getLogger("DeepSpeed").addFilter(lambda record: "accelerator" not in record.getMessage().lower())
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor|.*reduce_scatter_tensor", FutureWarning)
    import deepspeed
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.utils import all_gather_dp_groups

    # ZeRO imports Muon in its first backward, and Muon's decorators would spend seconds loading torch's compiler.
    with mock.patch("torch.compile", lambda function: function):
        import deepspeed.runtime.zero.muon.original_muon


class Unsharded:
    """Stage 0: DeepSpeed only averages the gradients."""

    sharded = False

    def __init__(self, engine: Any, parameters: Sequence[nn.Parameter], ranks: Ranks) -> None:
        self.engine, self.optimizer, self.parameters, self.ranks = engine, engine.optimizer, parameters, ranks
        self.divisor = ranks.count
        """What DeepSpeed divides the sum of the ranks' gradients by."""
        self.prepare()

    def prepare(self) -> None:
        for parameter in self.parameters if self.engine.get_data_types()[1] == torch.float32 else ():
            parameter.grad_dtype = torch.float32

    def masters(self) -> list[Tensor]:
        return [parameter.detach().to(torch.float32, copy=True) for parameter in self.parameters]

    def weights(self) -> list[Tensor]:
        return [parameter.detach() for parameter in self.parameters]

    def take_gradients(self) -> list[Any]:
        return [parameter.grad for parameter in self.parameters]

    def publish_weights(self) -> None:
        """Let every rank see the slices that each has just written."""

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss, scale_wrt_gas=False)


class ShardedState(Unsharded):
    """Stages 1 and 2."""

    sharded = True

    def prepare(self) -> None:
        # Dividing would be a pass over every gradient, and would round it in 16 bits before the sum.
        self.optimizer.gradient_average, self.divisor = False, 1
        # These views, for DeepSpeed's own checkpoints, would keep offloaded master weights on the GPU.
        for parameter in self.parameters:
            vars(parameter)["_hp_mapping"] = None

    def masters(self) -> list[Tensor]:
        return self.optimizer.single_partition_of_fp32_groups

    def weights(self) -> list[Tensor]:
        return [slices[self.ranks.rank].detach() for slices in self.optimizer.parallel_partitioned_bit16_groups]

    def take_gradients(self) -> list[Any]:
        zero, groups = self.optimizer, range(len(self.parameters))
        gradients = [_only(zero.averaged_gradients[group]) for group in groups]
        zero.micro_step_id = -1
        for group in groups:
            zero.averaged_gradients[group] = zero.all_grad_tensors[group] = None
        return gradients

    def publish_weights(self) -> None:
        zero = self.optimizer
        slices, groups = zero.parallel_partitioned_bit16_groups, zero.real_dp_process_group
        alignment = zero.nccl_start_alignment_factor
        all_gather_dp_groups(zero.bit16_groups_flat, slices, groups, alignment, zero.allgather_bucket_size)

    def backward(self, loss: Tensor) -> None:
        """DeepSpeed ends an overlapped backward by stalling the host. Ordering the two streams is enough."""

        def order_streams() -> None:
            torch.cuda.current_stream().wait_stream(self.optimizer.reduction_stream)

        overlapped = self.optimizer.overlap_comm and self.ranks.device.type == "cuda"
        with (
            mock.patch.object(get_accelerator(), "synchronize", order_streams)
            if overlapped
            else contextlib.nullcontext()
        ):
            super().backward(loss)


class ShardedWeights(Unsharded):
    """Stage 3."""

    sharded = True

    def prepare(self) -> None:
        pass

    def masters(self) -> list[Tensor]:
        return self.optimizer.fp32_partitioned_groups_flat

    def weights(self) -> list[Tensor]:
        return [flat.detach() for flat in self.optimizer.fp16_partitioned_groups_flat]

    def take_gradients(self) -> list[Any]:
        self.optimizer._pre_step()
        gradients, self.optimizer.averaged_gradients = self.optimizer.averaged_gradients, {}
        return [_only(gradients[group]) for group in range(len(self.parameters))]

    def publish_weights(self) -> None:
        # The next gather runs on another stream, and must not overtake the update.
        get_accelerator().synchronize()
        self.optimizer._partition_all_parameters()
        self.optimizer._post_step(set())


def _only(pieces: Sequence[Tensor]) -> Tensor:
    (piece,) = pieces
    return piece


class _Groups(torch.optim.Optimizer):
    """Tells DeepSpeed the groups. Its `step` is replaced."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__([{"params": [parameter]} for parameter in parameters], {"lr": 0.0})


@contextlib.contextmanager
def _plain_zero(stage: int) -> Iterator[None]:
    """In half precision DeepSpeed wraps stages 0 and 1 in optimizers that round sums or cannot overlap."""
    wrapper = deepspeed.runtime.engine.ZERO_OPTIMIZATION if stage else None
    with mock.patch.object(deepspeed.DeepSpeedEngine, "_do_optimizer_sanity_check", lambda *_: wrapper):
        yield


def start(
    module: nn.Module, parameters: Sequence[nn.Parameter], config: Any, ranks: Ranks, step: Callable[[], None]
) -> Unsharded:
    """Hand `module` to a DeepSpeed engine whose optimizer step is `step`."""
    fp16_runs = not config["fp16"]["enabled"] or get_accelerator().is_fp16_supported()
    require(fp16_runs, "--precision fp16 needs a GPU: use bf16 or fp32 here")
    # On a CPU this op takes a minute to compile, needs a C++ compiler, and leaves files in /dev/shm.
    # The table is set whole, because reading it would first try the compiler on every op.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    stage = config["zero_optimization"]["stage"]
    try:
        with contextlib.redirect_stdout(sys.stderr), _plain_zero(stage):
            engine, *_ = deepspeed.initialize(model=module, optimizer=_Groups(parameters), config=config)
    except ValueError as error:
        raise InputError(f"DeepSpeed refuses its configuration: {first_line(error)}: see --deepspeed_config") from error
    engine.optimizer.step = step
    return (Unsharded, ShardedState, ShardedState, ShardedWeights)[stage](engine, parameters, ranks)
