"""The clocks, and the device's two ceilings by those clocks."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch

from benchmarks.parts import Row
from fastbert.device.machine import Phases, default_device, device_name, device_seconds, versions

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"
# Its hooks are imported along with torch.
ON_NULL_GPU = "nullgpu" in sys.modules
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
CACHE_FLUSH_BYTES = 1 << 28


def _counts_cpu_time() -> bool:
    """With one thread CPU time is what an idle machine would take, whatever else this one runs."""
    return not ON_GPU and torch.get_num_threads() == 1


def method() -> str:
    if ON_GPU:
        return "bf16; steps by the wall clock between synchronisations, ops by CUDA events"
    return "fp32; " + ("one thread, process CPU time" if _counts_cpu_time() else f"{torch.get_num_threads()} threads")


def now() -> float:
    """Seconds, once the device has finished all that it was given."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.process_time() if _counts_cpu_time() else time.perf_counter()


def _time_once(phases: Phases) -> list[float]:
    if not ON_GPU:
        return [end - start for start, end in pairwise([now(), *(now() for _ in phases())])]
    torch.zeros(CACHE_FLUSH_BYTES, dtype=torch.int8, device=DEVICE)
    return device_seconds(phases)


def phase_seconds(phases: Phases) -> list[float]:
    """Each phase's median time on the device, after warm-up."""
    warm_up, repeats = (3, 21) if ON_GPU else (1, 3)
    runs = [_time_once(phases) for _ in range(warm_up + repeats)][warm_up:]
    return [statistics.median(times) for times in zip(*runs, strict=True)]


def ceilings() -> dict[str, float]:
    """A large matmul and a large copy, on random data. The copy counts bytes read and bytes written."""
    side, values = (8192, 1 << 29) if ON_GPU else (1024, 1 << 25)
    left, right, product = torch.randn(3, side, side, dtype=DTYPE, device=DEVICE)
    source = torch.rand(values, dtype=DTYPE, device=DEVICE)
    target = torch.empty_like(source)

    def phases() -> Iterator[object]:
        yield torch.mm(left, right, out=product)
        yield target.copy_(source)

    multiplying, copying = phase_seconds(phases)
    return {"flops_per_s": 2 * side**3 / multiplying, "bytes_per_s": 2 * source.nbytes / copying}


def repeatable(step: Callable[[], object], warm_up: int) -> Callable[[], object]:
    """`step`, warmed up. On the null GPU it is also given the true lengths where it reads a mask back."""
    if not (ON_NULL_GPU and sys.modules["nullgpu"].library.ZEROS):
        for _ in range(warm_up):
            step()
        return step
    from nullgpu.readbacks import rehearsed

    for _ in range(warm_up):
        again = rehearsed(step)
    return again


def count_launches(step: Callable[[], object]) -> Row:
    """Kernels, copies and fills that the host queues, with a graph's replay as one, and its waits for the device."""
    if ON_NULL_GPU:
        with sys.modules["nullgpu"].counting() as counts:
            step()
        return {"launches": counts.launches, "waits": counts.host_waits}
    with torch.profiler.profile() as profiler:
        step()
    calls = [event.name for event in profiler.events() if event.name.startswith("cu")]
    launches = sum(any(word in call for word in ("Launch", "Memcpy", "Memset")) for call in calls)
    return {"launches": launches, "waits": calls.count("cudaStreamSynchronize")}


def machine() -> Iterator[Row]:
    if ON_NULL_GPU:
        device = f"{device_name(DEVICE)} on a {device_name(torch.device('cpu'))}"
        yield {"device": device, "versions": versions(), "method": "bf16; no time here is a GPU's"}
    else:
        yield {"device": device_name(DEVICE), "versions": versions(), "method": method(), "ceilings": ceilings()}
