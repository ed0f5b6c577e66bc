"""What gradient attacks differentiate."""

import torch
from torch import Tensor


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """The labels' log-odds. Their gradient points as the log-probability's does, but stays on a sure model."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
