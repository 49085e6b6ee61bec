"""A saved model's README.md, as the hub shows it. It holds no row of the data and no path."""

import json
from typing import Any

from huggingface_hub import ModelCardData

from fastbert.files import user_path

NAME = "README.md"
PATHS = {"model", "data", "train", "dev", "output", "optimizer_from", "deepspeed_config"}
PIPELINES = {
    "pretrain": "fill-mask",
    "tag": "token-classification",
    "qa": "question-answering",
    "choice": "multiple-choice",
}


def _literal(value: Any) -> str:
    """No line of JSON can close the fence, so a user's labels stay text."""
    return f"```json\n{json.dumps(value, indent=1, ensure_ascii=False)}\n```"


class Card:
    def __init__(self, settings: dict[str, Any], steps: int, from_scratch: bool) -> None:
        self.settings, self.steps, self.task = settings, steps, settings.get("task", "pretrain")
        on_hub = not (from_scratch or user_path(settings["model"]).exists())
        self.base = f"`{settings['model']}`" if on_hub else "none" if from_scratch else "one from a local folder"
        self.header = ModelCardData(
            base_model=settings["model"] if on_hub else None,
            library_name="transformers",
            pipeline_tag=PIPELINES.get(self.task, "text-classification"),
            tags=["fastbert"],
        )

    def text(self, config: Any, step: int, scores: dict[str, float]) -> bytes:
        work = "pre-trained" if self.task == "pretrain" else f"fine-tuned for `{self.task}`"
        parts = [
            f"---\n{self.header.to_yaml()}\n---",
            f"# A `{config.model_type}` model, {work} with fastbert",
            f"It has {config.num_hidden_layers} layers of width {config.hidden_size}. Its base model is {self.base}. "
            f"These are the weights after step {step} of {self.steps}.",
        ]
        if self.task in ("classify", "multilabel", "tag"):
            parts += ["## Labels", _literal([config.id2label[number] for number in range(config.num_labels)])]
        if scores:
            data = "the dev data" if self.settings.get("dev") else "the part of the data that was held out"
            rows = "".join(f"\n| `{name}` | {value:.4f} |" for name, value in scores.items())
            parts += ["## Scores", f"On {data}.", f"| Metric | Score |\n|---|---|{rows}"]
        shown = {name: value for name, value in self.settings.items() if name not in PATHS and value not in (None, [])}
        return "\n\n".join([*parts, "## Settings", f"{_literal(shown)}\n"]).encode(errors="backslashreplace")
