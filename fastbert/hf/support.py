"""What the packed encoder can stand in for. It skips modules, so it must first know that they are the stock ones.

Users hook and replace modules at any time, so this runs at each call. It reads `vars`, as attributes are slow.
"""

from collections.abc import Container, Iterable, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from fastbert.model import internals
from fastbert.model.families import LEAVES, family_of, projection_of, stack_of
from fastbert.model.internals import CHILDREN, HOOKS, PARAMETERS
from fastbert.model.loading import unsupported
from fastbert_kernels.autograd import inside_functorch
from fastbert_kernels.backend import KERNEL_DTYPES
from fastbert_kernels.varlen_attention.launch import MAX_HEAD_SIZE

GELU = type(ACT2FN["gelu"])
KNOWN: set[type] = {nn.ModuleList, GELU}
"""Modules whose whole effect the encoder reproduces from their children. Each family in use adds its own."""
# Hooks that only keep books, and those that fetch a module's weights (ZeRO-3), by where they are defined.
PASSIVE_HOOKS = (internals.CAPTURING, "torch.utils.module_tracker")
WEIGHT_HOOKS = ("deepspeed.",)
_hooks_in = itemgetter(*HOOKS)
# Replicas and `functional_call` have plain tensors. Subclasses, such as quantized weights, must be called.
WEIGHTS = (nn.Parameter, Tensor)
# Attention has the first. An activation is a child module, unless a user has put a function in its place.
EDITABLE = ("scaling", "intermediate_act_fn", "transform_act_fn", "activation")

EMBEDDED = ("input_ids", "token_type_ids", "task_type_ids", "position_ids", "inputs_embeds")
OWN_ARGUMENTS = ("output_logits", "use_transformers", "skip_padding", "first_only")
ARGUMENTS = {*EMBEDDED, *OWN_ARGUMENTS, "attention_mask", "output_hidden_states", "use_cache"}
ATTENTIONS = ("sdpa", "eager", "flash_attention_2", "flash_attention_3", "flash_attention_4", "flex_attention")


class Unsupported(Exception):
    """Why this call has to run transformers' own code. It is raised before anything is computed."""


def refuse(condition: object, reason: str) -> None:
    if condition:
        raise Unsupported(reason)


def check_call(base_model: Any, call: Mapping[str, Any], tokens: Tensor, kernels: bool) -> set[nn.Module]:
    """The modules among the layers that must be called, if the packed encoder can answer at all.

    `call` holds the arguments that are not None, and `tokens` is its `input_ids` or `inputs_embeds`.
    """
    config = base_model.config
    if reason := unsupported(config, family_of(base_model)):
        raise Unsupported(reason)
    for name, value in call.items():
        if name not in ARGUMENTS and value is not False:
            raise Unsupported(f"it was given {name}")
    refuse("task_type_ids" in call and not hasattr(config, "use_task_id"), "it was given task_type_ids")
    for name in ("output_attentions", "is_causal"):
        refuse(name not in call and getattr(config, name, False), f"its config sets {name}")
    refuse(internals.attention_name(config) not in ATTENTIONS, "it has an attention function of its own")
    if (mask := call.get("attention_mask")) is not None:
        refuse(getattr(mask, "shape", None) != tokens.shape[:2], "its attention_mask is not one value a token")
        refuse(mask.is_meta, "its attention_mask has no values")
    elif (positions := call.get("position_ids")) is not None:
        # Some versions of transformers read these as several sequences in a row, and others do not.
        refuse((positions.diff() != 1).any(), "its position_ids jump, and it has no attention_mask")
    refuse(inside_functorch(), "it is inside a torch.func transform")
    refuse(tokens.is_cuda and torch.cuda.is_current_stream_capturing(), "a CUDA graph is being captured")
    refuse(kernels and dtype_of(base_model) not in KERNEL_DTYPES, "its dtype has no kernels")
    if (pooler := getattr(base_model, "pooler", None)) is not None:
        check_known(pooler)
    _fetches_weights("every module", internals.global_hooks())
    return must_call({"stack": stack_of(base_model)})


def dtype_of(module: nn.Module) -> torch.dtype | None:
    """Of the first weight. transformers asks `parameters()`, and a replica of nn.DataParallel has none."""
    weight = (vars(module)[PARAMETERS] or vars(module)).get("weight")
    if weight is not None and weight.is_floating_point():
        return weight.dtype
    return next(filter(None, (dtype_of(child) for child in module.children())), None)


def has_hooks(module: nn.Module) -> bool:
    return any(_hooks_in(vars(module)))


