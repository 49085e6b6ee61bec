"""transformers' BERT in training: as shipped, under torch.compile, without padding, and in Trainer."""

import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, DataCollatorWithFlattening

from benchmarks.batches import padded
from benchmarks.parts import environment
from benchmarks.systems import attention
from benchmarks.systems.base import LR, RECIPE, System, autocast, compiled, fused_adamw, on_device, pinned
from benchmarks.timing import DEVICE, ON_GPU
from benchmarks.workloads import Workload
from fastbert.data.sampling.stream import MaskedExamples
from fastbert.model.batch import IGNORED

Inputs = dict[str, Any]


def padded_alike(examples: Sequence[MaskedExamples], workload: Workload) -> list[Inputs]:
    """One length for all batches: static shapes compile to faster code, and to one CUDA graph."""
    longest = max(int(batch.lengths.max()) for batch in examples)
    return [padded(batch, longest + -longest % 8 if ON_GPU and workload.ragged else longest) for batch in examples]


class Eager(System):
    def __init__(self, model: Any, workload: Workload) -> None:
        super().__init__(model.to(DEVICE).train(), workload)
        self.parameters = list(model.parameters())
        self.optimizer = fused_adamw(self.parameters)

    def prepare(self, examples: Sequence[MaskedExamples]) -> list[Inputs]:
        return [pinned(batch) for batch in self.collate(examples)]

    def collate(self, examples: Sequence[MaskedExamples]) -> list[Inputs]:
        return [padded(batch) for batch in examples]

    def forward(self, inputs: Inputs) -> Tensor:
        return self.model(**inputs).loss

    def loss(self, inputs: Inputs) -> Tensor:
        with autocast():
            return self.forward(inputs)

    def step(self, batch: Inputs) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        loss = self.loss(on_device(batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, RECIPE.max_grad_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def first_moments(self) -> dict[str, Tensor]:
        state = self.optimizer.state
        return {name: state[p].get("exp_avg", torch.zeros(())).cpu() for name, p in self.model.named_parameters()}


class Compiled(Eager):
    """The graph returns the loss alone, so that the compiler is free to fuse the logits away."""

    def __init__(self, model: Any, workload: Workload, compile_mode: str) -> None:
        super().__init__(model, workload)
        self.forward = compiled(self.forward, compile_mode, dynamic=False)  # type: ignore[method-assign]
        self.notes = {"compile_mode": compile_mode}

    def collate(self, examples: Sequence[MaskedExamples]) -> list[Inputs]:
        return padded_alike(examples, self.workload)


def _flattened_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **call: Any) -> tuple[Tensor, None]:
    attend = attention.flash if ON_GPU else attention.by_sequence
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return attend(q, k, v, call["cu_seq_lens_q"], call["max_length_q"], call["dropout"])[None], None


class PaddingFree(Eager):
    """transformers' own way round padding: DataCollatorWithFlattening, and FlashAttention-2.

    Without the flash-attn package it gets PyTorch's copy of that kernel, through AttentionInterface.
    """

    def __init__(self, model: Any, workload: Workload) -> None:
        super().__init__(model, workload)
        AttentionInterface.register("flattened", _flattened_attention)
        installed = ON_GPU and importlib.util.find_spec("flash_attn")
        model.set_attn_implementation("flash_attention_2" if installed else "flattened")
        self.notes["attention"] = "flash-attn" if installed else "flash" if ON_GPU else "by sequence"

    def collate(self, examples: Sequence[MaskedExamples]) -> list[Inputs]:
        return [self._flatten(batch) for batch in examples]

    def _flatten(self, examples: MaskedExamples) -> Inputs:
        rows = [{"input_ids": row} for row in np.split(examples.input_ids, examples.lengths.cumsum()[:-1])]
        inputs = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows, "pt")
        # The collator knows neither segments nor masked labels.
        inputs["labels"].fill_(IGNORED)[0, examples.label_rows] = torch.as_tensor(examples.labels)
        segments, targets = torch.as_tensor(examples.token_type_ids), torch.as_tensor(examples.next_sentence_label)
        return inputs | {"token_type_ids": segments[None], "targets": targets}

    def forward(self, inputs: Inputs) -> Tensor:
        """The stock heads would pool the first sequence alone, so they are called on each one's first row."""
        model, labels, targets = self.model, inputs.pop("labels"), inputs.pop("targets")
        hidden = model.bert(**inputs).last_hidden_state[0]
        pooled = model.bert.pooler(hidden[inputs["cu_seq_lens_q"][:-1], None])
        if self.workload.job == "finetune":
            return F.cross_entropy(model.classifier(model.dropout(pooled)), targets)
        words, pairs = model.cls(hidden, pooled)
        return F.cross_entropy(words, labels[0]) + F.cross_entropy(pairs, targets)


class WithTrainer(Eager):
    """transformers' Trainer, which is how most people fine-tune."""

    def run(self, batches: Sequence[Inputs], rounds: int, after_round: Callable[[], None] = lambda: None) -> Tensor:
        """Each item of the data set is a whole batch, already collated. Nothing is logged or saved."""
        from transformers import Trainer, TrainerCallback, TrainingArguments

        class Rounds(TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                if state.global_step % len(batches) == 0:
                    after_round()

        # A local rank, which joining the ranks has set, would make it wrap the model in DDP for nothing.
        with tempfile.TemporaryDirectory() as folder, environment(LOCAL_RANK="-1"):
            arguments = TrainingArguments(
                folder,
                per_device_train_batch_size=1,
                max_steps=rounds * len(batches),
                train_sampling_strategy="sequential",
                bf16=ON_GPU,
                learning_rate=LR,
                lr_scheduler_type="constant",
                max_grad_norm=RECIPE.max_grad_norm,
                remove_unused_columns=False,
                dataloader_pin_memory=False,
                disable_tqdm=True,
                save_strategy="no",
                logging_strategy="no",
                # This would wait for the device at every step.
                logging_nan_inf_filter=False,
                report_to="none",
            )
            # On a host with several GPUs it would otherwise spread the batch over all of them.
            arguments._n_gpu = min(arguments.n_gpu, 1)
            data: Any = list(batches) * rounds
            trainer = Trainer(
                self.model,
                arguments,
                lambda items: items[0],
                data,
                callbacks=[Rounds()],
                optimizers=(self.optimizer, None),
            )
            return torch.tensor(trainer.train().training_loss)
