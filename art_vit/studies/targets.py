"""The estimators that cells describe."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from art_vit.data import Dataset, open_dataset
from art_vit.defences.foreign import with_gradient
from art_vit.estimators import Ensemble, VisionClassifier
from art_vit.estimators.ensemble import at_size
from art_vit.models import Pretrained
from art_vit.studies import plug_ins
from art_vit.studies.names import defence_kind, make_defence
from art_vit.studies.records import DefencePart, Target, digest

T = TypeVar("T")
_KEPT_ESTIMATORS = 256


class Targets:
    """Asks `fetch` for each model once. Defended estimators share its weights.

    :param load_plug_in: From a plug-in's reference to its class.
    """

    def __init__(
        self,
        fetch: Callable[[str], Pretrained],
        precision: str,
        device: str | None,
        load_plug_in: Callable[[str], Any] = plug_ins.load,
    ) -> None:
        self._fetch, self._precision, self._device, self._load_plug_in = fetch, precision, device, load_plug_in
        self.plug_ins: dict[str, Any] = {}
        self._plain: dict[str, VisionClassifier] = {}
        self._built: dict[str, Any] = {}
        self._training: dict[tuple[str, str], Dataset] = {}
        self._fingerprints: dict[tuple[str, str], str] = {}

    def plain(self, name: str) -> VisionClassifier:
        if name not in self._plain:
            settings: dict[str, Any] = {"precision": self._precision, "device": self._device}
            self._plain[name] = VisionClassifier.from_pretrained(self._fetch(name), **settings)
        return self._plain[name]

    def plug_in(self, reference: str) -> Any:
        """Loaded once, so that an edit during the run cannot mix two versions in one cell."""
        if reference not in self.plug_ins:
            self.plug_ins[reference] = self._load_plug_in(reference)
        return self.plug_ins[reference]

    def defence_kind(self, part: DefencePart) -> Any:
        return self.plug_in(part["plug_in"]["reference"]) if "plug_in" in part else defence_kind(part["name"])

    def estimator(self, target: Target) -> Any:
        key = digest(target)
        if key not in self._built:
            if len(self._built) >= _KEPT_ESTIMATORS:
                self._built.popitem()
            members = [self._defended(**member) for member in target["members"]]
            shape = tuple(target.get("input_shape") or members[0].input_shape)
            rule = target.get("rule")
            self._built[key] = Ensemble(members, rule, input_shape=shape) if rule else at_size(members[0], shape)
        return self._built[key]

    def training_data(self, source: str, split: str) -> Dataset:
        if (source, split) not in self._training:
            self._training[source, split] = open_dataset(source, split=split)
        return self._training[source, split]

    def training_fingerprint(self, source: str, split: str) -> str:
        """Without the labels, since the attacked model gives its own."""
        if (source, split) not in self._fingerprints:
            self._fingerprints[source, split] = self.training_data(source, split).fingerprint(with_labels=False)
        return self._fingerprints[source, split]

    def _defended(self, model: str, defences: list[DefencePart]) -> VisionClassifier:
        plain = self.plain(model)
        side = min(plain.input_shape[1:])
        made = [make_defence(self.defence_kind(part), part["strength"], side, **part["options"]) for part in defences]
        made = [with_gradient(defence, plain.input_shape, plain.device) for defence in made]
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
