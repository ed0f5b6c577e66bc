"""A study as a list of cells: one measurement each, described in plain data that can be stored and sent."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from art_vit.evaluation.strength import paper_strengths
from art_vit.models import Pretrained
from art_vit.studies.attack_names import attack_norm, resolved_options, threat_of
from art_vit.studies.model_sources import copy_name, substitute_name
from art_vit.studies.names import DEFENCES, make_defence, split_defences
from art_vit.studies.schema import SECOND_COPY, AttackSection, DefenceSection, Study

MAX_CELLS = 20_000
NO_DEFENCE = "none"
_STRENGTH_NAMES = ("rate", "sigma", "min_size", "period")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


@dataclass
class Cell:
    """`work` is all that decides the result, apart from the weights and the images. The rest names it for readers.

    :param kind: `clean`, `attack`, `transfer`, `ensemble_attacks` or `audit`.
    :param defence: The series, such as `SND`, on which `strength` is one point.
    :param key: A hash of the work and the fingerprints, and the name of the cell's folder.
    """

    kind: str
    model: str
    work: dict[str, Any]
    defence: str = NO_DEFENCE
    strength: str = ""
    attack: str = ""
    radius: str = ""
    threat: str = ""
    key: str = field(default="", compare=False)

    @property
    def setting(self) -> str:
        return f"{self.defence} {self.strength}".strip()

    @property
    def image_set(self) -> str:
        return "clean" if self.kind == "clean" else "attacked"

    @property
    def model_names(self) -> list[str]:
        targets = [self.work["target"], *self.work.get("models", {}).values(), *self.work.get("copies", {}).values()]
        helpers = [self.work.get("bpda"), self.work.get("substitute", {}).get("model")]
        return [member["model"] for target in targets for member in target["members"]] + list(filter(None, helpers))

    def __str__(self) -> str:
        defence = "" if self.defence == NO_DEFENCE else self.setting
        what = self.attack or {"clean": "clean accuracy"}.get(self.kind, self.kind.replace("_", " "))
        return ", ".join(filter(None, [self.model, defence, what, self.radius]))


class Tuner(Protocol):
    """Finds the settings that depend on measurements."""

    def strength(self, target: dict[str, Any], name: str, options: dict[str, Any], drop: float) -> float | None: ...

    def saga_weights(self, target: dict[str, Any], held_out: int, settings: dict[str, Any]) -> list[float] | None: ...


def check_size(study: Study) -> None:
    """Refuse a study that is too large, before any model is loaded."""
    total = 0
    for name in [*study.models, *study.ensembles]:
        defences = [d for d in study.defences if name in (d.models or study.models)]
        settings = 1 + sum(5 if d.strengths == ["paper"] else len(d.strengths or [0]) for d in defences)
        total += settings * (1 + sum(len(a.eps or [0]) for a in study.attacks if name in (a.models or [name])))
    if total > MAX_CELLS:
        raise ValueError(f"The study has {total:,} cells, and the limit is {MAX_CELLS:,}. Split it into several.")


class Planner:
    """Without a `tuner`, default settings stand in for those that need measurements."""

    def __init__(self, study: Study, models: Mapping[str, Pretrained], tuner: Tuner | None = None) -> None:
        self._study, self._models, self._tuner = study, models, tuner
        self.notes: list[str] = []

    def cells(self) -> list[Cell]:
        unique: dict[tuple[str, ...], Cell] = {}
        for cell in [*self._grid(), *self._transfers(), *self._comparisons(), *self._audits()]:
            cell.work.setdefault("draws", self._study.draws)
            first = unique.setdefault((cell.kind, cell.model, cell.setting, cell.attack, cell.radius), cell)
            if digest(first.work) != digest(cell.work):
                raise ValueError(f"Two different cells are both called '{cell}'. Give one a `label`, or remove it.")
        return list(unique.values())

    def _grid(self) -> Iterator[Cell]:
        study = self._study
        for model in [*study.models, *study.ensembles]:
            settings: list[tuple[str, str, dict[str, Any]]] = [(NO_DEFENCE, "", self._target(model))]
            for defence in study.defences:
                if model in (defence.models or study.models):
                    settings += self._settings(model, defence)
            for series, strength, target in settings:
                yield self._clean(model, series, strength, target)
                for section in study.attacks:
                    if model in (section.models or [model]):
                        yield from self._attacks(section, Cell("attack", model, {"target": target}, series, strength))

    def _clean(self, model: str, series: str, strength: str, target: dict[str, Any]) -> Cell:
        return Cell("clean", model, {"target": target, "draws": self._study.clean_draws}, series, strength)

    def _target(self, name: str, defences: list[dict[str, Any]] | None = None) -> dict[str, Any]:
        """Defences on an ensemble go to each member, after its own."""
        ensemble = self._study.ensembles.get(name)
        if ensemble is None:
            return {"members": [{"model": name, "defences": defences or []}]}
        members = [
            {"model": member.model, "defences": self._parts(member.model, member.defence) + (defences or [])}
            for member in ensemble.members
        ]
        return {"members": members, "rule": ensemble.rule, "input_shape": ensemble.input_shape}

    def _shape(self, target: dict[str, Any]) -> tuple[int, ...]:
        return target.get("input_shape") or self._models[target["members"][0]["model"]].input_shape

    def _side(self, model: str) -> int:
        first = self._study.ensembles[model].members[0].model if model in self._study.ensembles else model
        return min(self._models[first].input_shape[1:])

    def _parts(self, model: str, text: str, strength: Any = None, options: Any = None) -> list[dict[str, Any]]:
        """`strength` goes to the parts that have none, and `options` to the first part."""
        parts = []
        for position, (name, own) in enumerate(split_defences(text)):
            given = dict(options or {}) if position == 0 else {}
            defence = make_defence(name, strength if own is None else own, self._side(model), **given)
            value = next(getattr(defence, key) for key in _STRENGTH_NAMES if hasattr(defence, key))
            parts.append({"name": name, "strength": list(value) if _is_list(value) else value, "options": given})
        return parts

    def _settings(self, model: str, section: DefenceSection) -> Iterator[tuple[str, str, dict[str, Any]]]:
        for strength in self._strengths(model, section):
            if parts := self._parts(model, section.name, strength, section.options):
                series = section.label or _labelled("+".join(part["name"] for part in parts), section.options)
                yield series, _strength_text(parts), self._target(model, parts)

    def _strengths(self, model: str, section: DefenceSection) -> list[Any]:
        names = [name for name, own in split_defences(section.name) if own is None]
        if section.max_drop is not None:
            if model in self._study.ensembles:
                raise ValueError(f"`max_drop` works on single models, and {model} is an ensemble. Give `strengths`.")
            paper_strengths(DEFENCES[names[0]], self._side(model))
            if self._tuner is None:
                return [None]
            found = self._tuner.strength(self._target(model), names[0], section.options, section.max_drop)
            if found is None:
                self.notes.append(
                    f"{names[0]} on {model} is left out: even its weakest setting costs more than "
                    f"{section.max_drop * 100:g} points of clean accuracy."
                )
            return [] if found is None else [found]
        if section.strengths != ["paper"]:
            return section.strengths or [None]
        ranges = [paper_strengths(DEFENCES[name], self._side(model)) for name in names]
        if any(other != ranges[0] for other in ranges):
            raise ValueError(f"The parts of {section.name} have different ranges in the paper. List the `strengths`.")
        return ranges[0]

    def _attacks(self, section: AttackSection, base: Cell) -> Iterator[Cell]:
        study, target = self._study, base.work["target"]
        options = resolved_options(section.name, section.preset, section.options, study.max_queries)
        norm, preset_eps = attack_norm(section.name, options), options.pop("eps", None)
        if norm not in (2, math.inf) and not section.eps:
            raise ValueError(f"{section.name} in the L{norm:g} norm has no default radius. Give it `eps`.")
        # An L2 radius of 5 at 3×224×224, and the same change per pixel at other sizes.
        l2 = study.eps_l2 or float(f"{5 * math.sqrt(math.prod(self._shape(target)) / 150_528):.2g}")
        extras: dict[str, Any] = {"nb_gradients": section.nb_gradients} if section.nb_gradients > 1 else {}
        extras |= {"bpda": section.bpda} if section.bpda else {}
        shown = {**({"preset": section.preset} if section.preset else {}), **section.options, **extras}
        label = section.label or _labelled(section.name, shown)
        if section.bpda == SECOND_COPY:
            extras["bpda"] = copy_name(base.model)
        if section.substitute:
            data = {"source": section.substitute.data or study.data.source, "split": section.substitute.split}
            extras["substitute"] = {"model": substitute_name(section.substitute.model), **data}
        for eps in section.eps or [preset_eps or (l2 if norm == 2 else study.eps)]:
            work = {"target": target, "attack": section.name, "options": options, "eps": eps, "norm": f"{norm:g}"}
            names = (base.defence, base.strength, label, _radius_text(eps, norm), threat_of(section.name))
            yield Cell("attack", base.model, {**work, **extras}, *names)

    def _transfers(self) -> Iterator[Cell]:
        study = self._study
        for section in study.transfer:
            names, eps = list(dict.fromkeys(section.models or study.models)), section.eps or study.eps
            singles = {name: study.models[name] for name in names if name in study.models}
            first = self._target(names[0])
            work = {
                "target": {**first, "input_shape": section.input_shape} if section.input_shape else first,
                "models": {name: self._target(name) for name in names},
                "order": names,
                "copies": {n: self._target(copy_name(n)) for n, model in singles.items() if model.second_copy},
                "families": {name: model.family for name, model in singles.items() if model.family},
                "attacks": section.attacks,
                "eps": eps,
            }
            label = f"transfer of {', '.join(section.attacks)}"
            yield Cell("transfer", ", ".join(names), work, attack=label, radius=_radius_text(eps, math.inf))

    def _comparisons(self) -> Iterator[Cell]:
        for section in self._study.ensemble_attacks:
            target, eps, weights = self._target(section.ensemble), section.eps or self._study.eps, section.weights
            if section.held_out and self._tuner:
                settings = {"eps": eps, "max_iter": section.nb_gradients, "nb_draws": section.nb_draws}
                weights = self._tuner.saga_weights(target, section.held_out, settings)
            work = {"target": target, "eps": eps, "weights": weights}
            work |= section.model_dump(include={"nb_gradients", "nb_draws"})
            label = f"ensemble attacks with {section.nb_gradients} gradients"
            yield Cell("ensemble_attacks", section.ensemble, work, attack=label, radius=_radius_text(eps, math.inf))

    def _audits(self) -> Iterator[Cell]:
        for section in self._study.audits:
            strengths = self._strengths(section.model, DefenceSection(name=section.defence, max_drop=section.max_drop))
            if not strengths:
                continue
            parts, eps = self._parts(section.model, section.defence, strengths[0]), section.eps or self._study.eps
            series = "+".join(part["name"] for part in parts) or NO_DEFENCE
            target, budget = self._target(section.model, parts), section.max_queries or self._study.max_queries
            work = {"target": target, "eps": eps, "max_queries": budget}
            work |= section.model_dump(include={"threat_models", "max_iter", "nb_gradients"})
            yield self._clean(section.model, series, _strength_text(parts), target)
            label, radius = f"audit with {budget} queries", _radius_text(eps, math.inf)
            yield Cell("audit", section.model, work, series, _strength_text(parts), label, radius)


def _radius_text(eps: float, norm: float) -> str:
    levels = eps * 255
    in_levels = norm == math.inf and eps < 1 and abs(levels - round(levels)) < 1e-9
    return f"L{'∞' if norm == math.inf else int(norm)} " + (f"{levels:.0f}/255" if in_levels else f"{eps:.4g}")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _strength_text(parts: list[dict[str, Any]]) -> str:
    strengths = [part["strength"] if _is_list(part["strength"]) else [part["strength"]] for part in parts]
    return "+".join("/".join(f"{value:g}" for value in strength) for strength in strengths)


def _labelled(name: str, options: dict[str, Any]) -> str:
    shown = [str(value) if key == "preset" else f"{key}={value}" for key, value in options.items()]
    return f"{name} ({', '.join(shown)})" if shown else name
