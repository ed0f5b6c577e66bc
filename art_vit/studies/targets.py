"""The estimators and attacks that cells describe."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from art.attacks import EvasionAttack

from art_vit.data import Dataset, open_dataset
from art_vit.data.streams import ImageStream
from art_vit.estimators import BPDA, Ensemble, GradientAveraging, VisionClassifier
from art_vit.estimators.ensemble import at_size
from art_vit.models import Pretrained
from art_vit.studies.attack_names import attacks_members, make_attack
from art_vit.studies.cells import digest
from art_vit.studies.names import make_defence

T = TypeVar("T")
_KEPT_ESTIMATORS = 256


class Targets:
    """Asks `fetch` for each model once. Defended estimators share its weights."""

    def __init__(self, fetch: Callable[[str], Pretrained], precision: str, device: str | None) -> None:
        self._fetch, self._precision, self._device = fetch, precision, device
        self._plain: dict[str, VisionClassifier] = {}
        self._built: dict[str, Any] = {}
        self._training: dict[tuple[str, str], Dataset] = {}

    def plain(self, name: str) -> VisionClassifier:
        if name not in self._plain:
            settings: dict[str, Any] = {"precision": self._precision, "device": self._device}
            self._plain[name] = VisionClassifier.from_pretrained(self._fetch(name), **settings)
        return self._plain[name]

    def estimator(self, target: dict[str, Any]) -> Any:
        key = digest(target)
        if key not in self._built:
            if len(self._built) >= _KEPT_ESTIMATORS:
                self._built.popitem()
            members = [self._defended(**member) for member in target["members"]]
            shape = tuple(target.get("input_shape") or members[0].input_shape)
            rule = target.get("rule")
            self._built[key] = Ensemble(members, rule, input_shape=shape) if rule else at_size(members[0], shape)
        return self._built[key]

    def attack(self, work: dict[str, Any], batch_size: int) -> EvasionAttack:
        attacked, options = self.estimator(work["target"]), dict(work["options"])
        if "substitute" in work:
            options["substitute"] = self.plain(work["substitute"]["model"])
            options["x_train"] = ImageStream(self.training_data(work["substitute"]), attacked)
        if "bpda" in work:
            attacked = BPDA(attacked, self.plain(work["bpda"]))
        if "nb_gradients" in work and attacks_members(work["attack"]):
            options.setdefault("nb_draws", work["nb_gradients"])
        elif "nb_gradients" in work and not attacked.is_deterministic:
            attacked = GradientAveraging(attacked, work["nb_gradients"])
        return make_attack(work["attack"], attacked, work["eps"], options, batch_size)

    def training_data(self, substitute: dict[str, Any]) -> Dataset:
        key = substitute["source"], substitute["split"]
        if key not in self._training:
            self._training[key] = open_dataset(key[0], split=key[1])
        return self._training[key]

    def _defended(self, model: str, defences: list[dict[str, Any]]) -> VisionClassifier:
        plain = self.plain(model)
        side = min(plain.input_shape[1:])
        made = [make_defence(part["name"], part["strength"], side, **part["options"]) for part in defences]
        return plain.with_defences(made) if made else plain


def within_memory(work: Callable[[int], T], batch_size: int) -> tuple[T, int]:
    """Start `work` again with half the batch for as long as the GPU runs out. Also return the batch that fitted."""
    while True:
        try:
            return work(batch_size), batch_size
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise
        # Outside the handler, whose traceback holds on to the tensors.
        batch_size //= 2
        torch.cuda.empty_cache()
