"""Times `prepare` beside the bare tokenizer, and batch making beside Hugging Face's collator."""

import itertools
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import rjieba
from tokenizers import Tokenizer
from transformers import DataCollatorForLanguageModeling

from fastbert.data.corpus.prepare import cores_a_rank, prepare
from fastbert.data.corpus.prose import Prose, find_prose, read_wrapped
from fastbert.data.corpus.stored import Corpus
from fastbert.data.sampling.stream import ExampleStream
from fastbert.data.settings import ExampleSettings, PrepareSettings, ReadSettings
from fastbert.data.tokenizer import plain_definition, train_vocabulary, trained_tokenizer

BYTES_A_CORE = 25_000_000
SEQ_LEN = 128
BATCH_SIZES = (32, 256)
VOCABULARY_SIZE = 30_000
CHINESE_SENTENCES = (
    "这条铁路全长三百多公里，沿途经过十几个城市和许多村庄。",
    "研究人员在2019年发表了一篇关于语言模型的论文。",
    "图书馆每天早上八点开门，周末的读者比平时多得多。",
    "這座橋建於清朝末年，後來經過多次修復。",
    "他问：“明天的比赛还会照常举行吗？”",
    "由于连续下雨，河水上涨，政府决定暂时关闭公园。",
    "新版软件支持Linux系统，运行速度也提高了一倍！",
    "當地居民主要以種植茶葉和水果為生。",
)


def measure(quick: bool = False, english: Sequence[str] = (), chinese: Sequence[str] = ()) -> list[dict]:
    """`english` and `chinese` are anything that `prepare` reads. The text is repeated to fill each core."""
    rows = []
    for language, paths, built_in in ("english", english, python_topics), ("chinese", chinese, chinese_passages):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            documents = read_documents(paths, folder) if paths else built_in()
            measured = prepare_rows(folder, documents, size=200_000 if quick else BYTES_A_CORE * cores_a_rank(1))
            for batch_size in BATCH_SIZES:
                measured += batch_rows(Corpus.open(folder / "corpus"), batch_size, count=512 if quick else 25_600)
        rows += [{"language": language, "text": "given" if paths else "built-in"} | row for row in measured]
    return rows


def python_topics() -> list[str]:
    return ["\n".join(filter(None, read_wrapped(topic.split("\n")))) for topic in topics.values()]


def chinese_passages() -> list[str]:
    """Real words in random order: `prepare` would be flattered by sentences that repeat."""
    choose = random.Random(0).choices
    words = rjieba.cut("".join(CHINESE_SENTENCES))
    return ["".join(choose(words, k=300)) for _ in range(2000)]


def read_documents(paths: Sequence[str], output: Path) -> list[str]:
    files = (file.paragraphs() for file in find_prose(list(map(Path, paths)), ReadSettings(), output))
    return ["\n".join(document) for file in files for is_text, document in groupby(file, bool) if is_text]


def rates(unit: str, amount: float, job: Callable[[], object]) -> dict[str, float]:
    """By the clock, and by the CPU time of this process and its workers, which other load disturbs less."""

    def now() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time() + sum(os.times()[2:4])])

    start = now()
    job()
    wall, cpu = (now() - start).tolist()
    return {f"{unit}_per_s": amount / wall, f"{unit}_per_cpu_s": amount / cpu}


def write_text(path: Path, documents: Iterable[str], size: int) -> None:
    with path.open("wb") as stream:
        for document in documents:
            stream.write(document.encode() + b"\n\n")
            if stream.tell() >= size:
                break


def prepare_rows(folder: Path, documents: list[str], size: int) -> list[dict]:
    text = folder / "text.txt"
    write_text(text, documents, size)
    tokens = train_vocabulary(Prose(text, ReadSettings()).paragraphs, VOCABULARY_SIZE, cased=False)
    tokenizer = trained_tokenizer(tokens, cased=False)
    tokenizer.save_pretrained(folder / "tokenizer")
    # `prepare` tokenizes a repeated Chinese sentence only once, so each lap's sentences end in its number.
    laps = (document.replace("。", f"{lap}。") for lap in itertools.count() for document in documents)
    write_text(text, laps, size)
    bare = Tokenizer.from_str(plain_definition(tokenizer))

    def tokenize() -> None:
        with text.open(encoding="utf-8") as lines:
            while batch := list(islice(lines, 1000)):
                bare.encode_batch_fast(batch, add_special_tokens=False)

    settings = PrepareSettings(text=[str(text)], output=str(folder / "corpus"), tokenizer=str(folder / "tokenizer"))
    jobs = {"fastbert": lambda: prepare(settings), "tokenizers": tokenize}
    megabytes = text.stat().st_size / 1e6
    return [{"workload": "prepare", "system": name} | rates("mb", megabytes, job) for name, job in jobs.items()]


def batch_rows(corpus: Corpus, batch_size: int, count: int) -> list[dict]:
    """Ours makes pairs and whole-word masks from the corpus. The collator only pads and masks ready-made rows."""
    stream = ExampleStream([corpus], "train", ExampleSettings(seq_len=SEQ_LEN, whole_word=True))
    batches = np.arange(count).reshape(-1, batch_size)
    ready_made = [list(unmasked_rows(stream, numbers)) for numbers in batches]
    collate = DataCollatorForLanguageModeling(corpus.tokenizer, return_tensors="np")
    jobs = {
        "fastbert": lambda: all(stream.take(numbers) for numbers in batches),
        "transformers": lambda: all(collate(rows) for rows in ready_made),
    }
    tokens = int(stream.lengths(batches.ravel()).sum())
    workload = f"batches of {batch_size} x {SEQ_LEN}"
    return [{"workload": workload, "system": name} | rates("tokens", tokens, job) for name, job in jobs.items()]


def unmasked_rows(stream: ExampleStream, numbers: np.ndarray) -> Iterator[dict]:
    examples = stream.take(numbers)
    examples.input_ids[examples.label_rows] = examples.labels
    for row in np.split(examples.input_ids, examples.lengths.cumsum()[:-1]):
        yield {"input_ids": row.tolist()}
