"""The estimators that cells describe."""

from typing import Any

from art_vit.data import Dataset, open_dataset
from art_vit.defences import Defence
from art_vit.estimators import Ensemble
from art_vit.estimators.ensemble import at_size
from art_vit.opening import plug_ins
from art_vit.opening.defence_names import defence_kind, make_defence
from art_vit.opening.opened import OpenedModel
from art_vit.runs.store import digest
from art_vit.studies.records import DefencePart, Target

_KEPT_ESTIMATORS = 256


class Targets:
    """Builds each estimator once. Defended estimators share their model's weights.

    :param plug_ins: The classes that are loaded already, by their references.
    """

    def __init__(
        self, models: dict[str, OpenedModel], precision: str, device: str | None, plug_ins: dict[str, Any] | None = None
    ) -> None:
        self._models = models
        self._precision = precision
        self._device = device
        self.plug_ins = plug_ins or {}
        self._plain: dict[str, Any] = {}
        self._built: dict[str, Any] = {}
        self._training: dict[tuple[str, str], Dataset] = {}
        self._fingerprints: dict[tuple[str, str], str] = {}

    def plain(self, name: str) -> Any:
        """The model as it was saved, with the defences and the members that its folder holds."""
        if name not in self._plain:
            self._plain[name] = self._models[name].classifier(precision=self._precision, device=self._device)
        return self._plain[name]

    def plug_in(self, reference: str) -> Any:
        """Loaded once, so that an edit during the run cannot mix two versions in one cell."""
        if reference not in self.plug_ins:
            self.plug_ins[reference] = plug_ins.load(reference)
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
            # "train" is the default, which data without splits meets too.
            given = None if split == "train" else split
            self._training[source, split] = open_dataset(source, split=given, default_split="train")
        return self._training[source, split]

    def training_fingerprint(self, source: str, split: str) -> str:
        """Without the labels, since the attacked model gives its own."""
        if (source, split) not in self._fingerprints:
            self._fingerprints[source, split] = self.training_data(source, split).fingerprint(with_labels=False)
        return self._fingerprints[source, split]

    def _defended(self, model: str, defences: list[DefencePart]) -> Any:
        def made(side: int) -> list[Defence]:
            return [make_defence(self.defence_kind(p), p["strength"], side, **p["options"]) for p in defences]

        if not defences:
            return self.plain(model)
        return self._models[model].with_defences(made).classifier(precision=self._precision, device=self._device)
