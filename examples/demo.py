"""Pre-train a tiny BERT on Python's own documentation, then let stock transformers fill in a blank."""

import shutil
from pathlib import Path
from pydoc_data.topics import topics

from transformers import pipeline

from fastbert.cli import main
from fastbert.model.loading import quiet_transformers

FOLDER = Path("runs/demo")
SENTENCES = ["This method should return [MASK] value of the object.", "Otherwise, an exception is [MASK]."]
TRAINING = "--model tiny --steps 1500 --seq_len 32 --batch_size 32 --lr 2e-3 --dropout 0 --eval_every 500"


def fastbert(command: str) -> None:
    print(f"\n$ fastbert {command}", flush=True)
    main(command.split())


def demo() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    # One topic is one document, and a blank line comes between documents.
    documents = sorted({" ".join(topic.split()) for topic in topics.values()})
    (FOLDER / "text.txt").write_text("\n\n".join(documents), encoding="utf-8")
    fastbert(f"prepare {FOLDER}/text.txt --output {FOLDER}/corpus --vocab_size 2000")
    fastbert(f"pretrain --data {FOLDER}/corpus --output {FOLDER}/run {TRAINING}")
    with quiet_transformers():
        fill = pipeline("fill-mask", model=f"{FOLDER}/run/model", top_k=3)
    for sentence in SENTENCES:
        print(
            f"\n{sentence}\n  " + ", ".join(f"{guess['token_str']} ({guess['score']:.0%})" for guess in fill(sentence))
        )


if __name__ == "__main__":
    demo()
