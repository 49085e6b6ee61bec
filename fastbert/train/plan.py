"""How a step will be computed on this machine: in how many passes, keeping what, and from graphs or not."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fastbert.device.machine import device_seconds
from fastbert.errors import require
from fastbert.model.families import family_of, layers_of
from fastbert.train.ranks import Ranks
from fastbert.train.settings import EngineSettings
from fastbert_kernels.backend import backend_for, from_ampere_on
from fastbert_kernels.blocks.fused_layer import runs_fused
from fastbert_kernels.cross_entropy.reference import CHUNK_LOGITS

# Beyond these a larger pass is no faster.
MOST_TOKENS = {"cuda": 32_768, "cpu": 4096}
# For CUDA's context and workspaces, and as much again for NCCL's buffers.
RESERVED_BYTES = 1 << 30
# The rest is lost to the allocator's fragments.
USABLE_SHARE = 0.9
# Graphs keep a pass's memory in a pool, which sizes share imperfectly, and a new size first runs outside it.
GRAPH_PASSES = 2.5
# The top layers never recompute: their backward comes first, and would take most of the saving back.
KEPT_LAYERS = 2


class Load(NamedTuple):
    """What a run's examples are like."""

    most_tokens: int
    mean_tokens: float
    """In one example."""
    label_share: float = 0.0
    """Of the tokens, those that the masked-LM head sees."""


@dataclass(frozen=True)
class Plan:
    dtype: torch.dtype
    zero: int | None
    """The ZeRO stage, or None for no DeepSpeed."""
    passes: int
    micro_size: int
    offload: bool = False
    recompute: bool = False
    """Save less for backward, at about 3% of the time."""
    whole_gradients: bool = True
    """Sum the passes' gradients on each rank and reduce them once a step. Otherwise each pass's are reduced."""
    graphs: bool = False


class Footprint:
    """An estimate of a rank's device memory, from the shapes of a model that has not been flattened."""

    def __init__(self, model: Any, settings: EngineSettings, ranks: Ranks, load: Load) -> None:
        layers, family = layers_of(model.base_model), family_of(model)
        self.layers, self.block, self.shape = len(layers), family.block, family.layer_shape(model.config)
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        self.layer_parameters = sum(parameter.numel() for parameter in layers[0].parameters())
        self.other_parameters = self.parameters - self.layers * self.layer_parameters
        self.vocabulary = model.get_input_embeddings().num_embeddings
        self.settings, self.ranks, self.load = settings, ranks.count, load
        self.kernels = runs_fused(ranks.device)

    def gradients(self, plan: Plan) -> float:
        if plan.zero == 3 or not plan.whole_gradients:
            return 4 * (self.parameters / self.ranks + self.other_parameters + 2 * self.layer_parameters)
        return self.parameters * (4 if plan.passes > 1 or self.ranks > 1 else plan.dtype.itemsize)

    def state(self, plan: Plan) -> float:
        """Weights, gradients and the optimizer's three tensors."""
        gathered = self.other_parameters + 4 * self.layer_parameters
        weights = self.parameters / self.ranks + gathered if plan.zero == 3 else self.parameters
        resident = max(self.other_parameters, self.layer_parameters) if self.settings.offload else self.parameters
        return weights * plan.dtype.itemsize + self.gradients(plan) + 12 * resident / (self.ranks if plan.zero else 1)

    def one_pass(self, plan: Plan) -> float:
        """At its peak, when backward begins, with every example at its longest."""
        size, shape, length = plan.dtype.itemsize, self.shape, self.load.most_tokens
        tokens = plan.micro_size * length * (1.125 if plan.graphs else 1)
        if self.kernels:
            recomputing = max(0, self.layers - KEPT_LAYERS) / self.layers if plan.recompute else 0
            whole, less = (self.block.saved_bytes(shape, size, length, recompute) for recompute in (False, True))
            layer = whole - recomputing * (whole - less)
        else:
            # PyTorch's attention is padded, under graphs to a power of two from 128.
            padding = max(2, 128 / length) if plan.graphs else 1
            layer = self.block.reference_saved_bytes(shape, size, padding)
        inputs = self.layers * shape.width * size
        stack = inputs + layer if self.settings.activation_checkpointing else self.layers * layer
        # One layer's gradients are seven eighths of what it saves.
        backward = self.block.saved_bytes(shape, size, 0, False) * 7 / 8
        logits = min(tokens * self.load.label_share * self.vocabulary, CHUNK_LOGITS)
        head = logits * (3 * size if self.kernels else size + 12)
        # The tables' gradients: from the lookups, from the decoder in fp32, and their sum.
        return tokens * (stack + backward) + head + self.other_parameters * (2 * size + 4)

    def total(self, plan: Plan) -> float:
        if not plan.graphs:
            return self.state(plan) + self.one_pass(plan)
        # Checking a graph takes a copy of the gradients.
        return self.state(plan) + GRAPH_PASSES * self.one_pass(plan) + self.gradients(plan)


