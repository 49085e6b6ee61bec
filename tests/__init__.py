import os
import sys

import torch

# The kernels run on a GPU where there is one, and in Triton's interpreter otherwise.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The null GPU executes the compiled kernels on the CPU, so it takes the smaller sizes.
REAL_GPU = DEVICE.type == "cuda" and "nullgpu" not in sys.modules


def importing_from(folder):
    """An environment that finds `folder` first. An offline host has its wheels on PYTHONPATH, so that stays."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
