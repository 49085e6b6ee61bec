"""The rivals at inference: transformers' BertModel, and sentence-transformers."""

import importlib
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BertTokenizer

from benchmarks.batches import CLS, MASK, SEP, padded
from benchmarks.systems.base import System, compiled, on_device, pinned
from benchmarks.systems.stock import Inputs, padded_alike
from benchmarks.timing import DEVICE, DTYPE, ON_GPU, now
from benchmarks.workloads import Workload
from fastbert.data.sampling.stream import MaskedExamples
from fastbert.errors import require

# sentence-transformers' default, and larger ones. The fastest is used.
BATCH_SIZES = (32, 128, 512) if ON_GPU else (32,)


class Forward(System):
    """A call as a server makes it: the first row's vector comes back to the host before the next call starts."""

    def __init__(self, model: Any, workload: Workload, compile_mode: str | None = None) -> None:
        super().__init__(model.to(DEVICE, DTYPE).eval(), workload)
        self.notes = {"compile_mode": compile_mode}
        self.call = compiled(model, compile_mode, dynamic=False) if compile_mode else model

    def prepare(self, examples: Sequence[MaskedExamples]) -> list[Inputs]:
        batches = padded_alike(examples, self.workload) if self.notes["compile_mode"] else map(padded, examples)
        return [pinned(batch) for batch in batches]

    @torch.inference_mode()
    def step(self, batch: Inputs) -> Tensor:
        return self.call(**on_device(batch)).last_hidden_state[:, 0].cpu()


def _numbering_tokenizer(size: int) -> BertTokenizer:
    """It reads the word `123` as the id 123."""
    special = {0: "[PAD]", CLS - 1: "[UNK]", CLS: "[CLS]", SEP: "[SEP]", MASK: "[MASK]"}
    return BertTokenizer({special.get(number, str(number)): number for number in range(size)})


class SentenceTransformers(System):
    """What `encode` does after tokenizing: batches sorted by length, mean pooling, and vectors in the texts' order."""

    def __init__(self, model: Any, workload: Workload, compile_mode: str | None = None, flatten: bool = False) -> None:
        from sentence_transformers import SentenceTransformer

        if flatten:
            require(ON_GPU, "needs a GPU")
            importlib.import_module("flash_attn")
        options = {"dtype": DTYPE, "attn_implementation": "flash_attention_2" if flatten else "sdpa"}
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            _numbering_tokenizer(model.config.vocab_size).save_pretrained(folder)
            super().__init__(SentenceTransformer(folder, device=str(DEVICE), model_kwargs=options).eval(), workload)
        self.notes = {"compile_mode": compile_mode}
        self.call = compiled(self.model, compile_mode, dynamic=True) if compile_mode else self.model

    def prepare(self, examples: Sequence[MaskedExamples]) -> list[Any]:
        def seconds(size: int) -> float:
            marks: list[float] = []
            self.run([self._batches(examples[0], size)], 2, lambda: marks.append(now()))
            return marks[1] - marks[0]

        sizes = [size for size in BATCH_SIZES if size < len(examples[0].lengths)]
        self.notes["batch_size"] = min(sizes, key=seconds) if len(sizes) > 1 else BATCH_SIZES[0]
        return list(map(partial(self._batches, size=self.notes["batch_size"]), examples))

    def _batches(self, examples: MaskedExamples, size: int) -> tuple[list[Inputs], np.ndarray]:
        rows, order = np.split(examples.input_ids, examples.lengths.cumsum()[:-1]), np.argsort(-examples.lengths)
        texts = [" ".join(map(str, rows[number][1:-1])) for number in order]
        chunks = (texts[start : start + size] for start in range(0, len(texts), size))
        # `tokenize` is the name before version 6.
        preprocess = getattr(self.model, "preprocess", None) or self.model.tokenize
        return [pinned(dict(preprocess(chunk))) for chunk in chunks], order.argsort()

    @torch.inference_mode()
    def step(self, batch: tuple[list[Inputs], np.ndarray]) -> Tensor:
        def vectors() -> Iterator[Tensor]:
            for features in batch[0]:
                torch.compiler.cudagraph_mark_step_begin()
                yield self.call(on_device(features))["sentence_embedding"].to(torch.float32, copy=True)

        return torch.cat(list(vectors())).cpu()[batch[1]]
