"""Every private name of transformers that fastbert uses. Where one is gone, the answer here is the safe one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from threading import Lock
from typing import Any

from torch import nn

CAPTURING = "transformers.utils.output_capturing"
"""The module of the hooks that collect hidden states and attentions. Other hooks mean transformers' own code."""
_unwrapping = Lock()


def attention_name(config: Any) -> str | None:
    """Which attention function the model would call. None is no known one, and so means transformers' own code."""
    return getattr(config, "_attn_implementation", None)


def recompute_function(layer: nn.Module) -> Callable[..., Any] | None:
    """The form of checkpointing that the user asked transformers for, if any."""
    return vars(layer).get("_gradient_checkpointing_func")


def is_hub_kernel(module: nn.Module) -> bool:
    """Whether the module's `forward` was swapped for the same function from the hub."""
    return "_kernel_repo" in vars(module)


def inner_classes(stock: type) -> list[type]:
    """The modules that a family's models are built of. They have no public names."""
    defined = [value for value in vars(import_module(stock.__module__)).values() if isinstance(value, type)]
    return [kind for kind in defined if kind.__module__ == stock.__module__ and not hasattr(kind, "from_pretrained")]


def allow_capturing(subclass: type, stock: type) -> None:
    """Let `subclass` give attentions and hidden states. Constructors see to that, and a swap of classes calls none."""
    try:
        dict.__setitem__(import_module(CAPTURING)._CAN_RECORD_REGISTRY, str(subclass), stock._can_record_outputs)  # type: ignore[attr-defined]
    except (ImportError, AttributeError, TypeError):
        # `check_captured` speaks up if that has an effect.
        return


@contextmanager
def known_to_be_unwrapped(model: nn.Module) -> Iterator[None]:
    """For saving. Accelerate would import DeepSpeed to look for its wrapper, which takes seconds and prints."""
    module: Any = import_module("transformers.modeling_utils")
    with _unwrapping:
        unwrap: Any = getattr(module, "unwrap_model", None)
        module.unwrap_model = lambda other, *args, **kwargs: other if other is model else unwrap(other, *args, **kwargs)
        try:
            yield
        finally:
            module.unwrap_model = unwrap


def check_captured(config: Any, asked: dict[str, Any], output: Any) -> None:
    """transformers drops in silence what it was asked to capture for a class that it does not know."""
    for name in ("hidden_states", "attentions"):
        if asked.get(f"output_{name}", getattr(config, f"output_{name}", False)) and output.get(name) is None:
            raise RuntimeError(
                f"this version of transformers gives no {name} for a model that fastbert.fuse has changed: "
                "upgrade fastbert, or use transformers' own class for this call"
            )
