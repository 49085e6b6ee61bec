"""What `predict` and `embed` share: a file goes through a model a part at a time, so memory is bounded."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastbert.data.labelled.settings import FileSettings
from fastbert.data.read.source import DataSource
from fastbert.errors import require
from fastbert.train.settings import Precision

if TYPE_CHECKING:
    from torch import Tensor

    from fastbert.tasks.finetuning.examples import Examples

# Tokens in a pass. On a CPU, larger ones fall out of the cache.
PASS_TOKENS = {"cuda": 32_768, "cpu": 2048}


@dataclass(kw_only=True)
class InferenceSettings(FileSettings):
    model: str
    """A hub name or a model folder."""
    data: str
    """A table, or a .txt file of one text a line."""
    output: str
    """The file to write."""
    seq_len: int | None = None
    """The most tokens in a sequence. By default as in fine-tuning, or else the model's limit."""
    precision: Precision = "auto"
    """auto is bf16 on a GPU and fp32 on a CPU."""

    def source(self, *outputs: Path) -> DataSource:
        """The input, once it is known that the outputs can be written and harm nothing."""
        from fastbert.tasks.finetuning.results import check_output

        require(os.environ.get("WORLD_SIZE", "1") == "1", "this command runs as one process: drop the launcher")
        source = DataSource(self.data, self)
        for output in outputs:
            check_output(output, source.path, self.model)
        return source


def run_parts(
    model: Any, make: Callable[[list[Any]], "Examples"], parts: Iterable[list[Any]], source: DataSource, precision: str
) -> Iterator[tuple["Examples", "Tensor"]]:
    """The examples that `make` makes of each part's records, with their outputs in order."""
    import torch
    from tqdm import tqdm

    from fastbert.train.feed import ahead
    from fastbert.train.ranks import join_ranks

    ranks, done = join_ranks(), 0
    model.to(ranks.device, ranks.dtype(precision)).eval()
    with tqdm(unit=" rows", leave=False, delay=2, disable=None) as bar:
        for examples in ahead(make, parts):
            with torch.inference_mode():
                passes = examples.by_length(PASS_TOKENS[ranks.device.type])
                found = [examples.outputs(model, examples.batch(numbers).to(ranks.device)) for numbers in passes]
            yield examples, examples.in_order([(n, rows.cpu()) for n, rows in zip(passes, found, strict=True)])
            bar.update(len(examples.records))
            done += len(examples.records)
    source.require_examples(done)
    source.report()
