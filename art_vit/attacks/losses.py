"""What gradient attacks differentiate."""

import torch
from torch import Tensor


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Of the labels. The gradient points as that of the log-probability does, but does not vanish on a sure model."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
