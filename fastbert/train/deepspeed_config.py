"""DeepSpeed's configuration: what follows from the settings, and what a user's own JSON may add."""

import json
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

from fastbert.errors import InputError, require
from fastbert.train.plan import Plan
from fastbert.train.settings import EngineSettings

# Keys that change speed or reporting and never the result.
TUNABLE = (
    "zero_optimization.overlap_comm",
    "zero_optimization.reduce_scatter",
    "zero_optimization.*_bucket_size",
    "zero_optimization.allgather_partitions",
    "zero_optimization.sub_group_size",
    "zero_optimization.stage3_max_*",
    "zero_optimization.stage3_*_threshold",
    "zero_optimization.offload_optimizer.pin_memory",
    "communication_data_type",
    "comms_logger.*",
    "wall_clock_breakdown",
    "steps_per_print",
)
# Keys that a flag decides. A user's JSON may repeat the flag's value, or say "auto".
FLAGS = {
    "train_batch_size": "--batch_size",
    "train_micro_batch_size_per_gpu": "--micro_batch_size",
    "gradient_accumulation_steps": "--batch_size and --micro_batch_size",
    "gradient_clipping": "--max_grad_norm",
    "bf16.*": "--precision",
    "fp16.*": "--precision",
    "zero_optimization.stage": "--zero",
    "zero_optimization.offload_optimizer.device": "--offload",
    "optimizer.*": "--optimizer, --lr, --beta1, --beta2, --eps and --weight_decay",
    "scheduler.*": "--lr, --warmup_steps and --final_lr",
    "activation_checkpointing.*": "--activation_checkpointing",
}


def deepspeed_config(settings: EngineSettings, plan: Plan) -> Any:
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": plan.micro_size,
        "gradient_accumulation_steps": plan.passes,
        # Clipping and loss scaling happen in the fused optimizer step, on the device.
        "gradient_clipping": 0.0,
        "bf16": {"enabled": plan.dtype == torch.bfloat16},
        "fp16": {"enabled": plan.dtype == torch.float16, "loss_scale": 1},
        "communication_data_type": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": plan.zero,
            "overlap_comm": True,
            # Smaller than any flat parameter, which is then reduced where it lies, with no copy into a bucket.
            "reduce_bucket_size": 8,
            "stage3_param_persistence_threshold": 0,
            # Otherwise every layer would stay gathered from forward until backward.
            "stage3_max_reuse_distance": 0,
            # About one layer of BERT-large.
            "stage3_prefetch_bucket_size": 1 << 24,
            "contiguous_gradients": True,
        },
        # This timer waits for the device twice a step.
        "timers": {"throughput": {"enabled": False}},
    }
    if plan.zero == 3:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if settings.deepspeed_config:
        _merge(config, settings)
    return config


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _merge(config: dict[str, Any], settings: EngineSettings) -> None:
    source = f"--deepspeed_config {settings.deepspeed_config}"
    try:
        theirs = json.loads(Path(str(settings.deepspeed_config)).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{source}: {error}") from error
    require(isinstance(theirs, dict), f"{source} must hold a JSON object")
    ours = dict(_leaves(config)) | {
        "train_batch_size": settings.batch_size,
        "gradient_clipping": settings.max_grad_norm,
        "fp16.loss_scale": 0,
        "data_types.grad_accum_dtype": "fp32",
        "zero_optimization.offload_optimizer.device": "cpu" if settings.offload else "none",
        "optimizer.type": settings.optimizer,
    }
    for key, value in _leaves(theirs):
        if value == "auto" or (value.lower() if isinstance(value, str) else value) == ours.get(key, ...):
            continue
        flag = next((flag for pattern, flag in FLAGS.items() if fnmatch(key, pattern)), None)
        require(not flag, f"{source}: {key} = {json.dumps(value)} clashes with {flag}; remove it or set the flag")
        tunable = any(fnmatch(key, pattern) for pattern in TUNABLE)
        require(tunable, f"{source}: {key} is not known to be right with the fused optimizer step; remove it")
        *sections, name = key.split(".")
        section = config
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
