"""From raw text to a served model: pre-train, fine-tune, export to ONNX, and answer with ONNX Runtime alone.

The text is Python's own documentation, and the task is to tell which of its chapters a sentence is from.
It needs `pip install '.[onnx]'`.
"""

import json
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForSequenceClassification

import fastbert

CHAPTERS = ["debugger", "string-methods", "formatstrings"]
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
SEQ_LEN = 32


def train(folder: Path, steps: int) -> Path:
    texts = [" ".join(text.split()) for text in sorted(set(topics.values()))]
    (folder / "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    fastbert.prepare(folder / "text.jsonl", output=folder / "corpus", vocab_size=2000)
    both = {"steps": steps, "seq_len": SEQ_LEN, "batch_size": 32, "lr": 1e-3}
    fastbert.pretrain(data=folder / "corpus", output=folder / "pretrained", model="tiny", eval_count=256, **both)
    rows = [{"text": text, "label": name} for name in CHAPTERS for text in " ".join(topics[name].split()).split(". ")]
    print(
        fastbert.finetune(
            task="classify", model=folder / "pretrained/model", train=rows, output=folder / "tuned", **both
        )
    )
    return folder / "tuned/best"


def export(model_folder: Path, served: Path) -> None:
    """The folder is stock transformers, so torch's exporter needs nothing of fastbert's."""
    model = AutoModelForSequenceClassification.from_pretrained(model_folder, use_kernels=False).eval()
    example = {name: torch.ones(2, 8, dtype=torch.long) for name in INPUTS}
    free = {name: {0: "batch", 1: "length"} for name in INPUTS}
    served.mkdir()
    torch.onnx.export(
        model, (), served / "model.onnx", kwargs=example, dynamic_shapes=free, output_names=["logits"], verbose=False
    )
    for name in ("tokenizer.json", "config.json"):
        shutil.copy(model_folder / name, served)


class Classifier:
    """All that a server needs, with no torch."""

    def __init__(self, served: Path) -> None:
        self.session = onnxruntime.InferenceSession(served / "model.onnx")
        self.labels = json.loads((served / "config.json").read_text())["id2label"]
        self.tokenizer = Tokenizer.from_file(str(served / "tokenizer.json"))
        self.tokenizer.enable_truncation(SEQ_LEN)
        self.tokenizer.enable_padding()

    def __call__(self, texts: list[str]) -> list[tuple[str, float]]:
        encoded = [(row.ids, row.attention_mask, row.type_ids) for row in self.tokenizer.encode_batch(texts)]
        (logits,) = self.session.run(None, dict(zip(INPUTS, np.array(encoded).swapaxes(0, 1), strict=True)))
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return [(self.labels[str(row.argmax())], float(row.max() / row.sum())) for row in odds]


def main(folder: Path, steps: int = 300) -> Classifier:
    folder.mkdir(parents=True)
    export(train(folder, steps), folder / "served")
    return Classifier(folder / "served")


if __name__ == "__main__":
    if (folder := Path("runs/serve")).exists():
        sys.exit(f"{folder} exists: remove it to start again")
    texts = ["Set a breakpoint and continue execution.", "Return a copy of the string in lowercase."]
    for text, (label, score) in zip(texts, main(folder)(texts), strict=True):
        print(f"{text}\n  {label} ({score:.0%})")
