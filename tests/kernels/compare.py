"""Holds a kernel to PyTorch's own error against float64."""

import torch

from fastbert_kernels import dropout
from fastbert_kernels.blocks.bert import reference
from fastbert_kernels.blocks.bert.block import BERT
from fastbert_kernels.blocks.block import Call, Settings
from fastbert_kernels.blocks.fused_layer import draw_seeds
from fastbert_kernels.blocks.reference_layer import ops_with_kernel_masks
from fastbert_kernels.sequences import AttentionLayout
from tests import DEVICE

SEED = 7
# A result of a softmax or a norm in fp32 passes about this many roundings of 2^-24 each, with the approximate
# exponential or root counted twice. Over a few values PyTorch may round nearly all of them the right way by luck.
FP32_ROUNDINGS = 8


def randn(*shape, scale=1.0):
    return torch.randn(shape, device=DEVICE) * scale


def bounds(lengths):
    return torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()


def mask(rate, rows, width, heads=None):
    """The mask of the first op that runs after `torch.manual_seed(SEED)`."""
    if not rate:
        return None
    torch.manual_seed(SEED)
    seed = dropout.draw_seed(DEVICE, rate)
    if heads is None:
        return dropout.kernel_mask(seed, rate, range(rows), width)
    return torch.stack([dropout.kernel_mask(seed, rate, range(rows), width, head) for head in range(heads)])


def _as_the_kernel_drops():
    return ops_with_kernel_masks(draw_seeds(BERT._replace(sublayers=[None]), [[Settings(0.5, 0)]], DEVICE)[0][0])


def reference_attention_block(x, weights, sequences, heads, context=None, attention_dropout_p=0.0, dropout_p=0.0):
    tokens, keys = context or (None, sequences)
    call = Call(Settings(dropout_p, 1e-12, x.shape[1] // heads, attention_dropout_p), AttentionLayout(sequences, keys))
    return reference.attention(x, tokens, weights, call, _as_the_kernel_drops())


def reference_feed_forward_block(x, weights, dropout_p=0.0):
    return reference.feed_forward(x, None, weights, Call(Settings(dropout_p, 1e-12), None), _as_the_kernel_drops())


def run(function, inputs, dtype, wide=False, grad_scale=1.0):
    """The output and every input's gradient. `wide` computes in float64 from the same rounded values."""
    leaves = [x.detach().to(dtype).to(torch.float64 if wide else dtype).requires_grad_() for x in inputs]
    torch.manual_seed(SEED)
    out = function(*leaves)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(dtype).to(out) * grad_scale
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def assert_as_exact_as_pytorch(kernel, reference, inputs, dtype, grad_scale=1.0, roundings=0):
    """Within 2x (output) and 3x (gradients) of the reference's error, in the largest error and in the norm.

    An error of up to `roundings` roundings to fp32 always passes.
    """
    ours, theirs = (run(function, inputs, dtype, grad_scale=grad_scale) for function in (kernel, reference))
    truth = run(reference, inputs, dtype, wide=True, grad_scale=grad_scale)
    for index, (our, their, true) in enumerate(zip(ours, theirs, truth, strict=True)):
        assert (our.dtype, our.shape) == (their.dtype, their.shape)
        for order in (2, torch.inf):
            our_error, their_error = (torch.linalg.vector_norm(x - true, order).item() for x in (our, their))
            floor = roundings * 2.0**-24 * torch.linalg.vector_norm(true, order).item()
            assert our_error <= max((3 if index else 2) * their_error, floor), f"result {index}, norm {order}"
