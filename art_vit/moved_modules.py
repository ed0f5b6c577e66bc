"""The released paths of modules that have moved since. Users' programs and pickles still name them."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ATTACK_FOLDERS = {
    "gradient": "arc auto_saga balanced_saga ensemble_attack saga",
    "query": "boundary dct geoda hop_skip_jump nes query_attack rays search simba square",
    "transfer": "substitute",
    "adapters": "auto_attack presets stock_geoda torchattacks_bridge",
}
_MOVED = {
    "studies.data": "data",
    "studies.streams": "data.streams",
    "evaluation.finetuning": "training.finetuning",
    **{f"attacks.{name}": f"attacks.{to}.{name}" for to, names in _ATTACK_FOLDERS.items() for name in names.split()},
}


class MovedModules(MetaPathFinder, Loader):
    """An old path gives the very module that the new one does, so classes and patches are shared."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for old, new in _MOVED.items():
            if f"{name}.".startswith(f"art_vit.{old}."):
                return ModuleSpec(name, self, loader_state=name.replace(old, new, 1))
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def moved_attribute(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`: its modules were also its attributes, as in `attacks.presets`."""
    if f"{package}.{name}".removeprefix("art_vit.") not in _MOVED:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")
