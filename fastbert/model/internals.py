"""Every private name of transformers and of nn.Module that the model uses.

Where one is gone, the answer here is the safe one. The kernels' are in `fastbert_kernels/launch.py`.
"""

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

CAPTURING = "transformers.utils.output_capturing"
"""The module of the hooks that collect hidden states and attentions. Other hooks mean transformers' own code."""
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
CHILDREN, PARAMETERS = "_modules", "_parameters"
"""Keys of `vars(module)`. No public call lists hooks, and those for the others would double a check's time."""


@cache
def can_read_modules() -> bool:
    """Whether this torch keeps hooks, children and parameters under those keys."""
    probe = nn.Sequential(nn.Identity())
    kinds = ("forward", "forward_pre", "full_backward", "full_backward_pre")
    for kind in kinds:
        getattr(probe, f"register_{kind}_hook")(print)
    hooked = all(vars(probe).get(key) and hasattr(torch_module, f"_global{key}") for key in HOOKS)
    return bool(hooked and vars(probe).get(CHILDREN) and PARAMETERS in vars(probe))


def children_of(module: nn.Module) -> Mapping[str, Any]:
    """Attributes would do, but a step reads 400 of them, and nn.Module finds each only after an exception."""
    children = module.__dict__.get(CHILDREN)
    return dict(module.named_children()) if children is None else children


def weight_and_bias(module: Any) -> tuple[Tensor, Tensor]:
    """The replicas of nn.DataParallel have them as plain attributes."""
    own = module.__dict__.get(PARAMETERS, ())
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (module.weight, module.bias)


def global_hooks() -> list[Any]:
    return [getattr(torch_module, f"_global{key}") for key in HOOKS]


def is_replica(module: nn.Module) -> bool:
    """Of nn.DataParallel."""
    return vars(module).get("_is_replica", False)


def version_of(tensor: Tensor) -> object:
    """It changes with each operation in place that autograd hears of. An inference tensor has none."""
    return None if tensor.is_inference() else getattr(tensor, "_version", object())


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


def check_captured(config: Any, asked: dict[str, Any], output: Any) -> None:
    """transformers drops in silence what it was asked to capture for a class that it does not know."""
    for name in ("hidden_states", "attentions"):
        if asked.get(f"output_{name}", getattr(config, f"output_{name}", False)) and output.get(name) is None:
            raise RuntimeError(
                f"this version of transformers gives no {name} for a model that fastbert.fuse has changed: "
                "upgrade fastbert, or use transformers' own class for this call"
            )
