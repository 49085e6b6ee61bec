"""What only happens on CUDA devices."""

import pytest
import torch
import transformers
from torch import nn

import fastbert
from tests.hf.models import batch, pair, results


@pytest.mark.gpu
@pytest.mark.parametrize(
    "load",
    [
        lambda folder: fastbert.BertModel.from_pretrained(folder, device_map="cuda"),
        lambda folder: fastbert.fuse(transformers.BertModel.from_pretrained(folder)).cuda(),
    ],
    ids=["from_pretrained", "fuse"],
)
def test_no_kernel_comes_from_the_hub(load, tmp_path, monkeypatch):
    kernels = pytest.importorskip("kernels")
    if not hasattr(kernels, "LayerRepository"):
        pytest.skip("without Hugging Face's package, `kernels` is this project's folder")
    monkeypatch.setattr(kernels.LayerRepository, "load", lambda _: pytest.fail("a kernel was fetched"))
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    stock, inputs = pair("BertModel", num_hidden_layers=1)[0], batch("BertModel")
    stock.save_pretrained(tmp_path)
    torch.testing.assert_close(load(tmp_path).train().eval()(**inputs).pooler_output, stock(**inputs).pooler_output)


@pytest.mark.two_gpus
@pytest.mark.parametrize("name", ["BertForMaskedLM", "BertForSequenceClassification"])
def test_data_parallel_replicas_give_the_gradient_of_the_whole_batch(name, monkeypatch):
    def copies(tensors, devices):
        return [[tensor.to(device) for tensor in tensors] for device in devices]

    # The null GPU has no NCCL between the devices of one process.
    monkeypatch.setattr(torch.cuda.nccl, "is_available", lambda _: False)
    monkeypatch.setattr(nn.parallel.comm, "broadcast_coalesced", copies)
    (stock, fused), inputs = pair(name, num_hidden_layers=1), batch(name)
    expected, items = results(stock, inputs), (inputs["labels"] != -100).sum().expand(2, 1)
    nn.DataParallel(fused)(**inputs, num_items_in_batch=items).loss.sum().backward()
    for key, parameter in fused.named_parameters():
        torch.testing.assert_close(parameter.grad, expected[key], rtol=1e-4, atol=1e-5)
