"""Each kernel beside its reference, forward and backward, with dropout on. A check returns both of their errors."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from torch import Tensor

import fastbert_kernels as ops
from fastbert_kernels import dropout
from fastbert_kernels.blocks import reference as blocks_reference
from fastbert_kernels.cross_entropy import reference as cross_entropy_reference
from fastbert_kernels.embedding import reference as embedding_reference
from fastbert_kernels.layer_norm import reference as layer_norm_reference
from fastbert_kernels.optimizer.op import optimizer_step
from fastbert_kernels.optimizer.shard import Hyper, Piece, Shard
from fastbert_kernels.varlen_attention import reference as attention_reference

RATE, SEED, HEAD_SIZE = 0.1, 7, 64
# One length takes attention's short backward and the other its long one.
LENGTHS = (19, 131)
TOKENS = sum(LENGTHS)
Errors = list[tuple[float, float]]


def relative_error(found: Tensor, truth: Tensor) -> float:
    return ((found.double() - truth.double()).norm() / truth.double().norm()).item()


def as_exact_as_pytorch(errors: Errors) -> bool:
    """The floor covers results, such as a scalar loss, that PyTorch happens to round well."""
    return all(ours <= max(3 * theirs, 1e-5) for ours, theirs in errors)


@dataclass
class KernelChecks:
    device: torch.device
    dtype: torch.dtype
    width: int

    def all(self) -> dict[str, Callable[[], Errors]]:
        return {
            "attention": self.attention,
            "layer norm": self.layer_norm,
            "feed-forward": self.feed_forward,
            "masked-LM softmax": self.softmax,
            "embedding": self.embedding,
            "AdamW": partial(self.optimizer, lamb=False),
            "LAMB": partial(self.optimizer, lamb=True),
        }

    def attention(self) -> Errors:
        heads, bounds = self.width // HEAD_SIZE, torch.tensor([0, *LENGTHS], device=self.device).cumsum(0)
        keep = torch.stack([self._mask(max(LENGTHS), head) for head in range(heads)])
        return self._compare(
            lambda op, qkv: op(qkv, bounds, max(LENGTHS), RATE),
            (ops.attention, partial(attention_reference.attention, keep=keep)),
            [(TOKENS, 3, heads, HEAD_SIZE)],
        )

    def layer_norm(self) -> Errors:
        return self._compare(
            lambda op, *x: op(*x[:4], x_bias=x[4], dropout_p=RATE),
            (ops.add_layer_norm, partial(layer_norm_reference.add_layer_norm, keep=self._mask(self.width))),
            [(TOKENS, self.width)] * 2 + [(self.width,)] * 3,
        )

    def feed_forward(self) -> Errors:
        width, wide = self.width, 4 * self.width
        return self._compare(
            lambda op, x, *weights: op(x, ops.BlockWeights(*weights), dropout_p=RATE),
            (ops.feed_forward_block, partial(blocks_reference.feed_forward_block, keep=self._mask(width))),
            [(TOKENS, width), (wide, width), (wide,), (width, wide), *[(width,)] * 3],
        )

    def softmax(self) -> Errors:
        vocabulary = 5 * self.width + 2
        labels = self._ids(vocabulary)
        return self._compare(
            lambda op, *x: op(*x, labels, reduction="none"),
            (ops.linear_cross_entropy, cross_entropy_reference.linear_cross_entropy),
            [(TOKENS, self.width), (vocabulary, self.width), (vocabulary,)],
        )

    def embedding(self) -> Errors:
        sizes = (30, 9, 2)
        ids = [self._ids(size) for size in sizes]
        return self._compare(
            lambda op, *x: op(ids, x[:3], *x[3:], dropout_p=RATE),
            (ops.embed_layer_norm, partial(embedding_reference.embed_layer_norm, keep=self._mask(self.width))),
            [(size, self.width) for size in sizes] + [(self.width,)] * 2,
        )

    def optimizer(self, lamb: bool) -> Errors:
        """The change that one step makes to the master weights, with the fp32 reference taken as exact."""
        master, grad = torch.randn(2, 64 * self.width, device=self.device).to(self.dtype)

        def change(backend: str) -> Tensor:
            state = [
                master.to(torch.float32, copy=True),
                *(torch.zeros(len(master), device=self.device) for _ in range(2)),
            ]
            shard = Shard(state[0], state[1], state[2], master.clone(), [Piece(0, len(master), 0, True)])
            updates, hyper = torch.zeros((), dtype=torch.float64, device=self.device), Hyper(0.1, 0.9, 0.99, 1e-6, 0.1)
            with mock.patch.dict(os.environ, FASTBERT_BACKEND=backend):
                optimizer_step([shard], [grad], updates, hyper, max_norm=1.0, lamb_tensors=int(lamb))
            return shard.master - master

        return [(relative_error(change("triton"), change("torch")), 0.0)]

    def _ids(self, size: int) -> Tensor:
        return torch.randint(size, (TOKENS,), device=self.device)

    def _mask(self, columns: int, head: int | None = None) -> Tensor:
        """What the first op after seeding will draw."""
        torch.manual_seed(SEED)
        seed = dropout.draw_seed(self.device, RATE)
        assert seed is not None
        return dropout.kernel_mask(seed, RATE, range(TOKENS), columns, head)

    def _compare(
        self, call: Callable[..., Tensor], pair: Sequence[Callable[..., Tensor]], shapes: Sequence[tuple[int, ...]]
    ) -> Errors:
        """Errors against float64, in the output and in each gradient."""
        inputs = [(torch.randn(shape, device=self.device) / 2).to(self.dtype) for shape in shapes]

        def run(op: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
            leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
            torch.manual_seed(SEED)
            out = call(op, *leaves)
            grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(self.dtype).to(out)
            return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

        kernel, reference = pair
        results = zip(run(kernel, self.dtype), run(reference, self.dtype), run(reference, torch.float64), strict=True)
        return [(relative_error(ours, truth), relative_error(theirs, truth)) for ours, theirs, truth in results]
