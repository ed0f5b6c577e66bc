"""The cosine basis of images, which is separable: one small matrix for each axis."""

import numpy as np
import scipy.fft
import torch
from torch import Tensor


def cosine_waves(size: int, device: torch.device) -> Tensor:
    """Row k is the orthonormal DCT-II wave of frequency k."""
    return torch.tensor(scipy.fft.dct(np.eye(size), norm="ortho", axis=0), dtype=torch.float32, device=device)
