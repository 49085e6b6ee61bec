"""Where the parts of BERT's layer lie among a model's modules. Nothing else knows their names."""

from typing import Any, NamedTuple

from torch import nn


class LayerParts(NamedTuple):
    """A layer's modules, in the order in which they run. A dropout that the family lacks is None."""

    heads: int
    query: Any
    key: Any
    value: Any
    attention_rate: float
    """Of the dropout on attention's probabilities, in the layer's present mode."""
    attention_output: Any
    attention_output_dropout: Any
    attention_norm: Any
    intermediate: Any
    output: Any
    output_dropout: Any
    output_norm: Any


def layers_of(base_model: Any) -> nn.ModuleList:
    return base_model.encoder.layer


def parts_of(layer: Any) -> LayerParts:
    """It runs for each layer in each step. `_modules` skips nn.Module's slow attribute lookup."""
    children = layer._modules
    attention = children["attention"]._modules
    scorer, merge, output = attention["self"], attention["output"]._modules, children["output"]._modules
    projections = scorer._modules
    return LayerParts(
        scorer.num_attention_heads,
        projections["query"],
        projections["key"],
        projections["value"],
        # As in transformers, this dropout follows its owner's mode and not its own.
        projections["dropout"].p if scorer.training else 0.0,
        merge["dense"],
        merge["dropout"],
        merge["LayerNorm"],
        children["intermediate"]._modules["dense"],
        output["dense"],
        output["dropout"],
        output["LayerNorm"],
    )


def dropout_rate(dropout: nn.Dropout | None) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0
