"""Pre-train a tiny BERT on Python's own documentation, then let stock transformers fill in a blank."""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

from transformers import pipeline

from fastbert.cli import main
from fastbert.model.loading import quiet_transformers

FOLDER = Path("runs/demo")
SENTENCE = "This method should return [MASK] value of the object."
TRAINING = "--recipe fast --model tiny --steps 500 --seq_len 32 --batch_size 32 --eval_every 250 --zero 2"


def fastbert(command: str) -> None:
    print(f"\n$ fastbert {command}", flush=True)
    main(command.split())


def demo() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    documents = [json.dumps({"text": " ".join(topic.split())}) for topic in sorted(set(topics.values()))]
    (FOLDER / "text.jsonl").write_text("\n".join(documents))
    fastbert(f"prepare {FOLDER}/text.jsonl --output {FOLDER}/corpus --vocab_size 2000")
    fastbert(f"pretrain --data {FOLDER}/corpus --output {FOLDER}/run {TRAINING}")
    with quiet_transformers():
        fill = pipeline("fill-mask", model=f"{FOLDER}/run/model", top_k=3)
    guesses = [f"{guess['token_str']} ({guess['score']:.0%})" for guess in fill(SENTENCE)]
    print(f"\n{SENTENCE}\n  {', '.join(guesses)}")


if __name__ == "__main__":
    demo()
