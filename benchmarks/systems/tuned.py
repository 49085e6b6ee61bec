"""The best that PyTorch alone gives: compiled, unpadded, one QKV matmul, and the head on masked rows only.

Weights are cast inside the graph, so that the residual stream is in bf16 too, which autocast would keep in fp32.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.systems.attention import KERNELS, by_sequence
from benchmarks.systems.base import compiled
from benchmarks.systems.stock import Eager, Inputs
from benchmarks.timing import DEVICE, DTYPE, ON_GPU, phase_seconds
from benchmarks.workloads import Workload
from fastbert.data.sampling.stream import MaskedExamples
from fastbert.model.families import dropout_rate
from fastbert.tasks.pretraining import to_batch

VOCABULARY_MULTIPLE = 64
FIXED_SIZE = ("cu_seqlens", "targets")


def linear(module: Any, x: Tensor) -> Tensor:
    return F.linear(x, module.weight.to(DTYPE), module.bias.to(DTYPE))


def norm(module: Any, x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], module.weight.to(x.dtype), module.bias.to(x.dtype), module.eps)


def add_norm(output: Any, inner: Tensor, x: Tensor) -> Tensor:
    return norm(output.LayerNorm, output.dropout(linear(output.dense, inner)) + x)


def embed(embeddings: Any, inputs: Inputs) -> Tensor:
    x = embeddings.word_embeddings(inputs["input_ids"]) + embeddings.position_embeddings(inputs["position_ids"])
    x = x + embeddings.token_type_embeddings(inputs["token_type_ids"])
    return embeddings.dropout(norm(embeddings.LayerNorm, x)).to(DTYPE)


def encode_layer(
    layer: Any, x: Tensor, attend: Callable[..., Tensor], cu_seqlens: Tensor | None, longest: int
) -> Tensor:
    attention = layer.attention.self
    parts = (attention.query, attention.key, attention.value)
    weight, bias = torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
    qkv = F.linear(x, weight.to(DTYPE), bias.to(DTYPE)).unflatten(1, (3, attention.num_attention_heads, -1))
    attended = attend(*qkv.unbind(1), cu_seqlens, longest, dropout_rate(attention.dropout))
    x = add_norm(layer.attention.output, attended.flatten(1), x)
    return add_norm(layer.output, F.gelu(linear(layer.intermediate.dense, x)), x)


def heads_loss(model: Any, x: Tensor, inputs: Inputs) -> Tensor:
    pooled = linear(model.bert.pooler.dense, x[inputs["cu_seqlens"][:-1]]).tanh()
    if "masked_rows" not in inputs:
        return F.cross_entropy(linear(model.classifier, model.dropout(pooled)).float(), inputs["targets"])
    transform, decoder = model.cls.predictions.transform, model.cls.predictions.decoder
    masked = norm(transform.LayerNorm, F.gelu(linear(transform.dense, x[inputs["masked_rows"]])))
    extra = -decoder.out_features % VOCABULARY_MULTIPLE
    weight, bias = F.pad(decoder.weight, (0, 0, 0, extra)), F.pad(decoder.bias, (0, extra), value=-1e4)
    mlm_loss = F.cross_entropy(F.linear(masked, weight.to(DTYPE), bias.to(DTYPE)).float(), inputs["mlm_labels"])
    return mlm_loss + F.cross_entropy(linear(model.cls.seq_relationship, pooled).float(), inputs["targets"])


def fastest_attention(workload: Workload, heads: int) -> str:
    """cuDNN's ragged form cannot be compiled, so it is used only when asked for."""
    if workload.ragged:
        return "flash"
    shape = (workload.sequences * workload.longest, 3, heads, 64)
    qkv, seconds = torch.randn(shape, dtype=DTYPE, device=DEVICE, requires_grad=True), {}
    for name, kernel in KERNELS.items():

        def phases(kernel: Any = kernel) -> Iterator[object]:
            out = kernel(*qkv.unbind(1), None, workload.longest, 0.1)
            yield torch.autograd.grad(out, qkv, out.detach())

        with contextlib.suppress(RuntimeError):
            seconds[name] = phase_seconds(phases)
    return min(seconds, key=seconds.__getitem__, default="flash")


class Tuned(Eager):
    def __init__(self, model: Any, workload: Workload, compile_mode: str, attention: str | None = None) -> None:
        super().__init__(model, workload)
        if not attention:
            attention = fastest_attention(workload, model.config.num_attention_heads) if ON_GPU else "by sequence"
        self.attend = KERNELS.get(attention, by_sequence)
        self.notes = {"compile_mode": compile_mode, "attention": attention}
        self.stages: list[Any] = [embed, encode_layer, heads_loss]
        self.shapes_vary = False
        if compile_mode == "default":
            # All layers share one graph, which compiles in a fraction of the time.
            self.stages = [compiled(stage, compile_mode) for stage in self.stages]
        else:
            self.forward = compiled(self.forward, compile_mode)  # type: ignore[method-assign]

    def collate(self, examples: Sequence[MaskedExamples]) -> list[Inputs]:
        self.shapes_vary = len({len(batch.input_ids) for batch in examples}) > 1
        return [self._pack(batch) for batch in examples]

    def _pack(self, examples: MaskedExamples) -> Inputs:
        batch = to_batch(examples)
        inputs = {name: getattr(batch, name) for name in ("input_ids", "position_ids", "token_type_ids", "targets")}
        if len(examples.labels):
            inputs |= {"masked_rows": torch.from_numpy(examples.label_rows), "mlm_labels": batch.token_labels}
        return inputs | {"cu_seqlens": batch.cu_seqlens.int()}

    def forward(self, inputs: Inputs) -> Tensor:
        embed, encode_layer, heads_loss = self.stages
        x, cu_seqlens = (
            embed(self.model.bert.embeddings, inputs),
            inputs["cu_seqlens"] if self.workload.ragged else None,
        )
        longest = self.workload.longest if self.workload.ragged else len(x) // len(inputs["targets"])
        for layer in self.model.bert.encoder.layer:
            x = encode_layer(layer, x, self.attend, cu_seqlens, longest)
        return heads_loss(self.model, x, inputs)

    def loss(self, inputs: Inputs) -> Tensor:
        for name, vector in inputs.items():
            if self.shapes_vary and name not in FIXED_SIZE:
                torch._dynamo.maybe_mark_dynamic(vector, 0)
        return self.forward(inputs)
