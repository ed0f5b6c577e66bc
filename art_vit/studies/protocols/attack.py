"""Each attack on each model, at each setting of its defences."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack

from art_vit.attacks import Declaration, QueryAttack, SubstituteAttack
from art_vit.attacks.adapters.stock import declaration_of
from art_vit.attacks.declaration import ATTACKS, NamedAttack
from art_vit.checks import check_choice
from art_vit.data.streams import ImageStream
from art_vit.errors import UserError
from art_vit.estimators import BPDA, Ensemble, GradientAveraging
from art_vit.estimators.base import TensorClassifier, has_own_predict
from art_vit.estimators.inputs import real_classes
from art_vit.estimators.scores import are_probabilities
from art_vit.estimators.views import Answers
from art_vit.evaluation import Evaluation, evaluate
from art_vit.evaluation.gradient_checks import has_stand_in
from art_vit.evaluation.revisions import revision_of
from art_vit.evaluation.verdicts import review
from art_vit.opening import plug_ins
from art_vit.opening.spelling import maybe_number
from art_vit.randomness import derive_seed, seeded
from art_vit.studies.attack_names import attack_reference, make_attack, named_attack, plugged_in
from art_vit.studies.examples import best_example
from art_vit.studies.model_sources import copy_name, substitute_name
from art_vit.studies.planning import DefendedTarget, Planner, count_settings, labelled
from art_vit.studies.protocols import base
from art_vit.studies.protocols.attack_section import AWARE, SECOND_COPY, AttackSection
from art_vit.studies.protocols.attack_work import AttackWork, SubstituteWork
from art_vit.studies.protocols.base import Price, Pricing, Protocol, Shard
from art_vit.studies.records import Cell, Outcome, Stored, plain_target
from art_vit.studies.sections import Settings, Weights
from art_vit.studies.targets import Targets
from art_vit.threats.geometry import norm_order

_PRESET_BUDGET = 10_000
# In input gradients: a third pass, for the weights, joins the forward and the backward one.
_TRAINING_STEP = 1.5
_SOFTMAX_WARNING = "The model returns probabilities, which weakens ART's gradient attacks. Remove its final softmax."
_TRAINED_ON_TEST = (
    "The attacker's substitute model was trained on the study's own images, including the attacked ones, so this "
    "attacker knows more than the one in the paper. Give the substitute other `data`."
)


class Attacks(Protocol[AttackSection, AttackWork]):
    kind = "attack"
    key = "attacks"
    section = AttackSection
    order = 10

    def check(self, section: AttackSection, study: Settings) -> None:
        study.check_targets(section.models)
        for name in section.surrogates or []:
            check_choice("surrogates", name, study.models)
        copied = [name for name, model in study.models.items() if model.second_copy]
        if section.bpda != SECOND_COPY:
            check_choice("bpda", section.bpda or study.targets[0], study.models)
        elif lacking := [name for name in section.models or study.targets if name not in copied]:
            raise UserError(
                f"BPDA needs a `second_copy` of {', '.join(lacking)}. Add one to that model, or list the other models "
                "in this attack's `models`."
            )

    def own_models(self, study: Settings) -> list[Weights]:
        return [section.substitute.model for section in self.sections(study) if section.substitute]

    def count(self, study: Settings) -> int:
        return sum(
            count_settings(study, model) * len(section.sizes)
            for model in study.targets
            for section in self._sections_for(model, study)
        )

    def plan(self, planner: Planner) -> Iterator[Cell[Any]]:
        for model in planner.study.targets:
            for setting in planner.all_settings(model):
                yield planner.clean_cell(setting)
                for section in self._sections_for(model, planner.study):
                    yield from _cells(section, setting, planner)

    def _sections_for(self, model: str, study: Settings) -> list[AttackSection]:
        return [each for each in self.sections(study) if model in (each.models or [model]) and each.name != AWARE]

    def try_out(self, work: AttackWork, targets: Targets, study: Settings) -> None:
        base.built_change(work, targets)
        declaration = named_in(work, targets.plug_in).declaration
        _check_kind_of_change(work, declaration)
        if not declaration.takes_gradients and {"nb_gradients", "bpda"} & set(work):
            raise UserError(
                "`nb_gradients` and `bpda` are for attacks that use gradients, and this one does not. Remove them."
            )
        if study.save == "png" and targets.estimator(work["target"]).input_shape[0] not in (1, 3):
            raise UserError('A PNG needs one or three channels. Use save = "exact".')
        if "gradients" in declaration.needs and has_own_predict(targets.estimator(work["target"])):
            raise UserError(
                "The model can only be queried, but this attack needs gradients. Choose a query attack, or in a study "
                "file list the other models in this attack's `models`."
            )
        attack = built_attack(work, targets, study.batch_size)
        if work["options"].get("targeted") and not getattr(attack, "targeted", False):
            raise UserError(
                "The attack takes no target, because it has no targeted version. Remove `target` and `targeted`, or "
                "choose another attack."
            )

    def model_names(self, work: AttackWork) -> list[str]:
        helpers = [work.get("bpda"), work["substitute"]["model"] if "substitute" in work else None]
        return [*super().model_names(work), *filter(None, helpers), *work.get("surrogates", [])]

    def key_parts(self, work: AttackWork, targets: Targets, study: Settings) -> tuple[Mapping[str, Any], str]:
        if "substitute" not in work:
            return work, study.save
        return {**work, "substitute": _training_fingerprint(work["substitute"], targets)}, study.save

    def notes(self, work: AttackWork, targets: Targets, own_images: Callable[[], str]) -> list[str]:
        on_own_images = "substitute" in work and _training_fingerprint(work["substitute"], targets) == own_images()
        return [_TRAINED_ON_TEST] if on_own_images else []

    def runs_here(self, work: AttackWork) -> bool:
        return "substitute" in work

    def compute(self, work: AttackWork, shard: Shard) -> Outcome:
        estimator = shard.targets.estimator(work["target"])
        attack = _ready_attack(work, shard)
        x = base.as_saved(shard.x, shard.save)
        result = evaluate(
            estimator,
            attack,
            x,
            shard.task.labels,
            change=base.built_change(work, shard.targets),
            draws=work["draws"],
            seed=shard.seed,
            targets=_target_classes(work, shard, real_classes(estimator)) if getattr(attack, "targeted", 0) else None,
            as_png=shard.save == "png",
            batch_size=shard.batch_size,
        )
        outcome = Outcome(dict(result.records), _facts(attack, estimator, work))
        if isinstance(attack, QueryAttack):
            outcome.columns["distances"] = attack.distances
            outcome.facts["checkpoints"] = attack.checkpoints.tolist()
        if shard.save != "none":
            outcome.x_adv = result.x_adv
        if shard.task.number == 0:
            outcome.example = best_example(estimator, x, shard.task.indices, result)
            if "gradients" in outcome.facts["needs"] and are_probabilities(torch.from_numpy(estimator.predict(x[:1]))):
                outcome.facts["warnings"].append(_SOFTMAX_WARNING)
        return outcome

    def read(self, stored: Stored[AttackWork]) -> Evaluation:
        work = stored.cell.work
        result = Evaluation(stored.columns, base.stored_change(work), work["draws"])
        return review(result, stored.nb_classes, stored.facts[0]["has_radius"] or "sticker" in work)

    def void_reasons(self, value: Evaluation) -> list[str]:
        return value.void

    def price(self, work: AttackWork, pricing: Pricing) -> Price | None:
        attack = built_attack(work, pricing.targets, pricing.batch_size)
        target = work["target"]
        verdicts = 2 * pricing.passes(target, work["draws"])
        cost = declaration_of(attack).cost
        if isinstance(attack, SubstituteAttack):
            return _substitute_price(attack, work, pricing, verdicts)
        if cost is None:
            return None
        queries, gradients = cost(attack)
        if "surrogates" in work:
            others = [pricing.of(plain_target(name), gradients=gradients) for name in work["surrogates"]]
            return Price(*np.sum([pricing.of(target, queries=queries, verdicts=verdicts), *others], axis=0))
        averaged = pricing.passes(target, getattr(attack, "nb_draws", work.get("nb_gradients", 1)))
        return pricing.of(target, queries=queries, gradients=gradients * averaged, verdicts=verdicts)

    def revision(self, work: AttackWork) -> int:
        own = 0 if "plug_in" in work else revision_of(named_attack(work["attack"]).declaration, work["options"])
        # At first, a stand-in was not checked against the model's own gradient.
        return super().revision(work) + own + ("bpda" in work)


def built_attack(work: AttackWork, targets: Targets, batch_size: int) -> EvasionAttack:
    named = named_in(work, targets.plug_in)
    attacked = targets.estimator(work["target"])
    options = dict(work["options"])
    declaration = named.declaration
    if "substitute" in work:
        options["substitute"] = targets.plain(work["substitute"]["model"])
        data = targets.training_data(work["substitute"]["source"], work["substitute"]["split"])
        options["x_train"] = ImageStream(data, attacked)
    if "surrogates" in work:
        surrogates = [targets.plain(name) for name in work["surrogates"]]
        if declaration.needs == ("surrogate",):
            attacked = Ensemble(surrogates, input_shape=attacked.input_shape)
        else:
            options["surrogates"] = surrogates
    if "bpda" in work:
        attacked = BPDA(attacked, targets.plain(work["bpda"]))
    if "nb_gradients" in work and declaration.sees_members:
        options.setdefault("nb_draws", work["nb_gradients"])
    elif "nb_gradients" in work and not attacked.is_deterministic:
        attacked = GradientAveraging(attacked, work["nb_gradients"])
    settings: dict[str, Any] = {"batch_size": batch_size, "verbose": False}
    if declaration.has_radius and "eps" in work:
        settings["eps"] = work["eps"]
    if "sticker" in work:
        settings["sticker"] = work["sticker"]
    return make_attack(named, work["attack"], attacked, settings, options)


def named_in(work: AttackWork, load: Callable[[str], Any]) -> NamedAttack:
    if "plug_in" in work:
        return plugged_in(load(work["plug_in"]["reference"]), work["attack"])
    return named_attack(work["attack"])


def _cells(section: AttackSection, setting: DefendedTarget, planner: Planner) -> Iterator[Cell[AttackWork]]:
    study = planner.study
    name = plug_ins.short_name(section.name)
    reference = attack_reference(section.name)
    named = plugged_in(plug_ins.load(reference), name) if reference else named_attack(name)
    declaration = named.declaration
    options = _options(section, named, study.max_queries)
    norm = norm_order(options.get("norm", next(iter(declaration.norms), math.inf)))
    preset_eps = options.pop("eps", None)
    if study.sticker:
        preset_eps = None
    work = AttackWork(target=setting.target, draws=study.draws, attack=name, options=options)
    if reference:
        work["plug_in"] = plug_ins.stamp(reference)
    if section.nb_gradients > 1:
        work["nb_gradients"] = section.nb_gradients
    if section.bpda:
        work["bpda"] = copy_name(setting.model) if section.bpda == SECOND_COPY else section.bpda
    if section.substitute:
        model = substitute_name(section.substitute.model)
        data = section.substitute.data or study.data.source
        work["substitute"] = {"model": model, "source": data, "split": section.substitute.split}
    if section.target is not None:
        work["target_class"] = planner.class_index(section.target)
        options["targeted"] = True
    if "surrogate" in declaration.needs:
        work["surrogates"] = section.surrogates or planner.other_models(setting.target)
    elif section.surrogates:
        raise UserError(
            f"{name} uses no `surrogates`. Remove that key, or choose an attack that does: BSR, MEF, PNA or GFCS."
        )
    shown = {**section.model_dump(include={"preset"}, exclude_defaults=True), **section.options}
    shown |= section.model_dump(include={"nb_gradients", "bpda", "target"}, exclude_defaults=True)
    shown |= {"surrogates": "+".join(section.surrogates)} if section.surrogates else {}
    names = setting.series, setting.strength, section.label or labelled(name, shown)
    for eps, sticker in section.sizes:
        change = planner.change(setting.target, eps or preset_eps, sticker, norm)
        sized: Any = {**work, **change}
        yield Cell("attack", setting.model, sized, *names, str(base.stored_change(change)), _threat(declaration))


def _check_kind_of_change(work: AttackWork, declaration: Declaration) -> None:
    """The judge would cut the examples down to the allowed change, and the attack would look weak."""
    if declaration.has_sticker and "eps" in work:
        raise UserError("This attack paints a sticker, so a radius does not describe it. Give its side as `sticker`.")
    if "sticker" in work and not declaration.has_sticker and (declaration.has_radius or "plug_in" not in work):
        names = ", ".join(name for name, attack in ATTACKS.items() if attack.declaration.has_sticker)
        raise UserError(f'This attack paints no sticker. Choose {names} or "audit", or give it an `eps` of its own.')


def _options(section: AttackSection, named: NamedAttack, max_queries: int) -> dict[str, Any]:
    """The preset, or else the study's budget, under the attack's own options."""
    given = {key: maybe_number(value) for key, value in section.options.items()}
    if section.preset is None:
        return {"max_queries": max_queries, **given} if named.declaration.has_budget else given
    if not named.presets:
        raise UserError(f"{section.name} has no presets: its defaults are the paper's. Remove `preset`.")
    check_choice("preset", section.preset, named.presets)
    # The study's budget would cut the paper's attack short, and leave it the paper's name.
    return {"max_queries": _PRESET_BUDGET, **named.presets[section.preset], **given}


def _threat(declaration: Declaration) -> str:
    return next((access for access in ("gradients", "surrogate") if access in declaration.needs), "queries")


def _training_fingerprint(substitute: SubstituteWork, targets: Targets) -> str:
    return targets.training_fingerprint(substitute["source"], substitute["split"])


def _ready_attack(work: AttackWork, shard: Shard) -> EvasionAttack:
    """A substitute is trained once for all the cell's shards."""
    if "substitute" not in work:
        return built_attack(work, shard.targets, shard.batch_size)
    wanted = shard.task.cell.key, shard.batch_size
    if shard.kept.get("trained for") != wanted:
        attack = built_attack(work, shard.targets, shard.batch_size)
        # The cell's seed, not the shard's: a resumed run must train the same substitute again.
        with seeded(shard.study_seed, "substitute", base.seed_role(work)):
            attack.train()
        shard.kept.update({"trained for": wanted, "substitute": attack})
    return shard.kept["substitute"]