def usable_memory(ranks: Ranks) -> float:
    """On the rank that has least. It is the same on every start, unless other programs are using the card."""
    if ranks.device.type != "cuda":
        return float("inf")
    free, total = torch.cuda.mem_get_info(ranks.device)
    ours = free + torch.cuda.memory_reserved(ranks.device) - torch.cuda.memory_allocated(ranks.device)
    return USABLE_SHARE * min(ranks.gather(min(ours, total - RESERVED_BYTES * min(ranks.count, 2))))


def zero_stage(settings: EngineSettings, ranks: Ranks) -> int | None:
    if settings.zero is None:
        return 2 if ranks.launched or settings.deepspeed_config else None
    return settings.zero


def layer_traffic_seconds(model: Any, ranks: Ranks, plan: Plan) -> float:
    """What summing a layer's gradients over the GPUs takes, as measured. Every rank must call it."""
    if ranks.count == 1 or ranks.device.type != "cuda":
        return 0.0
    size = sum(parameter.numel() for parameter in layers_of(model.base_model)[0].parameters())
    gradient = torch.zeros(size, device=ranks.device)
    # The first also makes the connections.
    seconds = min(device_seconds(lambda: (ranks.sum(gradient) for _ in range(4))))
    # ZeRO's reduce-scatter is half of an all-reduce.
    return max(ranks.gather(seconds)) / (2 if plan.zero else 1)


def plan_training(
    model: Any, settings: EngineSettings, ranks: Ranks, load: Load, graph_tokens: int = 0, traffic_tokens: int = 0
) -> Plan:
    """The fewest passes that fit.

    A layer takes the host as long as `graph_tokens` take the device, and sending its gradients as `traffic_tokens`.
    """
    on_gpu, ordered = ranks.device.type == "cuda", settings.cuda_graphs is True
    require(on_gpu or not ordered, "--cuda_graphs true needs a GPU")
    too_old = on_gpu and backend_for(ranks.device) == "triton" and not from_ampere_on(ranks.device)
    require(not too_old, "the kernels need a card from Ampere on: unset FASTBERT_BACKEND")
    footprint, memory = Footprint(model, settings, ranks, load), usable_memory(ranks)
    share = -(-settings.batch_size // ranks.count)
    largest = settings.micro_batch_size or max(1, MOST_TOKENS[ranks.device.type] // load.most_tokens)
    stage = zero_stage(settings, ranks)
    plan = Plan(ranks.dtype(settings.precision), stage, 1, share, settings.offload, graphs=ordered)
    if stage == 2 and ranks.count > 1 and not ordered and footprint.state(plan) > memory / 2:
        plan = replace(plan, whole_gradients=False)

    for passes in range(-(-share // largest), share + 1):
        plan = replace(plan, passes=passes, micro_size=-(-share // passes), recompute=False)
        if footprint.total(plan) <= memory:
            break
        plan = replace(plan, recompute=footprint.kernels)
        if footprint.total(plan) <= memory or settings.micro_batch_size:
            break

    captured = replace(plan, graphs=True)
    possible = on_gpu and stage != 3 and plan.whole_gradients and not settings.activation_checkpointing
    # Graphs spare the device its waits for the host. But no gradient is sent until a captured backward has ended.
    waits = plan.passes * (graph_tokens - plan.micro_size * load.mean_tokens)
    wanted = settings.cuda_graphs == "auto" and waits > traffic_tokens
    return captured if possible and wanted and footprint.total(captured) <= memory else plan


def inference_tokens(model: Any, ranks: Ranks, dtype: torch.dtype) -> int:
    """For a pass with no backward, which holds about two layers' activations. Half the room is left to the heads."""
    footprint = Footprint(model, EngineSettings(), ranks, Load(0, 0))
    token = 2 * footprint.block.saved_bytes(footprint.shape, dtype.itemsize, 0, False)
    fitting = (usable_memory(ranks) - footprint.parameters * dtype.itemsize) / 2 / token
    return max(1, int(min(MOST_TOKENS[ranks.device.type], fitting)))
