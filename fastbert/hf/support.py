"""What the packed encoder can stand in for. It skips modules, so it must first know that they are the stock ones."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers.activations import GELUActivation
from transformers.models.bert import modeling_bert as stock

from fastbert.model.families import family_of
from fastbert.model.loading import unsupported
from fastbert_kernels.backend import KERNEL_DTYPES, backend_for

# Modules whose whole effect the encoder reproduces from their children.
KNOWN = {
    stock.BertEmbeddings, stock.BertEncoder, nn.ModuleList, stock.BertLayer, stock.BertAttention,
    stock.BertSelfAttention, stock.BertSelfOutput, stock.BertIntermediate, GELUActivation, stock.BertOutput,
    stock.BertPooler, stock.BertOnlyMLMHead, stock.BertPreTrainingHeads, stock.BertLMPredictionHead,
    stock.BertPredictionHeadTransform,
}  # fmt: skip
# Children that treat each token alone. Anything else in their place, such as LoRA, is called on packed rows.
LEAVES = {
    **dict.fromkeys(("query", "key", "value", "dense", "decoder", "seq_relationship"), nn.Linear),
    **dict.fromkeys(("word_embeddings", "position_embeddings", "token_type_embeddings"), nn.Embedding),
    "LayerNorm": nn.LayerNorm,
    "dropout": nn.Dropout,
}
# Hooks that only keep books, and those that fetch a module's weights (ZeRO-3), by where they are defined.
PASSIVE_HOOKS = ("transformers.utils.output_capturing", "torch.utils.module_tracker")
WEIGHT_HOOKS = ("deepspeed.",)

INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds")
OPTIONS = ("output_hidden_states", "use_cache")
ATTENTIONS = ("sdpa", "eager", "flash_attention_2", "flash_attention_3", "flash_attention_4", "flex_attention")


class Unsupported(Exception):
    """Why this call has to run transformers' own code. It is raised before anything is computed."""


def refuse(condition: object, reason: str) -> None:
    if condition:
        raise Unsupported(reason)


def check_call(bert: Any, call: Mapping[str, Any], tokens: Tensor) -> None:
    """`call` holds the arguments that are not None, and `tokens` is its `input_ids` or `inputs_embeds`."""
    config = bert.config
    if reason := unsupported(config, family_of(bert)):
        raise Unsupported(reason)
    for name, value in call.items():
        if name not in INPUTS and name not in OPTIONS and value is not False:
            raise Unsupported(f"it was given {name}")
    for name in ("output_attentions", "is_causal"):
        refuse(name not in call and getattr(config, name, False), f"its config sets {name}")
    refuse(config._attn_implementation not in ATTENTIONS, "it has an attention function of its own")
    if (mask := call.get("attention_mask")) is not None:
        refuse(getattr(mask, "shape", None) != tokens.shape[:2], "its attention_mask is not one value a token")
        refuse(mask.is_meta, "its attention_mask has no values")
    elif (positions := call.get("position_ids")) is not None:
        # Some versions of transformers read these as several sequences in a row, and others do not.
        refuse((positions.diff() != 1).any(), "its position_ids jump, and it has no attention_mask")
    refuse(torch._C._are_functorch_transforms_active(), "it is inside a torch.func transform")
    refuse(tokens.is_cuda and torch.cuda.is_current_stream_capturing(), "a CUDA graph is being captured")
    refuse(backend_for(tokens.device) == "triton" and _dtype(bert) not in KERNEL_DTYPES, "its dtype has no kernels")
    for module in (bert.encoder, bert.pooler):
        if module is not None:
            check_known(module)
    shared = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)
    _fetches_weights(
        "every module", *shared, torch_module._global_backward_hooks, torch_module._global_backward_pre_hooks
    )


def _dtype(bert: Any) -> torch.dtype:
    """transformers asks `parameters()`, and a replica of nn.DataParallel has none."""
    return next(module.weight.dtype for module in bert.modules() if hasattr(module, "weight"))


def _fetches_weights(owner: str, *hooks: Mapping[int, Any]) -> bool:
    """Whether the hooks include ZeRO-3's. A user's hook expects to be called, and on padded tensors."""
    homes = [str(getattr(hook, "__module__", "")) for kind in hooks for hook in kind.values()]
    refuse(any(not home.startswith(PASSIVE_HOOKS + WEIGHT_HOOKS) for home in homes), f"there is a hook on {owner}")
    return any(home.startswith(WEIGHT_HOOKS) for home in homes)


def check_hooks(module: nn.Module) -> bool:
    """Refuse a user's hooks. The answer is whether others make the module's weights unreadable outside its call."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
        return _fetches_weights(f"a {type(module).__name__}", *hooks)
    return False


def check_known(module: nn.Module, known: Container[type] = KNOWN) -> None:
    if type(module) not in known or "forward" in module.__dict__:
        raise Unsupported(f"it has a {type(module).__name__} whose code is not BERT's")
    check_hooks(module)


def must_call(module: nn.Module) -> set[nn.Module]:
    """The leaves under `module` that do more than apply their weights, and every module that holds one."""
    check_known(module)
    found: set[nn.Module] = set()
    for name, child in module._modules.items():
        if child is None:
            continue
        if name not in LEAVES:
            found |= must_call(child)
        elif not _is_plain(child, LEAVES[name]):
            found.add(child)
    return found | {module} if found else found


def _is_plain(leaf: nn.Module, kind: type) -> bool:
    if type(leaf) is not kind or "forward" in leaf.__dict__:
        for part in leaf.modules():
            check_hooks(part)
        return False
    if check_hooks(leaf):
        return False
    if kind is nn.Dropout:
        return True
    weights = leaf._parameters or vars(leaf)
    if kind is nn.Embedding:
        usual = not (leaf.sparse or leaf.scale_grad_by_freq or leaf.max_norm)
    else:
        usual = type(weights.get("bias")) in (nn.Parameter, Tensor)
    return usual and type(weights.get("weight")) in (nn.Parameter, Tensor)


def is_stock(module: nn.Module) -> bool:
    try:
        return not must_call(module)
    except Unsupported:
        return False
