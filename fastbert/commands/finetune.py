import json
from dataclasses import dataclass
from typing import Literal

from fastbert.data.labelled.settings import LabelSettings
from fastbert.train.settings import TrainSettings


@dataclass(kw_only=True)
class Settings(LabelSettings, TrainSettings):
    """Fine-tune a BERT on a labelled file. Prints its scores on the dev file."""

    task: Literal["classify", "regress"]
    model: str
    train: str
    dev: str
    epochs: int = 3
    seq_len: int = 128
    batch_size: int = 32
    lr: float = 2e-5


def run(settings: Settings) -> None:
    import torch

    from fastbert.tasks.finetuning import setup as s
    from fastbert.train.loop import Job, train
    from fastbert.train.ranks import join_ranks

    task = s.TASKS[settings.task]
    sources = [s.Source(name, settings) for name in (settings.train, settings.dev)]
    records = [list(task.read(source)) for source in sources]
    config = s.load_config(settings.model, **task.head_settings(records[0], sources[0]))
    tokenizer = s.load_tokenizer(settings.model)
    splitter = s.Splitter(tokenizer, settings.seq_len)
    training = task(records[0], sources[0], config, splitter, settings.seed)
    dev = task(records[1], sources[1], config, splitter)
    for source in sources:
        source.report()
    torch.manual_seed(settings.seed)
    model, _ = s.load_model(task.model_class, settings.model, config)
    tokenizer.model_max_length = settings.seq_len
    steps = settings.epochs * training.steps_in_epoch(settings.batch_size)
    print(json.dumps(train(Job(model, tokenizer, training, dev, steps, settings.seq_len, {}), settings, join_ranks())))
