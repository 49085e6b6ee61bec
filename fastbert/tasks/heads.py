"""Decides whether a model's trained head goes on learning, and what the config of the head that is trained says."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastbert.model.loading import saved_head
from fastbert.tables.labelled.options import Options
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.read.cells import label_key
from fastbert.tasks.classify import Classify
from fastbert.tasks.multilabel import Multilabel
from fastbert.tasks.regress import Regress
from fastbert.tasks.rerank import Rerank, relevance
from fastbert.tasks.tag import Tag
from fastbert.tasks.task import Objective, label_names, named_labels

log = logging.getLogger(__name__)


class HeadChoice(NamedTuple):
    kind: type[Objective]
    changes: dict[str, Any]
    """To the model's config."""
    kept: bool


def _own_labels(earlier: Any, labels: Sequence[str]) -> list[str] | None:
    """The model's labels in its own order, if the data's are among them."""
    own = label_names(earlier)
    spellings = {label_key(name).removeprefix("label_"): name for name in labels}
    keys = [label_key(name).removeprefix("label_") for name in own]
    if sorted(keys) == sorted(spellings):
        return [spellings[key] for key in keys]
    if set(own) == set(labels):
        return own
    # LABEL_0 and LABEL_1 of five are no sign of the same classes.
    return own if spellings and set(spellings) < set(map(label_key, own)) else None


def _are_yes_and_no(records: Sequence[Any], source: TaskSource) -> bool:
    labels = {label_key(record.label): record.label for record in records}.values()
    return len(labels) == 2 and {relevance(label, source) for label in labels} == {False, True}


def choose_head(
    kind: type[Objective], earlier: Any, name: str, records: Sequence[Any], source: TaskSource
) -> HeadChoice:
    same_head, one_logit = saved_head(earlier) == kind.head, earlier.num_labels == 1
    # --label_names asks for a head with just those labels.
    exact = bool(source.settings.label_names and source.label_names)
    logistic = same_head and one_logit and earlier.problem_type != "regression" and not exact
    if logistic and kind in (Classify, Regress) and _are_yes_and_no(records, source):
        log.info("--model %s has one logit, which goes on learning from 0/1 labels by the logistic loss", name)
        return HeadChoice(Rerank, {}, True)
    changes: dict[str, Any] = {"problem_type": kind.problem_type}
    if kind not in (Classify, Multilabel, Tag):
        kept = same_head and (one_logit or kind is not Regress)
        return HeadChoice(kind, changes | kind.head_settings(records, source), kept)
    used = dict.fromkeys(label for record in records for label in kind.labels_of(record))
    labels = source.label_names or source.declared_labels or list(used)
    has_labels = same_head and (not one_logit or earlier.problem_type == kind.problem_type == Multilabel.problem_type)
    if has_labels and (own := _own_labels(earlier, labels)) and not (exact and len(own) > len(labels)):
        source.remember(sorted_labels=Options.load(earlier, name).sorted_labels)
        return HeadChoice(kind, changes | named_labels(own), True)
    return HeadChoice(kind, changes | kind.head_settings(records, source), False)


def announce(choice: HeadChoice, earlier: Any, config: Any, name: str) -> None:
    head, own, new = saved_head(earlier), label_names(earlier), label_names(config)
    labelled = head in (Classify.head, Tag.head) and len(own) > 1
    if choice.kept:
        log.info(
            "--model %s has a head for this task, which goes on learning%s", name, f": {str(new)[:200]}" * labelled
        )
    elif head not in (None, "PreTraining", "MaskedLM"):
        numbered = labelled and all(map(str.isdecimal, new)) and len(new) <= len(own)
        log.warning(
            "--model %s has a trained head for %s, which is replaced by a new one for %s%s",
            name,
            str(own)[:200] if labelled else head,
            str(new)[:200] if choice.kind in (Classify, Multilabel, Tag) else "this task",
            ". If those numbers stand for its labels, give --label_names" * numbered,
        )