def _fetches_weights(owner: str, hooks: Iterable[Mapping[int, Any]]) -> bool:
    """Whether the hooks include ZeRO-3's. A user's hook expects to be called, and on padded tensors."""
    homes = [str(getattr(hook, "__module__", "")) for kind in hooks for hook in kind.values()]
    refuse(any(not home.startswith(PASSIVE_HOOKS + WEIGHT_HOOKS) for home in homes), f"there is a hook on {owner}")
    return any(home.startswith(WEIGHT_HOOKS) for home in homes)


def _check_hooks(module: nn.Module) -> bool:
    """Refuse a user's hooks. The answer is whether others make the module's weights unreadable outside its call."""
    return has_hooks(module) and _fetches_weights(f"a {type(module).__name__}", _hooks_in(vars(module)))


def check_known(module: nn.Module, known: Container[type] = KNOWN) -> None:
    patched = "forward" in vars(module) and not (type(module) is GELU and internals.is_hub_kernel(module))
    if patched or type(module) not in known:
        raise Unsupported(f"it has a {type(module).__name__} whose code is not BERT's")
    _check_hooks(module)


def must_call(children: Mapping[str, Any]) -> set[nn.Module]:
    """The leaves among and under `children` that do more than apply their weights, and every module that holds one."""
    found: set[Any] = set()
    first, second, third, fourth = HOOKS
    for name, child in children.items():
        if child is None:
            continue
        state, kind = child.__dict__, LEAVES.get(name)
        changed = "forward" in state or state[first] or state[second] or state[third] or state[fourth]
        if kind is None:
            if changed or type(child) not in KNOWN:
                check_known(child)
            if not state.keys().isdisjoint(EDITABLE):
                _check_edits(state)
            if (below := state[CHILDREN]) and (inner := must_call(below)):
                found |= {child, *inner}
        elif changed or type(child) is not kind:
            fetched = [_check_hooks(part) for part in child.modules()]
            if any(fetched) or "forward" in state or type(child) is not kind or not _has_plain_weights(state, kind):
                found.add(child)
        elif kind is not nn.Dropout and not _has_plain_weights(state, kind):
            found.add(child)
    return found


def _check_edits(state: dict[str, Any]) -> None:
    """Attributes that a module's forward reads. Pruned heads need nothing: their number follows from the weights."""
    refuse("scaling" not in state, "its activation is a function of its own")
    size = state["attention_head_size"]
    refuse(state["scaling"] != size**-0.5, "its attention has a scale of its own")
    refuse(state["is_causal"], "its attention is causal")
    refuse(size > MAX_HEAD_SIZE, f"its heads are wider than {MAX_HEAD_SIZE}")


def _has_plain_weights(state: dict[str, Any], kind: type) -> bool:
    weights = state[PARAMETERS] or state
    if kind is nn.Embedding:
        usual = not (state["sparse"] or state["scale_grad_by_freq"] or state["max_norm"])
    else:
        usual = type(weights.get("bias")) in WEIGHTS
    return usual and type(weights.get("weight")) in WEIGHTS


def has_stock_embeddings(base_model: Any) -> bool:
    """Otherwise they are called, on padded tensors."""
    projection = projection_of(base_model)
    try:
        plain = not must_call({"embeddings": base_model.embeddings})
    except Unsupported:
        return False
    return plain and (projection is None or (type(projection) is nn.Linear and not has_hooks(projection)))


def masked_lm_calls(model: Any) -> set[nn.Module]:
    """`must_call` for the masked-LM head, whose loss must be plain cross-entropy."""
    family = family_of(model)
    if family.masked_lm_loss is not None:
        loss = getattr(model, family.masked_lm_loss)
        check_known(loss, [nn.CrossEntropyLoss])
        settings = (loss.weight, loss.ignore_index, loss.reduction, loss.label_smoothing)
        refuse(settings[0] is not None or settings[1:] != (-100, "mean", 0), "it has a loss of its own")
    names = {step.partition(".")[0] for step in family.masked_lm if isinstance(step, str)}
    return must_call({name: getattr(model, name) for name in names})


def reads_first_only(model: Any, step: Any) -> bool:
    """Whether a head that starts with `step` sees nothing but each sequence's first position."""
    if step not in vars(model)[CHILDREN]:
        # A line of transformers' own forward, or the pooler, which the base model checks.
        return True
    reader = getattr(model, step)
    # PEFT trains a copy of a classifier, and keeps both in a wrapper.
    readers = [reader.original_module, *reader.modules_to_save.values()] if hasattr(reader, "modules_to_save") else []
    try:
        _check_hooks(reader)
        for module in readers or [reader]:
            check_known(module)
    except Unsupported:
        return False
    return getattr((readers or [reader])[0], "summary_type", "first") == "first"
