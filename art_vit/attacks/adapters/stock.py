"""The declarations of ART's and torchattacks' classes, which carry none of their own."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from art.estimators.classification import ClassGradientsMixin
from art.estimators.estimator import LossGradientsMixin

from art_vit.attacks.declaration import Cost, Declaration

_LINF = (math.inf,)
_L2 = (2.0,)
_ANY = (math.inf, 2.0, 1.0)


def _one_gradient(attack: Any) -> Cost:
    return Cost(gradients=max(1, getattr(attack, "num_random_init", 1)))


def _art_steps(attack: Any) -> Cost:
    starts = getattr(attack, "num_random_init", getattr(attack, "nb_random_init", 1))
    return Cost(gradients=attack.max_iter * max(1, starts))


def _torchattacks_steps(attack: Any) -> Cost:
    return Cost(gradients=attack.settings["steps"] * attack.settings.get("n_restarts", 1) * _eot_iter(attack))


def _eot_iter(attack: Any) -> int:
    return attack.settings.get("eot_iter", 1)


def rand_revision(options: Mapping[str, Any]) -> int:
    """AutoAttack's revision. Only its version for random models has been corrected."""
    return int(options.get("version") == "rand")


_GRADIENTS = Declaration(("gradients",))
# Only an attack with fixed steps is safe in half precision. The others stop at the boundary, where rounding decides.
_FIXED_STEPS = replace(_GRADIENTS, half_precision=True)
_LEAST_L2 = replace(_GRADIENTS, norms=_L2, has_radius=False)
_LABELS_L2 = replace(_LEAST_L2, needs=("labels",))

# A subclass has its parent's declaration. No `norms` marks an attack that changes a few pixels, or moves the image.
STOCK: dict[str, dict[str, Declaration]] = {
    "art": {
        "FastGradientMethod": replace(_FIXED_STEPS, norms=_ANY, cost=_one_gradient, takes_mask=True),
        "ProjectedGradientDescent ProjectedGradientDescentNumpy ProjectedGradientDescentPyTorch": replace(
            _FIXED_STEPS, norms=_ANY, cost=_art_steps, takes_mask=True
        ),
        # These read a mask, but their random start does not keep to it.
        "AutoProjectedGradientDescent AutoConjugateGradient RescalingAutoConjugateGradient": replace(
            _GRADIENTS, norms=_ANY, cost=_art_steps
        ),
        "AutoAttack UniversalPerturbation TargetedUniversalPerturbation": replace(_GRADIENTS, norms=_ANY),
        "CarliniLInfMethod": replace(_GRADIENTS, has_radius=False),
        "CarliniL2Method DeepFool NewtonFool": _LEAST_L2,
        "BrendelBethgeAttack": replace(_LEAST_L2, norms=_ANY),
        "ElasticNet": replace(_LEAST_L2, norms=(1.0,)),
        "SquareAttack": Declaration(("scores",), (math.inf, 2.0)),
        "VirtualAdversarialMethod": Declaration(("scores",), _L2),
        "SimBA ZooAttack": replace(_LEAST_L2, needs=("scores",)),
        "HopSkipJump": replace(_LABELS_L2, norms=(2.0, math.inf), takes_mask=True),
        "GeoDA": replace(_LABELS_L2, norms=(2.0, math.inf, 1.0)),
        "BoundaryAttack SignOPTAttack": _LABELS_L2,
        "CarliniL0Method SaliencyMapMethod ShadowAttack Wasserstein CompositeAdversarialAttackPyTorch": replace(
            _LEAST_L2, norms=()
        ),
        "AdversarialPatch AdversarialPatchNumpy AdversarialPatchPyTorch": replace(_LEAST_L2, norms=()),
        "PixelAttack ThresholdAttack SpatialTransformation": Declaration(("scores",), (), has_radius=False),
    },
    "torchattacks": {
        "FGSM FFGSM": replace(_FIXED_STEPS, cost=_one_gradient),
        "BIM RFGSM PGD EOTPGD TPGD MIFGSM UPGD DIFGSM TIFGSM NIFGSM": replace(
            _FIXED_STEPS, cost=_torchattacks_steps, draws=_eot_iter
        ),
        "SINIFGSM VMIFGSM VNIFGSM": _FIXED_STEPS,
        "PGDL2": replace(_FIXED_STEPS, norms=_L2, cost=_torchattacks_steps),
        "PGDRS Jitter": _GRADIENTS,
        "PGDRSL2": replace(_GRADIENTS, norms=_L2),
        "APGD": replace(_GRADIENTS, norms=(math.inf, 2.0), cost=_torchattacks_steps, draws=_eot_iter, revision=1),
        "APGDT": replace(_GRADIENTS, norms=(math.inf, 2.0), draws=_eot_iter),
        "AutoAttack": replace(_GRADIENTS, norms=(math.inf, 2.0), draws=_eot_iter, revision=rand_revision),
        # Its L1 search ends in a crash.
        "FAB": replace(_GRADIENTS, norms=(math.inf, 2.0)),
        "CW DeepFool": _LEAST_L2,
        "EADEN EADL1": replace(_LEAST_L2, norms=(1.0,)),
        "Square": Declaration(("scores",), (math.inf, 2.0)),
        "SPSA": Declaration(("scores",)),
        "SparseFool JSMA": replace(_LEAST_L2, norms=()),
        "OnePixel Pixle": Declaration(("scores",), (), has_radius=False),
        "GN VANILA": Declaration(("labels",), has_radius=False),
    },
}
_BY_CLASS = {
    (library, name): declaration
    for library, rows in STOCK.items()
    for names, declaration in rows.items()
    for name in names.split()
}


def stated_declaration(attack: Any) -> Declaration | None:
    """The declaration of an attack or its class: its own, or else the table's."""
    own = getattr(attack, "declaration", None)
    if isinstance(own, Declaration):
        return own
    classes = (attack if inspect.isclass(attack) else type(attack)).__mro__
    keys = ((kind.__module__.partition(".")[0], kind.__name__) for kind in classes)
    return next((_BY_CLASS[key] for key in keys if key in _BY_CLASS), None)


def declaration_of(attack: Any) -> Declaration:
    """The stated declaration, or else one inferred from the estimators that the attack takes and from its `eps`."""
    if stated := stated_declaration(attack):
        return stated
    required = [kind for kind in attack._estimator_requirements or () if inspect.isclass(kind)]
    needs_gradients = any(issubclass(kind, LossGradientsMixin | ClassGradientsMixin) for kind in required)
    has_radius = "eps" in inspect.signature(attack).parameters if inspect.isclass(attack) else hasattr(attack, "eps")
    return Declaration(("gradients" if needs_gradients else "scores",), _ANY, has_radius)
