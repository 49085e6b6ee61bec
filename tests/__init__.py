import torch

# The kernels run on a GPU where there is one, and in Triton's interpreter otherwise.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
