"""The rivals in benchmarks/RESULTS.md: `fastbert finetune`, `predict` and `embed`, written with transformers alone.

    python -m benchmarks.finetune_baseline loop|trainer FLAGS OF finetune
    python -m benchmarks.finetune_baseline pipeline|sentence-transformers FLAGS OF predict OR embed

Only the reading of files and the measures are fastbert's, so that both sides are given and judged on the same rows.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers as hf

from fastbert.cli import parse
from fastbert.commands import embed, finetune, predict
from fastbert.model.loading import load_config, model_class
from fastbert.tables.labelled.source import TaskSource
from fastbert.tasks import metrics
from fastbert.tasks.setup import OBJECTIVES

Features = list[dict[str, Any]]


def text_features(records: list[Any], tokenizer: Any, settings: Any, labels: dict[str, int]) -> Features:
    columns = [list(column) for column in zip(*(record.texts for record in records), strict=True)]
    if settings.task == "choice":
        columns = [[r.texts[0] for r in records for _ in r.texts[1:]], [text for r in records for text in r.texts[1:]]]
    encoded = tokenizer(*columns, truncation=True, max_length=settings.seq_len)
    size = len(columns[0]) // len(records)
    targets: dict[str, Any] = {"classify": labels.get, "regress": float, "choice": int}
    target = targets.get(settings.task, lambda own: [float(label in own) for label in labels])
    rows = [slice(n * size, (n + 1) * size) if settings.task == "choice" else n for n in range(len(records))]
    return [
        {name: values[row] for name, values in encoded.items()} | {"labels": target(record.label)}
        for row, record in zip(rows, records, strict=True)
    ]


def tag_features(records: list[Any], tokenizer: Any, settings: Any, labels: dict[str, int]) -> Features:
    words = [record.words for record in records]
    encoded, features = tokenizer(words, is_split_into_words=True, truncation=True, max_length=settings.seq_len), []
    for number, record in enumerate(records):
        owners = encoded.word_ids(number)
        firsts = [None if word == before else word for before, word in zip([None, *owners], owners, strict=False)]
        tags = [-100 if word is None else labels[record.tags[word]] for word in firsts]
        features.append({name: values[number] for name, values in encoded.items()} | {"labels": tags, "_": firsts})
    return features


def question_features(records: list[Any], tokenizer: Any, settings: Any, labels: dict[str, int]) -> Features:
    # transformers' stride is the overlap, and fastbert's is the step. A question takes about 32 tokens.
    windows = {"max_length": settings.seq_len, "stride": max(settings.seq_len - 32 - settings.stride, 0)}
    texts = [record.question for record in records], [record.passage for record in records]
    encoded = tokenizer(*texts, truncation="only_second", return_overflowing_tokens=True, **windows)
    features = []
    for window, number in enumerate(encoded.pop("overflow_to_sample_mapping")):
        encoding, span = encoded.encodings[window], records[number].span or (0, 0)
        places = zip(encoding.offsets, encoding.sequence_ids, strict=True)
        passage = {position: offsets for position, (offsets, part) in enumerate(places) if part == 1}
        inside = [position for position, (start, end) in passage.items() if start < span[1] and end > span[0]]
        whole = inside and passage[inside[0]][0] <= span[0] and passage[inside[-1]][1] >= span[1]
        gold = {"start_positions": inside[0] if whole else 0, "end_positions": inside[-1] if whole else 0}
        features.append({name: values[window] for name, values in encoded.items()} | gold | {"_": (number, passage)})
    return features


def question_scores(records: list[Any], features: Features, logits: list[Any], training: Features, nulls: bool) -> Any:
    longest = max(30, *(feature["end_positions"] - feature["start_positions"] + 1 for feature in training))
    spans, nones = [(-np.inf, "")] * len(records), [np.inf] * len(records)
    for feature, (starts, ends) in zip(features, logits, strict=True):
        number, passage = feature["_"]
        nones[number] = min(nones[number], starts[0] + ends[0])
        firsts, lasts = (sorted(passage, key=side.__getitem__)[-20:] for side in (starts, ends))
        for first, last in ((a, b) for a in firsts for b in lasts if 0 <= b - a < longest):
            text = records[number].passage[passage[first][0] : passage[last][1]]
            spans[number] = max(spans[number], (starts[first] + ends[last], text))
    answers = ["" if nulls and none > score else text for (score, text), none in zip(spans, nones, strict=True)]
    scores = [metrics.answer_scores(a, r.answers, r.question) for a, r in zip(answers, records, strict=True)]
    return dict(zip(("exact_match", "f1"), np.mean(scores, 0).tolist(), strict=True))


def label_scores(task: str, records: list[Any], features: Features, logits: list[Any], names: list[str]) -> Any:
    if task == "tag":
        found = [["O"] * len(record.words) for record in records]
        for tags, feature, rows in zip(found, features, logits, strict=True):
            for word, row in zip(feature["_"], rows, strict=False):
                if word is not None:
                    tags[word] = names[row.argmax()]
        return metrics.TagScheme(names).scores([record.tags for record in records], found)
    gold, outputs = np.array([feature["labels"] for feature in features]), np.array(logits)
    if task == "multilabel":
        return metrics.label_set_scores(gold > 0, outputs > 0)
    if task == "regress":
        return metrics.correlations(gold, outputs[:, 0])
    return metrics.class_scores(gold, outputs.argmax(1), outputs.shape[1])


def plain_loop(model: Any, features: Features, collate: Callable[[Features], Any], settings: Any) -> None:
    loader: Any = torch.utils.data.DataLoader(features, settings.batch_size, shuffle=True, collate_fn=collate)  # type: ignore[arg-type]
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    optimizer, steps = torch.optim.AdamW(groups, settings.lr, eps=1e-6, fused=True), settings.epochs * len(loader)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    for batch in (batch for _ in range(settings.epochs) for batch in loader):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def with_trainer(model: Any, features: Features, collate: Callable[[Features], Any], settings: Any) -> None:
    options = {"learning_rate": settings.lr, "warmup_steps": 0.1, "weight_decay": 0.01, "adam_epsilon": 1e-6}
    options |= {"per_device_train_batch_size": settings.batch_size, "num_train_epochs": settings.epochs}
    arguments = hf.TrainingArguments(settings.output, seed=settings.seed, use_cpu=True, report_to="none", **options)
    hf.Trainer(model, arguments, collate, features).train()  # type: ignore[arg-type]
    model.save_pretrained(f"{settings.output}/model")


def fine_tune(settings: Any, train: Callable[..., None]) -> dict[str, float]:
    task, sources = OBJECTIVES[settings.task], [TaskSource(data, settings) for data in (settings.train, settings.dev)]
    records, dev_records = (list(task.read(source)) for source in sources)
    records = [record for record in records if settings.task != "qa" or record.span or not record.answers]
    head, tokenizer = task.head_settings(records, sources[0]), hf.AutoTokenizer.from_pretrained(settings.model)
    make = {"tag": tag_features, "qa": question_features}.get(settings.task, text_features)
    training, dev = (make(part, tokenizer, settings, head["label2id"]) for part in (records, dev_records))
    collators = {"tag": hf.DataCollatorForTokenClassification, "choice": hf.DataCollatorForMultipleChoice}
    pad = collators.get(settings.task, hf.DataCollatorWithPadding)(tokenizer)

    def collate(features: Features) -> Any:
        return pad([{name: value for name, value in feature.items() if name != "_"} for feature in features])

    torch.manual_seed(settings.seed)
    model = model_class(load_config(settings.model), task.head).from_pretrained(settings.model, **head)
    train(model, training, collate, settings)
    model.eval()
    logits: list[Any] = []
    with torch.inference_mode():
        for start in range(0, len(dev), settings.batch_size):
            _, *outputs = model(**collate(dev[start : start + settings.batch_size])).to_tuple()
            logits += list(torch.stack(outputs, 1).squeeze(1).numpy())
    if settings.task == "qa":
        return question_scores(dev_records, dev, logits, training, not all(record.answers for record in records))
    return label_scores(settings.task, dev_records, dev, logits, list(head["label2id"]))


def texts_of(settings: Any) -> list[list[str]]:
    return [row.texts for row in OBJECTIVES["classify"].read(TaskSource(settings.data, settings))]


def with_pipeline(settings: Any) -> None:
    rows = [dict(zip(("text", "text_pair"), texts, strict=False)) for texts in texts_of(settings)]
    classify: Any = hf.pipeline("text-classification", settings.model, top_k=None, truncation=True, batch_size=32)
    with open(settings.output, "w", encoding="utf-8") as output:
        output.writelines(f"{json.dumps(answer)}\n" for answer in classify(rows))


def with_sentence_transformers(settings: Any) -> None:
    from sentence_transformers import SentenceTransformer

    np.save(settings.output, SentenceTransformer(settings.model).encode([texts[0] for texts in texts_of(settings)]))


def main(rival: str, *flags: str) -> None:
    if rival == "pipeline":
        with_pipeline(parse(predict.Settings, rival, flags))
    elif rival == "sentence-transformers":
        with_sentence_transformers(parse(embed.Settings, rival, flags))
    else:
        train = {"loop": plain_loop, "trainer": with_trainer}[rival]
        print(json.dumps(fine_tune(parse(finetune.Settings, rival, flags), train)))


if __name__ == "__main__":
    main(*sys.argv[1:])
