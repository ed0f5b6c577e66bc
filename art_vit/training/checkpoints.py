"""The file from which an interrupted training goes on. docs/hardening.md states its format."""

import pickle
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from art_vit.errors import UserError
from art_vit.files import replacing
from art_vit.models.digests import digest_of
from art_vit.training.parts import Weights
from art_vit.training.recipe import Recipe
from art_vit.training.watch import Check, Watch

FORMAT = 2


@dataclass
class Checkpoint:
    """The state of a training after some steps.

    :param identity: All that the result depends on apart from the weights: the settings, the data and the defences.
    :param start: The digest of the starting weights. It is None where an earlier format did not record them.
    :param losses: The loss of each step so far.
    """

    identity: dict[str, Any]
    start: str | None
    recipe: Recipe
    losses: list[float]
    model: Weights
    optimizer: dict[str, Any]
    scaler: dict[str, Any]
    watch: Watch | None

    def save(self, path: Path) -> None:
        state = {"format": FORMAT, **vars(self), "recipe": asdict(self.recipe)}
        if self.watch:
            state["watch"] = vars(self.watch) | {"checks": [tuple(check) for check in self.watch.checks]}
        with replacing(path) as file:
            torch.save(state, file)

    def check_belongs_to(self, path: Path, identity: dict[str, Any], weights: Weights) -> None:
        """Refuse other settings, other data, and a model that has neither the starting weights nor those reached."""
        changed = [f"`{name}`" for name in identity if identity[name] != self.identity.get(name)]
        if changed:
            raise UserError(
                f"{path} was made with other values of {', '.join(changed)}. Restore them, or train somewhere else."
            )
        is_same_shape = _shapes(self.model) == _shapes(weights)
        if not is_same_shape or (self.start and digest_of(weights) not in (self.start, digest_of(self.model))):
            raise UserError(
                f"{path} was made with another model, or from other starting weights. Give the model that it started "
                "from, or train somewhere else."
            )


def load_checkpoint(path: Path, migrate: Callable[[dict[str, Any]], dict[str, Any]]) -> Checkpoint:
    """`migrate` turns the contents of a file in format 1 into those of the present format."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, IndexError, KeyError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged, or is not a checkpoint. Move it away to start again.") from error
    if not isinstance(state, dict) or state.get("format") not in (1, FORMAT) or "optimizer" not in state:
        raise UserError(f"{path} is not a fine-tuning checkpoint in format 1 or {FORMAT}. Train somewhere else.")
    state = migrate(state) if state["format"] == 1 else state
    del state["format"]
    state["recipe"] = Recipe(**state["recipe"])
    if watch := state["watch"]:
        state["watch"] = Watch(**watch | {"checks": [Check(*check) for check in watch["checks"]]})
    return Checkpoint(**state)


def _shapes(weights: Weights) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}
