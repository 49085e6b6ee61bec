"""One of two CPU ranks. Each way of sharing a step must give that of transformers' model on the whole batch."""

import os
import sys
import warnings

import deepspeed
import torch
import torch.distributed as dist

from fastbert import SlowPathWarning
from tests.hf.models import batch, pair, results, trainer

NAME = "BertForMaskedLM"


def models():
    """The fused model, transformers' weights with their gradients, and the batch."""
    torch.manual_seed(0)
    stock, fused = pair(NAME)
    torch.manual_seed(2)
    inputs = batch(NAME)
    results(stock, inputs)
    return dict(stock.named_parameters()), fused, inputs


def check_ddp():
    expected, fused, inputs = models()
    parallel, rank = torch.nn.parallel.DistributedDataParallel(fused), dist.get_rank()
    items = (inputs["labels"] != -100).sum() / 2
    # In each pass one of the ranks has no label.
    for owner in range(2):
        share = {key: value.chunk(2)[rank] for key, value in inputs.items()}
        share["labels"] = share["labels"].masked_fill(torch.tensor(owner != rank), -100)
        parallel(**share, num_items_in_batch=items).loss.backward()
    for name, parameter in fused.named_parameters():
        torch.testing.assert_close(parameter.grad, expected[name].grad)


def check_deepspeed(stage, folder):
    expected, fused, _ = models()
    batches = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000}
    config = dict.fromkeys(batches, "auto") | {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    # Accelerate deals out no data under DeepSpeed on CPUs, so each rank takes all four examples.
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    run = trainer(fused, NAME, folder, deepspeed=config, use_cpu=False, **sizes)
    run.train()
    assert run.model_wrapped.zero_optimization_stage() == stage and run.model_wrapped.world_size == 2
    with deepspeed.zero.GatheredParameters(list(fused.parameters())):
        for name, parameter in fused.named_parameters():
            torch.testing.assert_close(parameter.data, expected[name].data - 0.5 * expected[name].grad)


if __name__ == "__main__":
    warnings.simplefilter("error", SlowPathWarning)
    # DeepSpeed would compile this on its first start. Reading the table would first try the compiler on every op.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/ranks", rank=int(os.environ["RANK"]), world_size=2)
    check_ddp()
    for stage in (2, 3):
        check_deepspeed(stage, sys.argv[1])
    dist.destroy_process_group()
