"""Our subclass of each of transformers' classes for the BERT family, `fuse`, and the Auto classes.

A subclass is made when it is first asked for, so that only the families in use are imported.
"""

import warnings
from functools import cache
from typing import Any, TypeVar

import transformers
from torch import nn

from fastbert import hf
from fastbert.hf import support
from fastbert.hf.dropin import FUSED_CLASSES, DropIn, SlowPathWarning, forward_like
from fastbert.hf.forwards import forwards_of
from fastbert.model import internals
from fastbert.model.families import FAMILIES

Model = TypeVar("Model", bound=nn.Module)

MIXINS = {family.name + head: mixin for family in FAMILIES.values() for head, mixin in forwards_of(family).items()}


def _fused_class(stock: type) -> type | None:
    """Ours for `stock`, if that is exactly one of transformers' own."""
    name = stock.__name__
    if name not in MIXINS or getattr(transformers, name, None) is not stock:
        return None
    if stock not in FUSED_CLASSES:
        body = {"forward": forward_like(stock), "stock_forward": stock.forward, "post_init": _post_init}  # type: ignore[attr-defined]
        FUSED_CLASSES[stock] = type(name, (MIXINS[name], stock), {"__module__": __name__, **body})
        internals.allow_capturing(FUSED_CLASSES[stock], stock)
        support.KNOWN.update(internals.inner_classes(stock))
    return FUSED_CLASSES[stock]


def _post_init(model: Any) -> None:
    """A head's constructor builds transformers' own base model."""
    for child in model.children():
        child.__class__ = _fused_class(type(child)) or type(child)
    super(DropIn, model).post_init()  # type: ignore[misc]


def fuse(model: Model, *, skip_padding: bool | None = None) -> Model:
    """Make every model of the BERT family in `model` run on the packed encoder, in place, with the same weights.

    With `skip_padding=True` padded positions are not computed, and hold zeros. None leaves that as it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, not a {type(model).__name__}; a pipeline keeps one in .model")
    swaps = {module: fused for module in model.modules() if (fused := _fused_class(type(module)))}
    if not swaps and not any(isinstance(module, DropIn) for module in model.modules()):
        names = ", ".join(f"{family.name}Model" for family in FAMILIES.values())
        raise ValueError(f"fuse found no BERT in {type(model).__name__}: no module is one of transformers' {names}")
    if wrapped := [type(module).__name__ for module in swaps if "forward" in vars(module)]:
        raise ValueError(f"the forward of {wrapped[0]} is already wrapped, as Accelerate does: call fuse before that")
    for module, fused in swaps.items():
        module.__class__ = fused
    part: Any
    for part in model.modules():
        if isinstance(part, DropIn) and skip_padding is not None:
            part.skip_padding = skip_padding
        # On a GPU, transformers would fetch a GELU from the hub at the next change of mode.
        if isinstance(part, transformers.PreTrainedModel) and getattr(part, "use_kernels", False):
            part.use_kernels = False
    return model


class _Auto:
    """Comes before one of transformers' Auto classes in the bases of ours."""

    @classmethod
    def from_pretrained(cls, *arguments: Any, skip_padding: bool = False, **options: Any) -> Any:
        options.setdefault("use_kernels", "kernel_config" in options)
        loaded = super().from_pretrained(*arguments, **options)  # type: ignore[misc]
        _fuse_or_say(loaded[0] if isinstance(loaded, tuple) else loaded, skip_padding)
        return loaded

    @classmethod
    def from_config(cls, config: Any, *, skip_padding: bool = False, **options: Any) -> Any:
        return _fuse_or_say(super().from_config(config, **options), skip_padding)  # type: ignore[misc]


def _fuse_or_say(model: Model, skip_padding: bool) -> Model:
    if not _fused_class(type(model)):
        reason = "it is not of the BERT family"
    elif any("forward" in vars(module) for module in (model, model.base_model)):
        reason = "its device_map has wrapped its forward"
    else:
        return fuse(model, skip_padding=skip_padding)
    warnings.warn(f"fastbert: {type(model).__name__} is transformers' own, as {reason}", SlowPathWarning, stacklevel=3)
    return model


@cache
def __getattr__(name: str) -> type:
    """pickle finds the classes here too."""
    if name in MIXINS and hasattr(transformers, name):
        return _fused_class(getattr(transformers, name))  # type: ignore[return-value]
    if name.startswith("AutoModel") and name in hf.__all__:
        return type(name, (_Auto, getattr(transformers, name)), {"__module__": __name__})
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
