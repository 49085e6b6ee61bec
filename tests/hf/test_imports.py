import os
import subprocess
import sys
from pathlib import Path

WITHOUT_TRITON = """
import sys
import fastbert

assert "torch" not in sys.modules and "fuse" in dir(fastbert) and not hasattr(fastbert, "BertConfig")
sys.modules["triton"] = None

import os, warnings
import pytest, torch
from fastbert_kernels.backend import backend_for
from tests.hf.models import assert_same, batch, pair

warnings.simplefilter("error", fastbert.SlowPathWarning)
assert_same(*pair("BertForPreTraining"), batch("BertForPreTraining"))
assert "deepspeed" not in sys.modules
os.environ["FASTBERT_BACKEND"] = "auto"
torch.cuda.get_device_capability = lambda device: (9, 0)
with pytest.warns(UserWarning, match="Triton is not installed"):
    assert backend_for(torch.device("cuda")) == "torch"
os.environ["FASTBERT_BACKEND"] = "triton"
with pytest.raises(ImportError, match="Triton is not installed"):
    backend_for(torch.device("cpu"))
"""


def test_the_package_loads_lazily_and_trains_with_no_triton_or_deepspeed():
    environment = {**os.environ, "FASTBERT_BACKEND": "auto", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", WITHOUT_TRITON], check=True, env=environment, cwd=Path(__file__).parents[2])
