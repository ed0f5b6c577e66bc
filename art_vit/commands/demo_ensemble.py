"""The demo's second part: SAGA and BalancedSAGA on the ViT and the ResNet together."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from art_vit.attacks import SAGA, BalancedSAGA
from art_vit.commands import aligned
from art_vit.commands.demo_scenes import Scene
from art_vit.estimators import Ensemble
from art_vit.estimators.views import Answers
from art_vit.evaluation import ensemble_outcome
from art_vit.reports.html import attention_uri, image_uri, perturbation_uri
from art_vit.threats import Ball

_IMAGES_SHOWN = 4
_BATCH_SIZE = 32
_COLUMNS = {
    "member 0": "Fools the ViT",
    "member 1": "Fools the ResNet",
    "all": "Fools both",
    "random": "Fools one picked at random",
}


@dataclass
class EnsembleShow:
    """`table` starts with its headings. It is empty where there was no image to attack."""

    setting: str
    table: list[list[str]]
    examples: list[dict[str, Any]]

    def __str__(self) -> str:
        return "\n  ".join([self.setting, *aligned(self.table)])


def attack_the_ensemble(scene: Scene) -> EnsembleShow:
    rows = np.arange(len(scene.x))
    for model in scene.cnn, scene.vit:
        rows = rows[Answers(model).labels(scene.x[rows], _BATCH_SIZE) == scene.y[rows]]
        if not len(rows):
            return EnsembleShow(
                "There is no image that both models get right, so the ensemble was not attacked.", [], []
            )
    ensemble = Ensemble([scene.vit, scene.cnn], seed=0)
    eps = scene.ensemble_eps
    x = scene.x[rows]
    y = scene.y[rows]
    table = [["Attack", *_COLUMNS.values()]]
    attacked = {}
    steps = scene.ensemble_steps
    for attack in SAGA(ensemble, eps, steps, weights=[0.9, 0.1]), BalancedSAGA(ensemble, eps, steps):
        name = type(attack).__name__
        attacked[name] = attack.generate(x, y)
        shares = ensemble_outcome(ensemble, attacked[name], y).shares
        table.append([name, *(str(shares[key]) for key in _COLUMNS)])
    setting = (
        f"An attacker who has both {scene.vit_name} and {scene.cnn_name} looks for one image that fools the two. SAGA "
        "blends their gradients with fixed weights, here 0.9 and 0.1, and BalancedSAGA finds the weights as it goes. "
        f"Each takes {steps} steps within {Ball(eps)}. The figures are shares of the {len(x)} images "
        "that both models get right, with 95% intervals."
    )
    examples = [
        _example(scene, row, {name: x_adv[place] for name, x_adv in attacked.items()})
        for place, row in enumerate(rows[:_IMAGES_SHOWN])
    ]
    return EnsembleShow(setting, table, examples)


def _example(scene: Scene, row: int, attacked: dict[str, np.ndarray]) -> dict[str, Any]:
    clean = scene.x[row]
    label = scene.y[row]
    balanced = attacked["BalancedSAGA"]
    class_names = [name.split(",")[0] for name in scene.vit.class_names or []]

    def picture(title: str, uri: str, answered: np.ndarray | None = None) -> dict[str, Any]:
        models = {} if answered is None else {"ViT": (scene.vit, answered), "ResNet": (scene.cnn, answered)}
        found = {name: Answers(model).labels(image[None], 1)[0] for name, (model, image) in models.items()}
        return {"title": title, "uri": uri, "answers": [(n, class_names[a], a != label) for n, a in found.items()]}

    before, after = scene.vit.attention_rollout(np.stack([clean, balanced]))
    pictures = [
        picture("Clean", image_uri(clean), clean),
        picture("Attention, clean", attention_uri(clean, before)),
        *(picture(name, image_uri(image), image) for name, image in attacked.items()),
        picture("BalancedSAGA's change", perturbation_uri(clean, balanced)),
        picture("Attention, after it", attention_uri(balanced, after)),
    ]
    return {"name": scene.names[row], "label": class_names[label], "pictures": pictures}
