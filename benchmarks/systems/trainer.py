"""transformers' Trainer, which is how most people fine-tune."""

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.systems.base import LR, RECIPE
from benchmarks.systems.stock import Eager, Inputs
from benchmarks.timing import ON_GPU


class WithTrainer(Eager):
    def train(self, batches: Sequence[Inputs], rounds: int, after_round: Callable[[], None]) -> float:
        """Each item of the data set is a whole batch, already collated. Nothing is logged or saved."""

        class Rounds(TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                if state.global_step % len(batches) == 0:
                    after_round()

        # A local rank, which joining the ranks has set, would make it wrap the model in DDP for nothing.
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, LOCAL_RANK="-1"):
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
            return trainer.train().training_loss
