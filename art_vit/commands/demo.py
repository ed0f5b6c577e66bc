"""`art-vit demo`."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path

from art_vit.assessment import Assessment, assess
from art_vit.commands.demo_ensemble import attack_the_ensemble
from art_vit.commands.demo_scenes import VIT, Scene, digit_scene, photograph_scene
from art_vit.defences import PatchPermutation
from art_vit.errors import UserError
from art_vit.evaluation.effort import Effort
from art_vit.reports.assessment_page import verdict_of
from art_vit.reports.html import write_page
from art_vit.reports.next_steps import Commands
from art_vit.reports.verdict import NextStep, Verdict

_SHARE_MOVED = 0.05
_THREAT_MODELS = ("queries", "public_weights", "white_box")
# A query attacker on the demo's budget would let any defence pass.
_REQUIREMENT = "public_weights>=50%"
_USUAL_QUERIES = Effort().max_queries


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
        raise UserError(f"{out} is a folder. Give --out the name of an HTML file.")
    out.parent.mkdir(parents=True, exist_ok=True)
    scene = (
        digit_scene(images or 64, precision, device)
        if offline
        else photograph_scene(data, images or 20, precision, device)
    )
    if images is not None and len(scene.x) < images:
        scene.warnings.append(f"There are only {len(scene.x)} images, of the {images} that were asked for.")
    if queries is not None:
        scene.effort = replace(scene.effort, max_queries=queries)
    results = _assessments(scene)
    verdict = _verdict(scene, results, data)
    ensemble = attack_the_ensemble(scene)
    caution = _caution(scene.effort.max_queries)
    write_page(
        out,
        "demo.html",
        verdict=verdict,
        description=scene.description,
        caution=caution,
        ensemble=ensemble,
        method=_method(scene, results),
    )
    # The warnings of both assessments are printed once, at the end.
    figures = [f"{name}. {replace(result, warnings=[])}" for name, result in results.items()]
    warnings = "\n".join(f"Warning: {text}" for text in [caution, *verdict.warnings])
    print("", scene.description, *figures, ensemble, warnings, f"{verdict.headline} The verdict is {out}", sep="\n\n")


def _assessments(scene: Scene) -> dict[str, Assessment]:
    defences = {"No defence": None, f"With PRPerm {_SHARE_MOVED:.0%}": PatchPermutation(_SHARE_MOVED)}
    results = {}
    for name, defence in defences.items():
        print(f"Assessing {scene.vit_name}. {name}.", file=sys.stderr, flush=True)
        results[name] = assess(
            scene.vit.with_defences(defence, seed=0),
            scene.x,
            scene.y,
            eps=scene.eps,
            require=_REQUIREMENT,
            threat_models=_THREAT_MODELS,
            stop_early=False,
            seed=0,
            verbose=False,
            **vars(scene.effort),
        )
    return results


def _verdict(scene: Scene, results: dict[str, Assessment], photographs: str | None) -> Verdict:
    verdicts = {name: verdict_of(result, name, Commands()) for name, result in results.items()}
    panels = [
        replace(
            panel,
            checks=[replace(check, subject=name) for check in panel.checks],
            untested=panel.untested | {"labels": "That takes thousands of queries, too many for a demo."},
        )
        for name, verdict in verdicts.items()
        for panel in verdict.panels
    ]
    full = ["art-vit", "assess", VIT, "--data", photographs or "my-photos", "--defence", f"PRPerm:{_SHARE_MOVED}"]
    steps = [NextStep("Assess ViT-tiny, or your own model, with more images and at the full budget.", shlex.join(full))]
    warnings = list(scene.warnings)
    for text in dict.fromkeys(text for result in results.values() for text in result.warnings):
        names = [name for name, result in results.items() if text in result.warnings]
        warnings.append(text if len(names) == len(results) else f"{names[0]}. {text}")
    return Verdict(f"How robust is {scene.vit_name}, with and without a defence?", panels, steps, warnings)


def _caution(max_queries: int) -> str:
    who = f"The attacker who only sees the scores gets {max_queries:,} queries for each image and attack"
    if max_queries < _USUAL_QUERIES:
        who += f", not the usual {_USUAL_QUERIES:,}. That is a weak attacker, who makes any model look too strong"
    return f"{who}. Judge the defence by the attackers who have the weights."


def _method(scene: Scene, results: dict[str, Assessment]) -> dict[str, str]:
    effort = scene.effort
    return {
        "The defence": f"PRPerm makes {_SHARE_MOVED:.0%} of the image's patches swap places, afresh for each query.",
        "The attacks": f"They are those that art-vit assess chooses. A gradient attack takes {effort.max_iter} steps, "
        f"and through the defence each step averages {effort.nb_gradients} gradients.",
        "Judging": f"The defended model classifies each image's strongest example afresh, {effort.draws} times.",
        "Spent on assessing": f"{sum(result.passes for result in results.values()):,} passes through a model",
        "Precision": f"Gradients were taken in {scene.vit.precision} on {scene.vit.device}, and verdicts in float32.",
    }