def _target_classes(work: AttackWork, shard: Shard, nb_classes: int) -> np.ndarray:
    if "target_class" in work:
        return np.full(len(shard.x), work["target_class"])
    offsets = [1 + derive_seed(shard.study_seed, "target", index) % (nb_classes - 1) for index in shard.task.indices]
    return (shard.task.labels + np.array(offsets)) % nb_classes


def _facts(attack: EvasionAttack, estimator: TensorClassifier, work: AttackWork) -> dict[str, Any]:
    declaration = declaration_of(attack)
    facts = {
        "has_radius": declaration.has_radius and getattr(attack, "eps", None) is not None,
        "needs": list(declaration.needs),
        "is_aware": declaration.allows_for_noise(attack),
        "uses_bpda": "gradients" in declaration.needs and has_stand_in(estimator),
        "warnings": [],
    }
    if declaration.sees_members and "surrogates" not in work:
        # It takes every member's gradient, so the random choice among them hides nothing from it.
        facts["is_random"] = not all(Answers(each).is_deterministic for each in attack.member_estimators())
    if isinstance(attack, SubstituteAttack):
        facts["training_queries"] = attack.total_queries
    return facts


def _substitute_price(attack: SubstituteAttack, work: AttackWork, pricing: Pricing, verdicts: int) -> Price:
    """Each round doubles the training set, and the attacked images share that cost."""
    owned = attack.share * len(attack.x_train) / pricing.nb_images
    growth = 2**attack.nb_rounds
    steps = attack.nb_epochs * owned * (2 * growth - 1)
    crafted = owned * (growth - 1) + attack.max_iter
    training = pricing.of(plain_target(work["substitute"]["model"]), gradients=_TRAINING_STEP * steps + crafted)
    asking = pricing.of(work["target"], verdicts=owned * growth + verdicts)
    return Price(owned * growth, steps + crafted, training.seconds + asking.seconds)
