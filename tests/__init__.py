import os

import torch

# The kernels run on a GPU where there is one, and in Triton's interpreter otherwise.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def importing_from(folder):
    """An environment that finds `folder` first. An offline host has its wheels on PYTHONPATH, so that stays."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
