"""`art-vit demo`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from art_vit.attacks import SAGA, BalancedSAGA, Square
from art_vit.commands.demo_scenes import Scene, digit_scene, photograph_scene
from art_vit.defences import PatchPermutation
from art_vit.estimators import Ensemble
from art_vit.estimators.views import Answers
from art_vit.evaluation import ensemble_outcome, evaluate
from art_vit.reports.html import attention_uri, image_uri, perturbation_uri, write_page

_DRAWS = 5
_IMAGES_SHOWN = 8


@dataclass
class _Table:
    title: str
    headings: list[str]
    rows: list[list[str]]
    note: str

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.headings, *self.rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (self.headings, *self.rows)]
        return "\n".join([self.title, *lines, self.note])


def run_demo(
    *,
    data: str | None,
    offline: bool,
    images: int | None,
    queries: int | None,
    out: Path,
    precision: str,
    device: str | None,
) -> None:
    if out.is_dir():
        raise ValueError(f"{out} is a folder. Give --out the name of an HTML file.")
    out.parent.mkdir(parents=True, exist_ok=True)
    scene = (
        digit_scene(images or 64, precision, device)
        if offline
        else photograph_scene(data, images or 4, precision, device)
    )
    ensemble_table, examples = _attack_the_ensemble(scene)
    tables = [ensemble_table, _defend_the_vit(scene, queries or (200 if offline else 50))]
    setting = (
        f"{scene.description} Gradients were taken in {scene.vit.precision} on {scene.vit.device}, "
        "and verdicts in float32."
    )
    shown = [_example(scene, index, examples) for index in range(min(len(scene.x), _IMAGES_SHOWN))]
    write_page(out, "demo.html", setting=setting, tables=tables, examples=shown)
    print("", setting, *tables, f"The page with the images is {out}", sep="\n\n")


def _attack_the_ensemble(scene: Scene) -> tuple[_Table, dict[str, np.ndarray]]:
    ensemble = Ensemble([scene.vit, scene.cnn], seed=0)
    rows, examples = [], {}
    for attack in (SAGA(ensemble, scene.eps, weights=[0.9, 0.1]), BalancedSAGA(ensemble, scene.eps)):
        name = type(attack).__name__
        examples[name] = attack.generate(scene.x, scene.y)
        shares = ensemble_outcome(ensemble, examples[name], scene.y).shares
        rows.append([name, *(str(shares[key]) for key in ("member 0", "member 1", "all", "random"))])
    table = _Table(
        f"White-box attacks on the ensemble: 10 steps, L∞ radius {scene.eps:.3g}",
        ["Attack", "Fools the ViT", "Fools the ResNet", "Fools both", "Fools random selection"],
        rows,
        f"Shares of all {len(scene.x)} images, with 95% intervals. SAGA weighs the ViT 0.9 and the ResNet 0.1.",
    )
    return table, examples


def _defend_the_vit(scene: Scene, queries: int) -> _Table:
    rows = []
    figures = ("clean_accuracy", "robust_accuracy_attacker_view", "robust_accuracy", "robust_accuracy_all_draws")
    for name, defence in {"None": None, "PRPerm 5%": PatchPermutation(0.05)}.items():
        model = scene.vit.with_defences(defence, seed=0)
        attack = Square(model, eps=scene.query_eps, max_queries=queries, seed=0)
        shares = evaluate(model, attack, scene.x, scene.y, draws=_DRAWS, seed=0).shares
        rows.append([name, *(str(shares[figure]) for figure in figures)])
    return _Table(
        f"Square on the ViT: {queries} queries, L∞ radius {scene.query_eps:.3g}",
        [
            "Defence",
            "Clean accuracy",
            "Attack fails, in its own view",
            "On a fresh draw",
            f"On all {_DRAWS} draws",
        ],
        rows,
        f"Shares of all {len(scene.x)} images, with 95% intervals. This shows the method: so few images and queries "
        "say little about the defence.",
    )


def _example(scene: Scene, index: int, examples: dict[str, np.ndarray]) -> dict[str, Any]:
    clean, label = scene.x[index], scene.y[index]
    class_names = [name.split(",")[0] for name in scene.vit.class_names or []]

    def picture(title: str, uri: str, answered: np.ndarray | None = None) -> dict[str, Any]:
        models = {} if answered is None else {"ViT": (scene.vit, answered), "ResNet": (scene.cnn, answered)}
        found = {name: Answers(model).labels(image[None], 1)[0] for name, (model, image) in models.items()}
        return {"title": title, "uri": uri, "answers": [(n, class_names[a], a != label) for n, a in found.items()]}

    balanced = examples["BalancedSAGA"][index]
    before, after = scene.vit.attention_rollout(np.stack([clean, balanced]))
    pictures = [
        picture("Clean", image_uri(clean), clean),
        picture("Attention, clean", attention_uri(clean, before)),
        *(picture(name, image_uri(x_adv[index]), x_adv[index]) for name, x_adv in examples.items()),
        picture("BalancedSAGA's perturbation", perturbation_uri(clean, balanced)),
        picture("Attention, after it", attention_uri(balanced, after)),
    ]
    return {"name": scene.names[index], "label": class_names[label], "pictures": pictures}
