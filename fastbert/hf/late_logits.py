"""Masked-LM logits that training skips, and that are computed after all if somebody reads them."""

from dataclasses import fields as dataclass_fields
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastbert.hf.support import has_hooks
from fastbert.model.families import family_of, resolve
from fastbert.model.internals import is_replica, version_of
from fastbert.model.randomness import Draws

REMEDY = "set model.output_logits = True, or pass output_logits=True, to have them computed with the loss"


class LateLogits:
    """Stands among an output's items, where Accelerate and DDP hand it on untouched."""

    def __init__(self, model: Any, inputs: dict[str, Any], name: str, loss: Tensor, draws: Draws) -> None:
        self.model, self.inputs, self.name, self.draws = model, inputs | {"return_dict": True}, name, draws
        self.versions, self.witness = self._versions(), _witness(model, loss)
        self.with_grad, device = torch.is_grad_enabled(), loss.device.type
        device = device if torch.amp.is_autocast_available(device) else "cpu"
        self.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    def _versions(self) -> list[object]:
        return [version_of(value) for value in self.inputs.values() if isinstance(value, Tensor)]

    def compute(self) -> Tensor:
        with torch.set_grad_enabled(self.with_grad), torch.autocast(*self.autocast):
            # Not every change to a weight leaves a mark on it. So the loss is computed again, with the same dropout.
            with self.draws.repeated():
                again = self.model.forward(**self.inputs | {"output_logits": False}).loss
            if self._versions() != self.versions or not torch.equal(_witness(self.model, again), self.witness):
                raise RuntimeError(
                    f"training skipped the logits, and the weights or inputs have changed since: {REMEDY}"
                )
            # Who reads them once will do so again, and one pass is quicker than three.
            self.model.output_logits = True
            return self.model.forward(**self.inputs | {"output_logits": True})[self.name]

    def __repr__(self) -> str:
        return f"<logits that training skipped: read them from the output by name, or {REMEDY}>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(repr(self))

    def __getitem__(self, index: Any) -> Any:
        raise TypeError(repr(self))

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise TypeError(f"training skipped the logits: {REMEDY}")


def _witness(model: Any, loss: Tensor) -> Tensor:
    """The loss, and the decoder's first row: a shift of all its rows would change the logits and not the loss."""
    decoder = resolve(model, family_of(model).masked_lm[-1])
    first_rows = [weight[:1] for weight in decoder.parameters()]
    return torch.cat([values.detach().reshape(-1) for values in (loss, *first_rows)])


@cache
def _late_class(stock: Any, name: str) -> Any:
    """A subclass of an output class, in which reading the field `name` computes it."""

    class Late(stock):
        # Some versions of transformers read every field while they build an output.
        built = False

        def __post_init__(self) -> None:
            super().__post_init__()
            self.built = True

        def read(self) -> Any:
            value = vars(self).get(name)
            if isinstance(value, Tensor) or not self.built:
                return value
            if value is None:
                raise RuntimeError(f"training skipped the logits, and they cannot be computed now: {REMEDY}")
            self[name] = logits = value.compute()
            return logits

        def __getitem__(self, key: Any) -> Any:
            if key == 0:
                return self.loss
            if not isinstance(key, str):
                getattr(self, name)
            return getattr(self, name) if key == name else super().__getitem__(key)

        def get(self, key: str, default: Any = None) -> Any:
            return getattr(self, name) if key == name else super().get(key, default)

        def __repr__(self) -> str:
            return f"{stock.__name__}({', '.join(f'{key}={value!r}' for key, value in self.items())})"

        def __reduce__(self) -> Any:
            return stock, tuple(getattr(self, field.name) for field in dataclass_fields(self))

    setattr(Late, name, property(Late.read, lambda output, value: vars(output).update({name: value})))
    Late.__name__ = Late.__qualname__ = stock.__name__
    return Late


def with_late_logits(
    output_class: Any, fields: dict[str, Any], name: str, model: Any, inputs: dict[str, Any], draws: Draws
) -> Any:
    """The output of `model` for `inputs`, which began at `draws`. A field `name` of None is computed when read."""
    if fields[name] is not None:
        return output_class(**fields)
    # nn.DataParallel and ZeRO-3 read every item of an output, and a second pass would miss what a hook did to it.
    repeatable = not is_replica(model) and not has_hooks(model)
    late = LateLogits(model, inputs, name, fields["loss"], draws) if repeatable else None
    return _late_class(output_class, name)(**fields | {name: late})
