"""Pictures of what the attacks did."""

from dataclasses import dataclass

import numpy as np

from art_vit.reports.html import attention_uri, image_uri, perturbation_uri
from art_vit.studies import Run
from art_vit.studies.results import CellResult

_MAX_EXAMPLES = 8


@dataclass
class Picture:
    uri: str
    caption: str
    is_wrong: bool = False


def examples(run: Run) -> dict[str, list[Picture]]:
    """One row for each model and attack, from its first setting that has one."""
    chosen: dict[tuple[str, str], CellResult] = {}
    for result in run.select("attack"):
        is_wanted = (result.cell.model, result.cell.attack) not in chosen and len(chosen) < _MAX_EXAMPLES
        if is_wanted and result.columns["image"][0] == _first_image(run) and result.example:
            chosen[result.cell.model, result.cell.attack] = result
    return dict(_row(run, result) for result in chosen.values())


def _first_image(run: Run) -> int:
    return run.manifest["image_sets"]["attacked"]["indices"][0]


def _row(run: Run, result: CellResult) -> tuple[str, list[Picture]]:
    example = result.example or {}
    row = int(example["row"])
    names = run.manifest["class_names"]
    shown = slice(None) if len(example["clean"]) in (1, 3) else slice(1)
    clean, change = (example[key][shown].astype(np.float32) for key in ("clean", "change"))
    label = result.columns["label"][row]
    (before, after) = example["answers"]

    def called(answer: int) -> str:
        if answer >= result.nb_classes:
            return "another label"
        return "rejected" if answer < 0 else names[answer].split(",")[0] if names else f"class {answer}"

    pictures = [
        Picture(image_uri(clean), f"Clean: {called(before)}", before != label),
        Picture(image_uri(clean + change), f"Attacked: {called(after)}", after != label and after >= 0),
        Picture(perturbation_uri(clean, clean + change), "The change, magnified"),
    ]
    for rollout, caption in zip(example.get("rollout", []), ("Attention, clean", "Attention, attacked"), strict=False):
        pictures.append(Picture(attention_uri(clean, rollout.astype(np.float32)), caption))
    return f"{result.cell} ({result.columns['name'][row]})", pictures
