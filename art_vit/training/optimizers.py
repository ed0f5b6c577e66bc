"""The optimizers of plain and of adversarial fine-tuning, and their schedule."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_WARM_UP = 0.05
# The gradients grow with the radius, so their scale needs a short memory.
_QUICK_BETAS = (0.9, 0.95)
# The root mean square of a typical step of AdamW, at a learning rate of 1.
_ADAM_STEP = 0.2
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


def learning_rate_at(step: int, total: int, peak: float) -> float:
    """A warm-up over the first twentieth of the steps, and cosine decay."""
    return peak * min(1, (step + 1) / (_WARM_UP * total)) * math.cos(step / total * math.pi / 2) ** 2


def adamw(
    weights: Sequence[Tensor], weight_decay: float, stem_rate: float, is_adversarial: bool
) -> torch.optim.Optimizer:
    """The first convolution's group has `stem_rate` as its `factor`, by which its learning rate is to be multiplied."""
    stem = next((weight for weight in weights if weight.dim() == 4 and stem_rate != 1), None)
    groups = _groups([weight for weight in weights if weight is not stem], weight_decay)
    if stem is not None:
        groups.append({"params": [stem], "weight_decay": weight_decay, "factor": stem_rate})
    return torch.optim.AdamW(groups, betas=_QUICK_BETAS) if is_adversarial else torch.optim.AdamW(groups)


class Muon(torch.optim.AdamW):
    """Muon for the hidden layers' matrices, and AdamW for the head and all other weights.

    Muon steps along the momentum with all its singular values made equal. The step is scaled to the size of AdamW's,
    so that one learning rate serves both. The classes of torch and timm work in bfloat16, which is many times slower
    on most CPUs. Jordan et al. 2024, https://kellerjordan.github.io/posts/muon/
    """

    def __init__(self, model: nn.Module, nb_classes: int, weight_decay: float) -> None:
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        hidden = {layer.weight for layer in layers if len(layer.weight) != nb_classes}
        hidden |= {layer.in_proj_weight for layer in model.modules() if isinstance(layer, nn.MultiheadAttention)}
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        matrices = {"params": [weight for weight in weights if weight in hidden], "weight_decay": weight_decay}
        others = _groups([weight for weight in weights if weight not in hidden], weight_decay)
        super().__init__([matrices, *others], betas=_QUICK_BETAS)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            renewal = 1 - group["betas"][0]
            if not state:
                # AdamW loads no state that lacks a step.
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            state["momentum"].lerp_(weight.grad, renewal)
            ahead = state["momentum"].lerp(weight.grad, renewal).flatten(1)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            size = group["lr"] * _ADAM_STEP * max(ahead.shape) ** 0.5
            weight.sub_(orthogonalised(ahead).reshape(weight.shape), alpha=size)
            weight.grad = None  # AdamW passes over it
        super().step()


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors with singular values near 1, by Newton–Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix.float() / matrix.float().norm().clamp_min(1e-12)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = a * x + (c * gram @ gram + b * gram) @ x
    return x


def _groups(weights: Sequence[Tensor], weight_decay: float) -> list[dict[str, Any]]:
    return [
        {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
    ]
