"""Attacks as users type them: `PGD`, `HSJA`, `art:DeepFool`, `torchattacks:PGDL2`."""

import inspect
import math
import re
from typing import Any

from art.attacks import EvasionAttack, evasion

from art_vit import attacks
from art_vit.attacks.adapters.presets import STEPS
from art_vit.attacks.geometry import norm_order
from art_vit.attacks.gradient.ensemble_attack import EnsembleAttack
from art_vit.attacks.query.query_attack import QueryAttack
from art_vit.checks import check_choice, suggestion
from art_vit.studies.names import canonical, parse_number

QUERY_ATTACKS: dict[str, Any] = {
    "Square": attacks.Square,
    "NES": attacks.NES,
    "RayS": attacks.RayS,
    "SimBA": attacks.SimBA,
    "HSJA": attacks.HopSkipJump,
    "GeoDA": attacks.GeoDA,
    "Boundary": attacks.Boundary,
}
_OTHERS: dict[str, Any] = {
    "AutoAttack": attacks.AutoAttack,
    "SAGA": attacks.SAGA,
    "Basic": attacks.SAGA,
    "BalancedSAGA": attacks.BalancedSAGA,
    "Auto-SAGA": attacks.AutoSAGA,
    "ARC": attacks.ARC,
    "Substitute": attacks.SubstituteAttack,
}
_KNOWN = {**STEPS, **QUERY_ATTACKS, **_OTHERS}
_ALIASES = {"HopSkipJump": "HSJA", "C&W": "CW", "Adaptive": "Substitute", "MI-FGSM": "MIM"}
_NO_RADIUS = ("SimBA", "HSJA", "GeoDA", "Boundary")
_STOCK_L2_ATTACKS = ("L2", "DeepFool", "NewtonFool", "SimBA", "Boundary", "Zoo", "HopSkipJump", "GeoDA", "SignOPT")
_STOCK_QUERY_ATTACKS = ("Square", "HopSkipJump", "GeoDA", "SimBA", "Boundary", "Zoo", "SignOPT", "SPSA")


def attack_name(name: str) -> str:
    library, colon, stock = name.partition(":")
    if not colon:
        return canonical(name, "attack", _KNOWN, _ALIASES)
    if library not in ("art", "torchattacks"):
        raise ValueError(f"Unknown attack {name!r}. Only art:CLASS and torchattacks:CLASS take a colon.")
    classes = _stock_classes(library)
    if stock not in classes:
        raise ValueError(f"{library} has no attack {stock!r}.{suggestion(stock, classes)}")
    has_radius = "eps" in inspect.signature(classes[stock]).parameters
    if not (has_radius or attack_norm(name, {}) == 2 or stock == "CarliniLInfMethod"):
        raise ValueError(
            f"{name} does not work inside an L∞ or L2 radius, so a study would discard its examples. "
            "Run it from Python."
        )
    return name


def threat_of(name: str) -> str:
    """What the attacker needs: `queries` or `gradients`."""
    stock = any(part in name.partition(":")[2] for part in _STOCK_QUERY_ATTACKS)
    return "queries" if name in QUERY_ATTACKS or name == "Substitute" or stock else "gradients"


def attacks_members(name: str) -> bool:
    return issubclass(_OTHERS.get(name, object), EnsembleAttack)


def resolved_options(name: str, preset: str | None, options: dict[str, Any], max_queries: int) -> dict[str, Any]:
    """The preset, or else the study's budget, under the attack's own options. Fractions become numbers."""
    given = {key: _maybe_number(value) for key, value in options.items()}
    if name not in QUERY_ATTACKS:
        if preset is not None:
            raise ValueError(f"{name} has no presets: its defaults are the paper's. Remove `preset`.")
        return given
    if preset is None:
        return {"max_queries": max_queries, **given}
    presets = QUERY_ATTACKS[name].presets
    check_choice("preset", preset, presets)
    # The study's budget would cut the paper's attack short, and leave it the paper's name.
    own_budget = inspect.signature(QueryAttack).parameters["max_queries"].default
    return {"max_queries": own_budget, **presets[preset], **given}


def attack_norm(name: str, options: dict[str, Any]) -> float:
    if "norm" in options:
        return norm_order(options["norm"])
    stock = name.partition(":")[2]
    is_l2 = any(part in stock for part in _STOCK_L2_ATTACKS)
    return 2 if name in _NO_RADIUS or stock == "CW" or is_l2 else math.inf


def make_attack(name: str, estimator: Any, eps: float, options: dict[str, Any], batch_size: int) -> EvasionAttack:
    """The attack has no seed of its own, so it follows the shard's."""
    try:
        return _made(name, estimator, eps, dict(options), {"batch_size": batch_size, "verbose": False})
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if unknown is None:
            raise ValueError(f"{name} cannot be used like this: {error}") from error
        known = [*getattr(_KNOWN.get(name), "attack_params", ["max_iter", "eps_step"]), "eps", "models", "preset"]
        raise ValueError(f"{name} has no option {unknown[1]!r}.{suggestion(unknown[1], known)}") from error


def _made(name: str, estimator: Any, eps: float, options: dict[str, Any], quiet: dict[str, Any]) -> EvasionAttack:
    library, colon, stock = name.partition(":")
    if colon:
        kind = _stock_classes(library)[stock]
        accepted = inspect.signature(kind).parameters
        radius = {"eps": eps} if "eps" in accepted else {}
        if library == "torchattacks":
            return attacks.TorchAttack(estimator, stock, **{**radius, **quiet, **options})
        # ART's own default, a step of 0.1, would overshoot most radii.
        step = {"eps_step": eps if stock == "FastGradientMethod" else eps / 4} if "eps_step" in accepted else {}
        settings = {key: value for key, value in quiet.items() if key in accepted and stock not in ("SimBA", "GeoDA")}
        order = {"norm": attack_norm(name, options)} if "norm" in accepted else {}
        untargeted = {"targeted": False} if "targeted" in accepted else {}
        return kind(estimator, **{**radius, **step, **settings, **untargeted, **options, **order})
    if name in STEPS:
        return attacks.white_box(name, estimator, eps, **quiet, **options)
    if name == "Basic":
        options["attention"] = None
    if name == "SimBA":
        options.pop("norm", None)
    radius = {} if name in _NO_RADIUS else {"eps": eps}
    return {**QUERY_ATTACKS, **_OTHERS}[name](estimator, **radius, **quiet, **options)


def _stock_classes(library: str) -> dict[str, Any]:
    if library == "art":
        found = {name: kind for name, kind in vars(evasion).items() if inspect.isclass(kind)}
        return {**found, "GeoDA": attacks.StockGeoDA}
    import torchattacks

    return {name: kind for name, kind in vars(torchattacks).items() if inspect.isclass(kind)}


def _maybe_number(value: Any) -> Any:
    return parse_number(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+\s*(/\s*[\d.]+|%)", value) else value
