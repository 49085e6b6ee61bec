"""Compiles kernels for a GPU that is not there: `python -m benchmarks.compiling CAPABILITY WORKLOAD`.

It prints a JSON report for each compiled kernel. It needs a process of its own, with the interpreter off.
"""

import contextlib
import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, get_args
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fastbert_kernels as ops
from fastbert_kernels import tuning
from fastbert_kernels.dropout import kernel_mask
from fastbert_kernels.layer_norm.launch import MAX_WIDTH
from fastbert_kernels.linear.launch import Save, gelu_linear_backward, linear_gelu
from fastbert_kernels.optimizer.op import optimizer_step
from fastbert_kernels.optimizer.shard import Hyper, Piece, Shard

# The most for one block, by compute capability.
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
META, ATTENTION = torch.device("meta"), ("attention forward", "attention backward")
CANDIDATE: list[str] = []


def leaf(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def integers(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int64, device="meta")


def block_weights(dtype: torch.dtype, width: int, wide: int, inner: int) -> ops.BlockWeights:
    return ops.BlockWeights(
        *(leaf(dtype, *shape) for shape in [(wide, width), (wide,), (width, inner), *[(width,)] * 3])
    )


def attention_block(x: Tensor, heads: int, rate: float, sequences: ops.Sequences, rows: int | None = None) -> Tensor:
    width, queries = x.shape[1], sequences._replace(max_seqlen=rows or sequences.max_seqlen)
    weights, context = block_weights(x.dtype, width, 3 * width, width), (x, sequences) if rows else None
    return ops.attention_block(
        x[:rows], weights, queries, heads, context=context, attention_dropout_p=rate, dropout_p=rate
    )


def step(
    dtype: torch.dtype, width: int, tokens: int = 32_768, count: int = 64, longest: int = 512, rows: int = 4900,
    attention: bool = True, last_layer: bool = True,
) -> None:  # fmt: skip
    """A pre-training step, less the layers that would repeat."""
    sequences = ops.Sequences(integers(count + 1), longest)
    tables, norm = [leaf(dtype, size, width) for size in (30_522, 512, 2)], (leaf(dtype, width), leaf(dtype, width))
    x = ops.embed_layer_norm([integers(tokens)] * 3, tables, *norm, dropout_p=0.1)
    if attention:
        x = attention_block(x, width // 64, 0.1, sequences)
    x = ops.feed_forward_block(x, block_weights(dtype, width, 4 * width, 4 * width), dropout_p=0.1)
    if attention and last_layer:
        x = attention_block(x, width // 64, 0.1, sequences, rows)
    ops.linear_cross_entropy(x[:rows], tables[0], leaf(dtype, 30_522), integers(rows)).backward()


def optimize(dtype: torch.dtype) -> None:
    state = [torch.empty(8192, device="meta") for _ in range(3)]
    shard, updates = (
        Shard(state[0], state[1], state[2], state[0].to(dtype), [Piece(0, 8192, 0, True)]),
        state[0][0].double(),
    )
    for lamb_tensors, grad in ((0, shard.weights), (0, state[0]), (1, state[0])):
        optimizer_step([shard], [grad], updates, Hyper(1e-3, 0.9, 0.999, 1e-6, 0.01), lamb_tensors=lamb_tensors)


def gelu(dtype: torch.dtype, width: int, saves: Sequence[Save]) -> None:
    x, up, down = (leaf(dtype, *shape).detach() for shape in [(4096, width), (4 * width, width), (width, 4 * width)])
    for save in saves:
        saved, _ = linear_gelu(x, up, up.new_empty(4 * width), save)
        if saved is not None:
            gelu_linear_backward(x, down, saved, save)


def each_candidate(op: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Iterator[None]:
    """Pins them in turn. A GELU candidate is pinned for both directions."""
    for name in tuning.offered(tuning.Problem(op, dtype, shape, 0), META):
        with tuning.pinned(dict.fromkeys([op, "gelu backward"], name)):
            CANDIDATE.append(name)
            yield
            CANDIDATE.pop()


def bert_shapes() -> None:
    """A step of BERT-base, and each candidate as that step would launch it."""
    for _ in each_candidate("gelu forward", torch.bfloat16, (768, 3072)):
        gelu(torch.bfloat16, 768, ["slope"])
    for op in ATTENTION:
        for _ in each_candidate(op, torch.bfloat16, (64, True)):
            attention_block(leaf(torch.bfloat16, 4096, 768), 12, 0.1, ops.Sequences(integers(9), 512)).sum().backward()
    step(torch.bfloat16, 768, last_layer=False)
    optimize(torch.bfloat16)


def every_configuration() -> None:
    """Every candidate of every table, with its options on and off, in each kind of arithmetic."""
    sequences = ops.Sequences(integers(9), 512)
    for dtype, precision in [(torch.bfloat16, "highest"), (torch.float32, "highest"), (torch.float32, "high")]:
        torch.set_float32_matmul_precision(precision)
        for _ in each_candidate("gelu forward", dtype, (1024, 4096)):
            gelu(dtype, 1024, get_args(Save))
        for op, dim in product(ATTENTION, (64, 128)):
            for _ in each_candidate(op, dtype, (dim, True)):
                attention_block(leaf(dtype, 4096, 1024), 1024 // dim, 0.1, sequences).sum().backward()
                if (dtype, dim) == (torch.bfloat16, 64):
                    attention_block(leaf(torch.float16, 4096, 768), 12, 0.0, sequences, rows=512).sum().backward()
    ops.attention(leaf(torch.float16, 4096, 3, 2, 10), integers(9).int(), 512).sum().backward()
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        step(dtype, 1024, attention=False)
    optimize(torch.float16)
    for width in (7, 4096, MAX_WIDTH):
        x, vector = leaf(torch.bfloat16, 64, width), leaf(torch.bfloat16, width)
        ops.add_layer_norm(x, x, vector, vector, x_bias=vector, dropout_p=0.1).sum().backward()
    for head in (None, 0):
        kernel_mask(integers(1), 0.1, range(64), 64, head)


def random_shapes() -> None:
    draw = random.Random(0)
    for _ in range(200):
        count, longest = draw.choice([1, draw.randint(1, 300)]), draw.choice([1, 16, draw.randint(1, 512)])
        tokens = draw.randint(count, count * longest)
        step(torch.bfloat16, 768, tokens, count, longest, rows=draw.randint(1, min(tokens, 20_000)))


def describe(kernel: Any, capability: int) -> dict[str, Any]:
    tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        loops = capability == 90 and kernel.name in ("attention_forward_kernel", "attention_mask_kernel")
        command = [str(tool), "-res-usage", *["-sass"] * loops, cubin.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    jumps = [
        (int(at, 16), int(to, 16)) for at, to in re.findall(r"/\*([0-9a-f]+)\*/[^;]*\bBRA\b[^;]*0x([0-9a-f]+)", text)
    ]
    registers, spilled = (int(re.findall(rf"\b{key}:(\d+)", text)[0]) for key in ("REG", "STACK"))
    shared, warps = kernel.metadata.shared, kernel.metadata.num_warps
    # Registers are handed out eight at a time, and the driver takes 1 KB of shared memory for each block.
    limits = [
        65_536 // (-(-registers // 8) * 8 * 32 * warps),
        (SHARED_MEMORY[capability] + 1024) // (shared + 1024),
        (48 if capability in (86, 89, 120) else 64) // warps,
    ]
    return {
        "registers": registers,
        "spilled": spilled,
        "shared": shared,
        "warps": warps,
        "blocks": min(limits),
        "loop": max([(at - to) // 16 + 1 for at, to in jumps], default=0),
        "wgmma": "wgmma" in kernel.asm["ptx"],
    }


def compile_for(capability: int, workload: str = "bert_shapes") -> list[dict[str, Any]]:
    """A report for each compiled kernel. `blocks` is how many fit a multiprocessor."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"FASTBERT_BACKEND": "triton", "FASTBERT_MATMUL": "auto"}
    command = [sys.executable, "-m", "benchmarks.compiling", str(capability), workload]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def main(capability: int, workload: Callable[[], None]) -> None:
    target = GPUTarget("cuda", capability, 32)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    triton.runtime.driver.set_active(driver)
    compiled: dict[Any, dict[str, Any]] = {}
    run = JITFunction.run
    # Triton's cache does not keep what ptxas said.
    triton.knobs.compilation.always_compile = triton.knobs.nvidia.dump_ptxas_log = workload is not random_shapes

    def compile_only(self: Any, *args: Any, warmup: bool, **options: Any) -> None:
        report = {key: value for key, value in options.items() if key.isupper()}
        if self.__name__.startswith(("attention", "gelu")) and CANDIDATE:
            gelus = self.__name__.startswith("gelu")
            tile = tuning.Tile._make(map(options.get, ("QUERIES", "KEYS", "num_warps", "num_stages", "maxnreg")))
            report["candidate"] = CANDIDATE[0] if gelus else str(tile) if tile.columns else ""
        with contextlib.redirect_stdout(io.StringIO()) as ptxas_log:
            kernel = run(self, *args, warmup=True, **options)
        # ptxas has made each wgmma wait for the one before it.
        compiled.setdefault(kernel, report | {"serialized": "C7515" in ptxas_log.getvalue()})

    card = tuning.Card("absent", capability, 132)
    with mock.patch.object(JITFunction, "run", compile_only), mock.patch.object(tuning, "NO_CARD", card):
        workload()
    for kernel, report in compiled.items():
        facts = {} if workload is random_shapes else describe(kernel, capability)
        print(json.dumps({"name": kernel.name, "candidate": ""} | report | facts))


if __name__ == "__main__":
    main(int(sys.argv[1]), globals()[sys.argv[2]])
