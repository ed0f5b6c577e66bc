"""Attacks, defences and robustness figures for Vision Transformers, on the Adversarial Robustness Toolbox."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from art_vit.assessment import assess as assess
    from art_vit.estimators import Ensemble as Ensemble
    from art_vit.estimators import RemoteClassifier as RemoteClassifier
    from art_vit.estimators import VisionClassifier as VisionClassifier
    from art_vit.evaluation import audit as audit
    from art_vit.evaluation import evaluate as evaluate
    from art_vit.training import finetune as finetune

# Imported on first use: torch and ART take seconds, and `art-vit --help` needs neither.
_PACKAGE_OF = {
    "Ensemble": "estimators",
    "RemoteClassifier": "estimators",
    "VisionClassifier": "estimators",
    "assess": "assessment",
    "audit": "evaluation",
    "evaluate": "evaluation",
    "finetune": "training",
}
__all__ = list(_PACKAGE_OF)


def __getattr__(name: str) -> Any:
    if name in _PACKAGE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_PACKAGE_OF[name]}"), name)
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
