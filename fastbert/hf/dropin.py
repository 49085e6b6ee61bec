"""What the drop-in classes share: transformers' signature, its way of loading, and the way back to its code."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers.utils import ModelOutput

from fastbert.hf.callers import caller_masks_padding
from fastbert.hf.support import OWN_ARGUMENTS, Unsupported, check_known, refuse
from fastbert.model.batch import IGNORED
from fastbert.model.internals import can_read_modules, check_captured

Call = dict[str, Any]

FUSED_CLASSES: dict[type, type] = {}
"""Ours for each of transformers' that has been in use."""
_notices: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


class SlowPathWarning(UserWarning):
    """A call ran transformers' own code."""


class DropIn(nn.Module):
    """Comes before one of transformers' classes in the bases of ours."""

    skip_padding = False
    """Whether padded positions hold zeros in place of transformers' values, and so cost nothing."""
    stock_forward: ClassVar[Callable[..., Any]]
    config: Any

    def fused_forward(self, call: Call) -> ModelOutput:
        """The answer to the arguments in `call`, none of which is None. It may raise Unsupported."""
        raise NotImplementedError

    @classmethod
    def from_pretrained(cls, *arguments: Any, skip_padding: bool = False, **options: Any) -> Any:
        # On a GPU, transformers would by default fetch a GELU from the hub and run it.
        options.setdefault("use_kernels", "kernel_config" in options)
        loaded = super().from_pretrained(*arguments, **options)  # type: ignore[misc]
        for module in (loaded[0] if isinstance(loaded, tuple) else loaded).modules():
            if isinstance(module, DropIn):
                module.skip_padding = skip_padding
        return loaded

    @classmethod
    def is_custom_code(cls) -> bool:
        """Code from outside transformers would lose its conversions of old checkpoints."""
        return cls not in FUSED_CLASSES.values()


def forward_like(stock: Any) -> Callable[..., Any]:
    """A `forward` with the signature of transformers', which Trainer reads and versions change."""
    signature = inspect.signature(stock.forward)
    names = [name for name, entry in signature.parameters.items() if entry.kind is entry.POSITIONAL_OR_KEYWORD][1:]
    # A model with no segments takes them from any tokenizer, and ignores them.
    unused = {"token_type_ids"} - {*names}

    def forward(self: DropIn, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names) or any(name in kwargs for name in names[: len(args)]):
            signature.bind(self, *args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        return _answer(self, {name: value for name, value in given.items() if value is not None and name not in unused})

    vars(forward).update(__signature__=signature)
    forward.__doc__ = stock.forward.__doc__
    return forward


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
        # In evaluation no labels give NaN, as in transformers: Trainer leaves that out, where it would average a 0 in.
        items = torch.as_tensor(items).clamp(min=int(model.training))
        output["loss"] = output["loss"] * ((call["labels"] != IGNORED).sum() / items)
    return output if as_dict else output.to_tuple()


# Every batch packs to another size, so torch.compile would gain nothing but recompilations.
@torch.compiler.disable
def _try_fused(model: DropIn, call: Call) -> ModelOutput | None:
    try:
        # Asked here, outside any graph: inside one, torch 2.11 says that plain compilation is an export.
        refuse(torch.jit.is_tracing() or torch.compiler.is_exporting(), "it is being traced, which would fix the mask")
        refuse(not can_read_modules(), f"fastbert cannot see hooks under torch {torch.__version__}")
        if (base_model := model.base_model) is not model:
            check_known(base_model, FUSED_CLASSES.values())  # type: ignore[arg-type]
        if "skip_padding" not in call:
            call["skip_padding"] = model.skip_padding or caller_masks_padding()
        return model.fused_forward(call)
    except Unsupported as reason:
        _notice(model, str(reason))
        return None


def _run_stock(model: DropIn, call: Call) -> ModelOutput:
    call = {name: value for name, value in call.items() if name not in OWN_ARGUMENTS}
    if any(isinstance(module, DropIn) for child in model.children() for module in child.modules()):
        # The base model would otherwise give a second notice, or skip padding that the stock head reads.
        call["use_transformers"] = True
    output = model.stock_forward(**call, return_dict=True)
    check_captured(model.config, call, output)
    return output


def _notice(model: nn.Module, reason: str) -> None:
    told = _notices.setdefault(model, set())
    if reason not in told:
        message = f"fastbert: {type(model).__name__} runs transformers' own, slower code because {reason}"
        warnings.warn(message, SlowPathWarning, stacklevel=2)
        told.add(reason)
