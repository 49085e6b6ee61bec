"""The models that are BERT's layer under other embeddings, heads and names. Nothing else names a family."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

Steps = tuple[str | Callable[[Tensor], Tensor], ...]
"""A head, in the order in which it runs: paths of modules from the model, and functions."""


class Family(NamedTuple):
    """The defaults are BERT's."""

    name: str
    """How the names of transformers' classes begin."""
    stack: str = "encoder"
    """The module whose `layer` lists the layers."""
    counts_positions: bool = False
    """Whether positions count the ids that are not the pad token's, from that id plus one."""
    # Heads that read [sequences, length, width], at the first position alone.
    sequence: Steps = ("base_model.pooler", "dropout", "classifier")
    choice: Steps = ("base_model.pooler", "dropout", "classifier")
    next_sentence: Steps = ()
    # Heads that treat each token alone. The masked-LM head ends in its decoder.
    token: Steps = ("dropout", "classifier")
    span: Steps = ("qa_outputs",)
    masked_lm: Steps = ("cls.predictions.transform", "cls.predictions.decoder")
    masked_lm_loss: str | None = None
    """The module that computes that head's loss, if the model keeps one."""
    base_output: str = "BaseModelOutputWithPoolingAndCrossAttentions"
    # Names in the config.
    activation: str = "hidden_act"
    inner_width: str = "intermediate_size"
    dropouts: tuple[str, ...] = ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout")


def _first(states: Tensor) -> Tensor:
    return states[:, 0]


_BERT = Family("Bert", next_sentence=("base_model.pooler", "cls.seq_relationship"))
_ROBERTA = Family(
    "Roberta",
    counts_positions=True,
    sequence=("classifier",),
    masked_lm=("lm_head.dense", F.gelu, "lm_head.layer_norm", "lm_head.decoder"),
)
_DISTILBERT_CLASSIFIER = (_first, "pre_classifier", F.relu, "dropout", "classifier")

FAMILIES = {
    "bert": _BERT,
    "ernie": _BERT._replace(name="Ernie"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(name="XLMRoberta"),
    "camembert": _ROBERTA._replace(name="Camembert"),
    "electra": Family(
        "Electra",
        sequence=("classifier",),
        choice=("sequence_summary", "classifier"),
        masked_lm=("generator_predictions", "generator_lm_head"),
        base_output="BaseModelOutputWithPastAndCrossAttentions",
        dropouts=(*_BERT.dropouts, "summary_last_dropout"),
    ),
    "distilbert": Family(
        "DistilBert",
        stack="transformer",
        sequence=_DISTILBERT_CLASSIFIER,
        choice=_DISTILBERT_CLASSIFIER,
        span=("dropout", "qa_outputs"),
        masked_lm=("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
        masked_lm_loss="mlm_loss_fct",
        base_output="BaseModelOutput",
        activation="activation",
        inner_width="hidden_dim",
        dropouts=("dropout", "attention_dropout", "seq_classif_dropout", "qa_dropout"),
    ),
}
"""By a config's `model_type`."""


def family_of(model: Any) -> Family:
    """By its class, which decides what it computes: a BertModel can be built on another family's config."""
    return _family_of_class(model.__class__)


@cache
def _family_of_class(kind: type) -> Family:
    bases = {base.__name__ for base in kind.__mro__}
    return next(family for family in FAMILIES.values() if f"{family.name}PreTrainedModel" in bases)


def stack_of(base_model: Any) -> Any:
    return base_model._modules[family_of(base_model).stack]


def layers_of(base_model: Any) -> nn.ModuleList:
    return stack_of(base_model).layer


class EmbeddingParts(NamedTuple):
    """The modules before the first layer, in the order in which they run. One that the model lacks is None."""

    words: Any
    positions: Any
    segments: Any
    tasks: Any
    norm: Any
    dropout: Any
    projection: Any
    """To the layers' width. It is no child of `base_model.embeddings`, as the others are."""


def embedding_parts(base_model: Any) -> EmbeddingParts:
    children = base_model._modules["embeddings"]._modules
    return EmbeddingParts(
        children["word_embeddings"],
        children["position_embeddings"],
        children.get("token_type_embeddings"),
        children.get("task_type_embeddings"),
        children["LayerNorm"],
        children["dropout"],
        projection_of(base_model),
    )


def projection_of(base_model: Any) -> nn.Module | None:
    return base_model._modules.get("embeddings_project")


class LayerParts(NamedTuple):
    """A layer's modules, in the order in which they run. A dropout that the family lacks is None."""

    heads: int
    query: Any
    key: Any
    value: Any
    attention_rate: float
    """Of the dropout on attention's probabilities. As in transformers, it follows its owner's mode and not its own."""
    attention_output: Any
    attention_output_dropout: Any
    attention_norm: Any
    intermediate: Any
    output: Any
    output_dropout: Any
    output_norm: Any


def parts_of(layer: Any) -> LayerParts:
    """It runs for each layer in each step. `_modules` skips nn.Module's slow attribute lookup."""
    children = layer._modules
    if "ffn" in children:
        return _distilbert_parts(children)
    attention = children["attention"]._modules
    scorer, merge, output = attention["self"], attention["output"]._modules, children["output"]._modules
    projections = scorer._modules
    return LayerParts(
        scorer.num_attention_heads,
        projections["query"],
        projections["key"],
        projections["value"],
        projections["dropout"].p if scorer.training else 0.0,
        merge["dense"],
        merge["dropout"],
        merge["LayerNorm"],
        children["intermediate"]._modules["dense"],
        output["dense"],
        output["dropout"],
        output["LayerNorm"],
    )


def _distilbert_parts(children: dict[str, Any]) -> LayerParts:
    scorer, feed_forward = children["attention"], children["ffn"]._modules
    projections = scorer._modules
    return LayerParts(
        scorer.n_heads,
        projections["q_lin"],
        projections["k_lin"],
        projections["v_lin"],
        projections["dropout"].p if scorer.training else 0.0,
        projections["out_lin"],
        None,
        children["sa_layer_norm"],
        feed_forward["lin1"],
        feed_forward["lin2"],
        feed_forward["dropout"],
        children["output_layer_norm"],
    )


def dropout_rate(dropout: nn.Dropout | None) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0


LEAVES: dict[str, type] = {
    **dict.fromkeys(("query", "key", "value", "dense", "decoder", "seq_relationship"), nn.Linear),
    **dict.fromkeys(("q_lin", "k_lin", "v_lin", "out_lin", "lin1", "lin2"), nn.Linear),
    **dict.fromkeys(("vocab_transform", "vocab_projector", "generator_lm_head"), nn.Linear),
    **dict.fromkeys(("word_embeddings", "position_embeddings"), nn.Embedding),
    **dict.fromkeys(("token_type_embeddings", "task_type_embeddings"), nn.Embedding),
    **dict.fromkeys(("LayerNorm", "layer_norm", "sa_layer_norm", "output_layer_norm"), nn.LayerNorm),
    "vocab_layer_norm": nn.LayerNorm,
    "dropout": nn.Dropout,
}
"""The children that treat each token alone, by name, with the class that transformers gives them."""
