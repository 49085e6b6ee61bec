import json
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

from fastbert.commands.inference import InferenceSettings, run_parts
from fastbert.errors import require
from fastbert.files import write_whole

LAYERS_HELP = "Layers whose vectors are joined side by side: 0 is the embeddings, 1 the first and -1 the last."


@dataclass(kw_only=True)
class Settings(InferenceSettings):
    """Write a BERT's vectors for the rows of a file, as a float32 .npy array."""

    pooling: Literal["mean", "cls", "tokens"] = "mean"
    """A text's vector is the mean of its tokens', or that of [CLS]. `tokens` keeps every token's."""
    layers: list[int] = field(default_factory=lambda: [-1], metadata={"help": LAYERS_HELP})
    normalize: bool = False
    """Scale each vector to length 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.output.endswith(".npy"), f"--output {self.output} must end in .npy")

    def depths(self, layers: int) -> list[int]:
        beyond = [layer for layer in self.layers if not -layers - 1 <= layer <= layers]
        require(not beyond, f"--layers {' '.join(map(str, beyond))}: --model {self.model} has {layers} layers")
        return [layer % (layers + 1) for layer in self.layers]


def _blocks(found: Iterator[tuple[Any, Any]], normalize: bool, index: IO[bytes] | None) -> Iterator[Any]:
    """Each part's vectors. `index` gets a line for each text, with its tokens and their rows."""
    from torch.nn import functional

    from fastbert.tasks.finetuning.results import json_line

    end = 0
    for examples, vectors in found:
        if index:
            for tokens in examples.tokens():
                start, end = end, end + len(tokens)
                index.write(json_line({"start": start, "end": end, "tokens": tokens}))
        yield (functional.normalize(vectors) if normalize else vectors).numpy()


def run(settings: Settings) -> None:
    output, by_token = Path(settings.output).expanduser(), settings.pooling == "tokens"
    index_path = output.with_suffix(".tokens.jsonl")
    source = settings.source(output, *[index_path] * by_token)

    from fastbert.model.loading import load_model
    from fastbert.tasks.finetuning.embed import Embed
    from fastbert.tasks.finetuning.inputs import chunks
    from fastbert.tasks.finetuning.results import write_vectors
    from fastbert.tasks.finetuning.setup import saved_setup

    setup = saved_setup(settings.model, settings.seq_len)
    depths = settings.depths(setup.config.num_hidden_layers)
    model, _ = load_model(Embed.model_class, settings.model, setup.config, add_pooling_layer=False)
    make = partial(Embed, source=source, setup=setup, pooling=settings.pooling, depths=depths)
    found = run_parts(model, make, chunks(Embed.read(source), 64 if by_token else 2048), source, settings.precision)
    with write_whole(output) as stream, write_whole(index_path) if by_token else nullcontext() as index:
        rows, width = write_vectors(stream, _blocks(found, settings.normalize, index))
    print(json.dumps({"rows": rows, "width": width}))
