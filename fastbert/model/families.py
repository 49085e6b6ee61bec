"""The models that are BERT's layer under other embeddings, heads and names. Nothing else names a family."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fastbert.model.internals import children_of, weight_and_bias
from fastbert_kernels.blocks.bert.block import BERT
from fastbert_kernels.blocks.bert.weights import BlockWeights
from fastbert_kernels.blocks.block import Block, LayerShape, Settings

Steps = tuple[str | Callable[[Tensor], Tensor], ...]
"""A head, in the order in which it runs: paths of modules from the model, and functions."""


class Family(NamedTuple):
    """The defaults are BERT's."""

    name: str
    """How the names of transformers' classes begin."""
    block: Block = BERT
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
    """Of the hidden states, of attention's probabilities, and then the heads'."""

    def layer_shape(self, config: Any) -> LayerShape:
        return LayerShape(config.hidden_size, config.num_attention_heads, getattr(config, self.inner_width))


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
    return getattr(base_model, family_of(base_model).stack)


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
    embeddings = base_model.embeddings
    return EmbeddingParts(
        embeddings.word_embeddings,
        embeddings.position_embeddings,
        getattr(embeddings, "token_type_embeddings", None),
        getattr(embeddings, "task_type_embeddings", None),
        embeddings.LayerNorm,
        embeddings.dropout,
        projection_of(base_model),
    )


def projection_of(base_model: Any) -> nn.Module | None:
    return getattr(base_model, "embeddings_project", None)


class LayerParts(NamedTuple):
    """A layer's modules, in the order in which they run. A dropout that the family lacks is None."""

    attention: Any
    """The module that holds the next three."""
    query: Any
    key: Any
    value: Any
    attention_output: Any
    attention_output_dropout: Any
    attention_norm: Any
    intermediate: Any
    output: Any
    output_dropout: Any
    output_norm: Any

    @property
    def head_size(self) -> int:
        return self.attention.attention_head_size

    @property
    def attention_dropout_p(self) -> float:
        """As in transformers, it follows its owner's mode and not its own."""
        return children_of(self.attention)["dropout"].p if self.attention.training else 0.0

    def weights(self) -> list[BlockWeights]:
        """As the block names them. Q, K and V stay apart."""
        qkv = zip(weight_and_bias(self.query), weight_and_bias(self.key), weight_and_bias(self.value), strict=True)
        attention = (*qkv, *weight_and_bias(self.attention_output), *weight_and_bias(self.attention_norm))
        feed_forward = (
            weight_and_bias(self.intermediate) + weight_and_bias(self.output) + weight_and_bias(self.output_norm)
        )
        return [BlockWeights._make(attention), BlockWeights._make(feed_forward)]

    def settings(self) -> list[Settings]:
        first_rate = dropout_rate(self.attention_output_dropout)
        return [
            Settings(first_rate, self.attention_norm.eps, self.head_size, self.attention_dropout_p),
            Settings(dropout_rate(self.output_dropout), self.output_norm.eps),
        ]


def parts_of(layer: Any) -> LayerParts:
    children = children_of(layer)
    attention = children_of(children["attention"])
    if "ffn" in children:
        ffn = children_of(children["ffn"])
        return LayerParts(
            *(children["attention"], attention["q_lin"], attention["k_lin"], attention["v_lin"]),
            *(attention["out_lin"], None, children["sa_layer_norm"]),
            *(ffn["lin1"], ffn["lin2"], ffn["dropout"], children["output_layer_norm"]),
        )
    qkv, merge, down = children_of(attention["self"]), children_of(attention["output"]), children_of(children["output"])
    return LayerParts(
        *(attention["self"], qkv["query"], qkv["key"], qkv["value"]),
        *(merge["dense"], merge["dropout"], merge["LayerNorm"]),
        *(children_of(children["intermediate"])["dense"], down["dense"], down["dropout"], down["LayerNorm"]),
    )


def resolve(model: Any, step: Any) -> Any:
    """One of a head's steps, as something to call."""
    return attrgetter(step)(model) if isinstance(step, str) else step


def task_steps(model: Any) -> Steps:
    """The head of a model for sequence classification, multiple choice, token classification or spans."""
    family, name = family_of(model), type(model).__name__
    others = {"MultipleChoice": family.choice, "TokenClassification": family.token, "QuestionAnswering": family.span}
    return next((steps for head, steps in others.items() if name.endswith(head)), family.sequence)


def output_layer(model: Any) -> nn.Linear:
    """The last linear map of such a head, which has a row for each label."""
    last = resolve(model, task_steps(model)[-1])
    return [module for module in last.modules() if isinstance(module, nn.Linear)][-1]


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
