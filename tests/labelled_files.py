"""Small labelled files for every task, each with a rule that a small model can learn."""

import json
import random

WORDS = "the a cat dog bird sat ran on in mat park and cafe near red blue good bad paris anna who where is".split()  # noqa: SIM905
FILLERS = WORDS[:16]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s", "sep", *".,?![]=。北京上海在哪里我住"]


def filler(draw, most=8):
    return [draw.choice(FILLERS) + draw.choice(["", "", "s"]) for _ in range(draw.randint(1, most))]


def hiding(draw, word):
    return " ".join([*filler(draw, 3), word, *filler(draw, 3)])


def classify(draw, count):
    labels = [draw.choice(["good", "bad", "paris"]) for _ in range(count)]
    rows = (f"{hiding(draw, label)}\t{' '.join(filler(draw))}\t{label.title()}\n" for label in labels)
    return "sentence1\tsentence2\tlabel\n" + "".join(rows)


def multilabel(draw, count):
    sets = [[label for label in ("good", "bad", "paris") if draw.random() < 0.4] for _ in range(count)]
    return "text,labels\n" + "".join(f"{hiding(draw, ' '.join(labels))},{'|'.join(labels)}\n" for labels in sets)


def regress(draw, count):
    scores = [draw.choice([("bad", -1.5), ("paris", 0.25), ("good", 2)]) for _ in range(count)]
    return "text,score\n" + "".join(f"{hiding(draw, word)},{score}\n" for word, score in scores)


def tag(draw, count):
    entities = ["Anna B-PER\n", "París B-LOC\n", "北 B-LOC\n京 I-LOC\n"]
    parts = (
        [draw.choice(entities) + "".join(f"{word} O\n" for word in filler(draw, 3)) for _ in range(draw.randint(1, 3))]
        for _ in range(count)
    )
    return "\n".join(map("".join, parts))


def choice(draw, count):
    rows = ["prompt,ending0,ending1,ending2,label\n"]
    for _ in range(count):
        right = draw.randrange(3)
        endings = [hiding(draw, "good" if number == right else "bad") for number in range(3)]
        rows.append(",".join([hiding(draw, "and"), *endings, f"{right}\n"]))
    return "".join(rows)


def qa(draw, count):
    passages = []
    for number in range(count):
        question, answer = draw.choice([("who?", "Anna"), ("where?", "París"), ("在哪里?", "北京"), ("who?", "")])
        before = " ".join(filler(draw)) + " "
        answers = [{"text": answer, "answer_start": len(before)}] if answer else []
        qas = [{"id": f"q{number}", "question": question, "answers": answers, "is_impossible": not answer}]
        passages.append({"context": f"{before}{answer} {' '.join(filler(draw))}.", "qas": qas})
    return json.dumps({"version": "v2.0", "data": [{"paragraphs": passages}]})


MAKERS = {
    "classify": (classify, "tsv"),
    "multilabel": (multilabel, "csv"),
    "regress": (regress, "csv"),
    "tag": (tag, "conll"),
    "choice": (choice, "csv"),
    "qa": (qa, "json"),
}


def write(folder, task, count):
    make, suffix = MAKERS[task]
    path = folder / f"{task}{count}.{suffix}"
    path.write_text(make(random.Random(count), count), encoding="utf-8")
    return path
