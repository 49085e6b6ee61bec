"""The processes of a job, whether a launcher started several or this is the only one."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastbert.device.machine import default_device
from fastbert.errors import InputError, first_line, require
from fastbert.train.stopping import first_launchers

Result = TypeVar("Result")
# How long a rank waits for one that has died on another node. Saving BERT-large must fit in it.
PATIENCE = timedelta(minutes=10)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_failed = threading.Event()


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device
    launched: bool = False
    """Whether a launcher started this process, even as the only one."""

    @property
    def leader(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """In place, and with no wait on the host."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Result) -> list[Result]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def on_leader(self, function: Callable[[], Result]) -> Result:
        """Only the leader touches the run's folder, so nodes need not share it. All get the result or the error."""
        outcome: list[Any] = [None]
        if self.leader:
            try:
                outcome = [function()]
            except (InputError, OSError) as error:
                outcome = [InputError(str(error))]
        if self.count > 1:
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    def dtype(self, precision: str) -> torch.dtype:
        if precision != "auto":
            return DTYPES[precision]
        # bf16 came with Ampere, and tensor cores for fp16 with Volta.
        generation = torch.cuda.get_device_capability(self.device)[0] if self.device.type == "cuda" else 0
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else torch.float32

    @property
    def backend(self) -> str:
        return "nccl" if self.device.type == "cuda" else "gloo"


def _refuse_unjoined_copies() -> None:
    """Started straight from srun or mpirun, each copy would train a model of its own."""
    for variable in () if "WORLD_SIZE" in os.environ else ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        advice = "start each node with `deepspeed --no_ssh`, or set WORLD_SIZE=1 for separate runs"
        require(os.environ.get(variable, "1") == "1", f"{variable} says that this is one of several copies: {advice}")


def _leave_group() -> None:
    """NCCL's goodbye waits for every rank. After a failure the others are in a collective, and would never come."""
    if not dist.is_initialized():
        return
    if (_failed.is_set() or hasattr(sys, "last_value")) and dist.get_backend() == "nccl":
        dist.group.WORLD.abort()  # type: ignore[union-attr]
    else:
        dist.destroy_process_group()


def join_ranks() -> Ranks:
    """Under a launcher of several ranks, join their process group. A lone process needs none, and opens no port."""
    launched = "WORLD_SIZE" in os.environ and "LOCAL_RANK" in os.environ
    if launched:
        first_launchers()
    if (device := default_device()).type == "cuda":
        index, gpus = int(os.environ.get("LOCAL_RANK", -1)), torch.cuda.device_count()
        require(index < gpus, f"rank {index} of this node has no GPU: there are {gpus}")
        torch.cuda.set_device(device := torch.device("cuda", index if index >= 0 else torch.cuda.current_device()))
    alone = Ranks(0, 1, device, launched)
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            _refuse_unjoined_copies()
            return alone
        dist.init_process_group(alone.backend, timeout=PATIENCE)
        atexit.register(_leave_group)
        if "OMP_NUM_THREADS" not in os.environ:
            neighbours = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
            torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
    return Ranks(dist.get_rank(), dist.get_world_size(), device, launched or dist.get_world_size() > 1)


@contextlib.contextmanager
def joined_ranks() -> Iterator[Ranks]:
    """For a whole job. If it fails, this process will exit without waiting for the others."""
    ranks = join_ranks()
    _failed.set()
    yield ranks
    _failed.clear()


@contextlib.contextmanager
def named_failures() -> Iterator[None]:
    """Running out of memory and losing a rank, as one line each."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            advice = "lower --micro_batch_size, or try --activation_checkpointing true"
            raise InputError(f"out of memory: {advice}") from error
        if isinstance(error, torch.distributed.DistError) or "gloo" in str(error):
            raise InputError(f"another rank has stopped or cannot be reached: {first_line(error)}") from error
        raise
