"""What the drop-in classes share: transformers' signature, the way back to its code, and the swap of classes."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers.utils import ModelOutput
from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

from fastbert.hf.support import Unsupported, check_known, refuse
from fastbert.model.batch import IGNORED

Call = dict[str, Any]
Class = TypeVar("Class", bound=type)

OWN_ARGUMENTS = ("output_logits", "use_transformers", "pooled_only")
FUSED_CLASSES: dict[type, type] = {}
"""Ours for each of transformers'."""
_notices: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


class SlowPathWarning(UserWarning):
    """A call ran transformers' own code."""


class DropIn(nn.Module):
    """Comes before one of transformers' classes in the bases of ours."""

    stock_forward: ClassVar[Callable[..., Any]]
    config: Any

    def fused_forward(self, call: Call) -> ModelOutput:
        """The answer to the arguments in `call`, none of which is None. It may raise Unsupported."""
        raise NotImplementedError

    def post_init(self) -> None:
        for child in self.children():
            child.__class__ = FUSED_CLASSES.get(type(child), type(child))
        super().post_init()  # type: ignore[misc]

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        """On a GPU, transformers would by default fetch a GELU from the hub and run it."""
        options.setdefault("use_kernels", "kernel_config" in options)
        return super().from_pretrained(*arguments, **options)  # type: ignore[misc]

    @classmethod
    def is_custom_code(cls) -> bool:
        """Code from outside transformers would lose its conversions of old checkpoints."""
        return cls not in FUSED_CLASSES.values()


def drop_in(fused: Class) -> Class:
    """Give a class a `forward` with the signature of transformers', which Trainer reads and versions change."""
    stock: Any = fused.__bases__[-1]
    signature = inspect.signature(stock.forward)
    names = [name for name, entry in signature.parameters.items() if entry.kind is entry.POSITIONAL_OR_KEYWORD][1:]

    def forward(self: DropIn, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names) or any(name in kwargs for name in names[: len(args)]):
            signature.bind(self, *args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        return _answer(self, {name: value for name, value in given.items() if value is not None})

    vars(forward).update(__signature__=signature)
    forward.__doc__ = stock.forward.__doc__
    fused.forward, fused.stock_forward = forward, stock.forward  # type: ignore[attr-defined]
    FUSED_CLASSES[stock] = fused
    # Constructors fill this in, and `fuse` calls none. Without it the stock code would drop output_attentions.
    dict.__setitem__(_CAN_RECORD_REGISTRY, str(fused), stock._can_record_outputs)
    return fused


def _answer(model: DropIn, call: Call) -> Any:
    as_dict, items = call.pop("return_dict", model.config.return_dict), call.pop("num_items_in_batch", None)
    if not as_dict and hasattr(model, "output_logits"):
        # A tuple is read by position.
        call["output_logits"] = True
    output = None if call.get("use_transformers") else _try_fused(model, dict(call))
    if output is None:
        output = _run_stock(model, call)
    if items is not None and "labels" in call and "loss" in output:
        # Trainer counts the labels of a whole step this way, and then leaves the division to the model.
        output["loss"] = output["loss"] * ((call["labels"] != IGNORED).sum() / torch.as_tensor(items).clamp(min=1))
    return output if as_dict else output.to_tuple()


# Every batch packs to another size, so torch.compile would gain nothing but recompilations.
@torch.compiler.disable
def _try_fused(model: DropIn, call: Call) -> ModelOutput | None:
    try:
        # Asked here, outside any graph: inside one, torch 2.11 says that plain compilation is an export.
        refuse(torch.jit.is_tracing() or torch.compiler.is_exporting(), "it is being traced, which would fix the mask")
        if "bert" in model._modules:
            check_known(model.bert, FUSED_CLASSES.values())  # type: ignore[arg-type]
        return model.fused_forward(call)
    except Unsupported as reason:
        _notice(model, str(reason))
        return None


def _run_stock(model: DropIn, call: Call) -> ModelOutput:
    call = {name: value for name, value in call.items() if name not in OWN_ARGUMENTS}
    if any(isinstance(module, DropIn) for child in model.children() for module in child.modules()):
        # The stock head reads padded positions, so the encoder under it must fill them in.
        call["use_transformers"] = True
    return model.stock_forward(**call, return_dict=True)


def _notice(model: nn.Module, reason: str) -> None:
    told = _notices.setdefault(model, set())
    if reason not in told:
        message = f"fastbert: {type(model).__name__} runs transformers' own, slower code because {reason}"
        warnings.warn(message, SlowPathWarning, stacklevel=2)
        told.add(reason)
