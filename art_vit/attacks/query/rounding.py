"""Whether a random defence's noise is so much larger than bfloat16's rounding that an attack may use bfloat16."""

import torch
from torch import Tensor

from art_vit.estimators.oracle import Oracle
from art_vit.randomness import seeded

# The three answers are paid for like any others, so a small budget is not spent on them.
LEAST_BUDGET = 100
_NB_IMAGES = 8
_NB_CLASSES = 5
# Rounding of this size adds 5% to the noise that the attack must overcome anyway.
_LARGEST_SHARE = 1 / 3


def noise_drowns_rounding(oracle: Oracle, images: Tensor) -> bool:
    """Asks about a few images three times: on two draws of the defence, and on the first again in half precision."""
    images = images[:_NB_IMAGES]
    ids = torch.arange(len(images), device=images.device)

    def ask(draw: int, exact: bool) -> Tensor:
        with seeded(draw, "rounding"):
            return oracle.logits(ids, images, exact=exact, within_budget=True)[1][:, 0]

    first = ask(0, True)
    second = ask(1, True)
    rounded = ask(0, False)
    leading = first.topk(min(_NB_CLASSES, first.shape[1])).indices
    noise, rounding = ((other - first).gather(1, leading).var(1) for other in (second, rounded))
    # Image by image, so that one which the defence shakes hard does not speak for the others. NaN refuses.
    return bool((rounding / (noise / 2)).quantile(0.5) < _LARGEST_SHARE**2)
