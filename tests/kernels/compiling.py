"""Compiles kernels for a GPU that is not there: `python -m tests.kernels.compiling CAPABILITY WORKLOAD`.

It prints a JSON report for each compiled kernel. It needs a process of its own, with the interpreter off.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fastbert_kernels as ops
from fastbert_kernels.dropout import kernel_mask
from fastbert_kernels.layer_norm.launch import MAX_WIDTH
from fastbert_kernels.optimizer.op import optimizer_step
from fastbert_kernels.optimizer.shard import Hyper, Piece, Shard
from fastbert_kernels.varlen_attention.launch import TILES


def leaf(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def integers(count):
    return torch.empty(count, dtype=torch.int64, device="meta")


def block_weights(dtype, width, wide, inner):
    return ops.BlockWeights(
        *(leaf(dtype, *shape) for shape in [(wide, width), (wide,), (width, inner), *[(width,)] * 3])
    )


def attention_block(x, heads, rate, sequences, rows=None):
    width, queries = x.shape[1], sequences._replace(max_seqlen=rows or sequences.max_seqlen)
    weights, context = block_weights(x.dtype, width, 3 * width, width), (x, sequences) if rows else None
    return ops.attention_block(
        x[:rows], weights, queries, heads, context=context, attention_dropout_p=rate, dropout_p=rate
    )


def step(dtype, width, tokens=32_768, count=64, longest=512, rows=4900, attention=True, last_layer=True):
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


def optimize(dtype):
    state = [torch.empty(8192, device="meta") for _ in range(3)]
    shard, updates = Shard(*state, state[0].to(dtype), [Piece(0, 8192, 0, True)]), state[0][0].double()
    for lamb_tensors, grad in ((0, shard.weights), (0, state[0]), (1, state[0])):
        optimizer_step([shard], [grad], updates, Hyper(1e-3, 0.9, 0.999, 1e-6, 0.01), lamb_tensors=lamb_tensors)


def triton_matmul(dtype, width):
    with mock.patch.dict(os.environ, FASTBERT_MATMUL="triton"):
        weights = block_weights(dtype, width, 4 * width, 4 * width)
        ops.feed_forward_block(leaf(dtype, 4096, width), weights, dropout_p=0.1).sum().backward()


def bert_shapes():
    for width in (768, 1024):
        step(torch.bfloat16, width)
        triton_matmul(torch.bfloat16, width)
    optimize(torch.bfloat16)
    # With dropout off, and the op on its own.
    ops.attention(leaf(torch.bfloat16, 4096, 3, 12, 64), integers(9).int(), 512).sum().backward()


def every_configuration():
    """Every entry of every tile table, with all options on, in each kind of arithmetic."""
    sequences = ops.Sequences(integers(9), 512)
    for (size, dim), precision in [(key, "highest") for key in TILES] + [(key, "high") for key in TILES if key[0] == 4]:
        torch.set_float32_matmul_precision(precision)
        dtype = torch.float32 if size == 4 else torch.bfloat16 if dim == 64 else torch.float16
        attention_block(leaf(dtype, 4096, 1024), 1024 // dim, 0.1, sequences).sum().backward()
        triton_matmul(dtype, 1024)
    ops.attention(leaf(torch.float16, 4096, 3, 2, 10), *sequences).sum().backward()
    for dtype in (torch.float16, torch.float32):
        step(dtype, 1024, attention=False)
    optimize(torch.float16)
    for width in (7, 4096, MAX_WIDTH):
        x, vector = leaf(torch.bfloat16, 64, width), leaf(torch.bfloat16, width)
        ops.add_layer_norm(x, x, vector, vector, x_bias=vector, dropout_p=0.1).sum().backward()
    for head in (None, 0):
        kernel_mask(integers(1), 0.1, range(64), 64, head)


def random_shapes():
    draw = random.Random(0)
    for _ in range(200):
        count, longest = draw.choice([1, draw.randint(1, 300)]), draw.choice([1, 16, draw.randint(1, 512)])
        tokens = draw.randint(count, count * longest)
        step(torch.bfloat16, 768, tokens, count, longest, rows=draw.randint(1, min(tokens, 20_000)))


def describe(kernel):
    tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        parts = ["-res-usage", *(["-sass"] if kernel.name.startswith("attention") else [])]
        text = subprocess.run([tool, *parts, cubin.name], capture_output=True, text=True, check=True).stdout
    jumps = [
        (int(at, 16), int(to, 16)) for at, to in re.findall(r"/\*([0-9a-f]+)\*/[^;]*\bBRA\b[^;]*0x([0-9a-f]+)", text)
    ]
    return {
        "spilled": int(re.search(r"STACK:(\d+)", text)[1]),
        "loop": max([(at - to) // 16 + 1 for at, to in jumps], default=0),
        "wgmma": "wgmma" in kernel.asm["ptx"],
    }


def main(capability, workload):
    target = GPUTarget("cuda", capability, 32)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, JITFunction.run

    def compile_only(self, *args, warmup, **options):
        compiled[run(self, *args, warmup=True, **options)] = options

    with mock.patch.object(JITFunction, "run", compile_only):
        workload()
    for kernel, options in compiled.items():
        report = {"name": kernel.name, "shared": kernel.metadata.shared, "warps": kernel.metadata.num_warps}
        report |= {key: value for key, value in options.items() if key.isupper()}
        print(json.dumps(report | (describe(kernel) if workload is bert_shapes else {})))


if __name__ == "__main__":
    main(int(sys.argv[1]), globals()[sys.argv[2]])
