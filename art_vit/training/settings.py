"""What a user asks of fine-tuning."""

import math
from dataclasses import dataclass

import numpy as np

from art_vit.checks import check_choice, check_count, check_number
from art_vit.errors import UserError
from art_vit.threats.geometry import norm_order

METHODS = ("fast", "trades", "fare")
_OF_HARDENING = ("norm", "method", "attack_steps", "trades_weight", "held_out")
_LEAST_COUNTS = {"nb_epochs": 1, "batch_size": 1, "max_images": 1, "attack_steps": 1, "held_out": 1, "last_blocks": 0}


@dataclass
class Settings:
    """The options of `finetune`, which describes them. None leaves one to the recipe."""

    nb_epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    weight_decay: float = 0.05
    augment: bool | None = None
    max_images: int | None = None
    last_blocks: int | None = None
    eps: float | None = None
    norm: float | str | None = None
    method: str | None = None
    attack_steps: int | None = None
    trades_weight: float | None = None
    held_out: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        # A checkpoint that held NumPy's numbers would not load with `weights_only`.
        vars(self).update({name: value.item() for name, value in vars(self).items() if isinstance(value, np.generic)})
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name in _OF_HARDENING:
            if name in given and self.eps is None:
                raise UserError(f"`{name}` belongs to adversarial fine-tuning. Give the radius `eps` too.")
        for name in given.keys() & _LEAST_COUNTS:
            check_count(name, given[name], _LEAST_COUNTS[name])
        for name in given.keys() & {"learning_rate", "eps", "trades_weight"}:
            check_number(name, given[name], above=True)
        check_number("weight_decay", self.weight_decay)
        check_count("seed", self.seed, 0)
        if self.eps is not None:
            self.norm = math.inf if self.norm is None else norm_order(self.norm)
            check_choice("norm", self.norm, (math.inf, 2))
        if self.method is not None:
            check_choice("method", self.method, METHODS)
        if self.trades_weight is not None and self.method not in (None, "trades"):
            raise UserError(f"`trades_weight` belongs to the method 'trades', not to {self.method!r}.")

    def chosen_method(self, has_labels: bool) -> str | None:
        """The method of hardening, or None for plain fine-tuning."""
        if self.eps is None:
            if not has_labels:
                raise UserError("Plain fine-tuning needs labels. Give them, or give `eps` to harden without any.")
            return None
        method = self.method or ("trades" if self.trades_weight else "fast" if has_labels else "fare")
        if method != "fare" and not has_labels:
            raise UserError(f"The method {method!r} needs labels. Without them, use 'fare'.")
        if method == "fare" and self.last_blocks == 0:
            raise UserError("FARE trains the layers before the head, so `last_blocks` must be at least 1.")
        return method
