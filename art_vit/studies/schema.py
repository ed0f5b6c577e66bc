"""What a study may say. Everything here is checked without loading a model or an image."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from art_vit.attacks.adapters.presets import RADII
from art_vit.checks import check_choice, suggestion
from art_vit.evaluation.audits import THREAT_MODELS
from art_vit.studies.attack_names import attack_name
from art_vit.studies.names import parse_number, split_defences

SECOND_COPY = "second_copy"


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _radius(value: Any) -> float:
    return RADII[value] if isinstance(value, str) and value in RADII else parse_number(value)


def _beside_study(path: str, info: ValidationInfo) -> str:
    return str(Path((info.context or {}).get("folder", ""), Path(path).expanduser()).absolute()) if path else path


def _data_source(source: str, info: ValidationInfo) -> str:
    scheme, colon, root = source.partition(":")
    if colon and scheme.lower() in ("cifar10", "cifar100"):
        return f"{scheme}:{_beside_study(root, info)}"
    return _beside_study(source, info)


def _model_source(source: str, info: ValidationInfo) -> str:
    local = _beside_study(source, info)
    return local if source.startswith((".", "~")) or Path(local).exists() else source


def _factory(text: str, info: ValidationInfo) -> str:
    place, _, function = text.rpartition(":")
    if not place or not function.isidentifier():
        raise ValueError(f"Write a factory as FILE.py:FUNCTION or MODULE:FUNCTION, not {text!r}.")
    return f"{_beside_study(place, info)}:{function}" if place.endswith(".py") else text


def _one_of(*choices: str) -> AfterValidator:
    def check(value: str, info: ValidationInfo) -> str:
        check_choice(info.field_name or "value", value, choices)
        return value

    return AfterValidator(check)


def _by_name(name_of: Callable[[Any], str]) -> BeforeValidator:
    def keyed(value: Any) -> Any:
        if not isinstance(value, list | str):
            return value
        if not all(isinstance(item, str) for item in _listed(value)):
            raise ValueError("Give each model a table of its own, such as [models.vit], or list only their sources.")
        short = [name_of(item) for item in _listed(value)]
        return dict(zip(short if len(set(short)) == len(short) else value, _listed(value), strict=True))

    return BeforeValidator(keyed)


Count = Annotated[int, Field(ge=1, strict=True)]
Radius = Annotated[float, BeforeValidator(_radius), Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, BeforeValidator(parse_number), Field(ge=0, lt=1)]
Names = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
PerChannel = Annotated[list[float], BeforeValidator(_listed), Field(min_length=1)]
DataSource = Annotated[str, AfterValidator(_data_source)]
Shape = tuple[Count, Count, Count]


class Section(BaseModel):
    """A table of a study. Where it has a `_short` key, a bare string stands for a table with only that key."""

    model_config = ConfigDict(extra="forbid")
    _short: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, str | Path) and cls._short:
            return {cls._short: str(value)}
        if not isinstance(value, dict):
            return value
        for key in value if cls.model_config["extra"] == "forbid" else []:
            if key not in cls.model_fields:
                hint = suggestion(key, cls.model_fields)
                if key in Study.model_fields and cls is not Study:
                    hint = " In TOML, the study's own keys go above the first [table]."
                raise ValueError(f"Unknown key {key!r}.{hint} The keys here are {', '.join(cls.model_fields)}.")
        return {key: str(item) if isinstance(item, Path) else item for key, item in value.items()}

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Data(Section):
    _short = "source"
    source: DataSource
    split: str | None = None
    images: Count = 100
    select: Annotated[str, _one_of("correct", "any")] = "correct"
    clean_images: Count | Literal["all"] = 500


class Weights(Section):
    _short = "source"
    source: Annotated[str, AfterValidator(_model_source)] | None = None
    factory: Annotated[str, AfterValidator(_factory)] | None = None
    weights: Annotated[str, AfterValidator(_beside_study)] | None = None
    args: dict[str, Any] = {}
    input_shape: Shape | None = None
    mean: PerChannel | None = None
    std: PerChannel | None = None
    crop_pct: Annotated[float, Field(gt=0, le=1)] | None = None
    class_names: list[str] | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.source is None) == (self.factory is None):
            raise ValueError("A model needs either a `source` or a `factory`.")
        return self


class Model(Weights):
    family: str | None = None
    second_copy: Weights | None = None


class Member(Section):
    _short = "model"
    model: str
    defence: str = "none"

    @model_validator(mode="after")
    def _known_defence(self) -> Self:
        split_defences(self.defence)
        return self


class EnsembleSection(Section):
    members: Annotated[list[Member], Field(min_length=2)]
    rule: Annotated[str, _one_of("random", "majority", "consensus")] = "random"
    input_shape: Shape | None = None


class DefenceSection(Section):
    """Other keys go to the defence's class."""

    model_config = ConfigDict(extra="allow")
    _short = "name"
    name: str
    strengths: Annotated[list[Any], BeforeValidator(_listed), Field(min_length=1)] | None = None
    max_drop: Fraction | None = None
    label: str | None = None
    models: Names | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        parts = split_defences(self.name)
        open_parts = [name for name, strength in parts if strength is None]
        if "strength" in self.options:
            raise ValueError("Unknown key 'strength'. Did you mean 'strengths'?")
        if (self.strengths or self.max_drop is not None) and not open_parts:
            raise ValueError(f"{self.name!r} leaves no strength for `strengths` or `max_drop` to set.")
        if self.max_drop is not None and (self.strengths or len(parts) > 1):
            raise ValueError("`max_drop` finds the strength of one defence. Leave out `strengths` and combinations.")
        for _, strength in parts:
            if strength is not None:
                parse_number(strength)
        return self


class Substitute(Section):
    model: Weights
    data: DataSource | None = None
    split: str = "train"


class AttackSection(Section):
    """Other keys go to the attack's class."""

    model_config = ConfigDict(extra="allow")
    _short = "name"
    name: Annotated[str, AfterValidator(attack_name)]
    eps: Annotated[list[Radius], BeforeValidator(_listed), Field(min_length=1)] | None = None
    preset: str | None = None
    nb_gradients: Count = 1
    bpda: str | None = None
    substitute: Substitute | None = None
    label: str | None = None
    models: Names | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.name == "Substitute") != (self.substitute is not None):
            raise ValueError('The Substitute attack, and no other, needs `substitute = { model = "..." }`.')
        for key in {"seed", "verbose", "batch_size"} & set(self.options):
            raise ValueError(f"The study sets `{key}` for all attacks. Remove it here.")
        return self


class TransferSection(Section):
    models: Names | None = None
    attacks: Annotated[list[Annotated[str, _one_of("FGSM", "PGD", "MIM", "APGD")]], Field(min_length=1)] = [
        "FGSM",
        "PGD",
        "MIM",
    ]
    eps: Radius | None = None
    input_shape: Shape | None = None


class EnsembleAttacksSection(Section):
    _short = "ensemble"
    ensemble: str
    eps: Radius | None = None
    nb_gradients: Annotated[int, Field(ge=2, strict=True)] = 10
    nb_draws: Count = 1
    held_out: Annotated[int, Field(ge=0, strict=True)] = 0
    weights: list[float] | None = None

    @model_validator(mode="after")
    def _has_one_source_of_weights(self) -> Self:
        if self.held_out and self.weights:
            raise ValueError("Give SAGA's `weights`, or `held_out` images to search for them, but not both.")
        return self


class AuditSection(Member):
    max_drop: Fraction | None = None
    eps: Radius | None = None
    max_queries: Count | None = None
    threat_models: Annotated[list[Annotated[str, _one_of(*THREAT_MODELS)]], Field(min_length=1)] = list(THREAT_MODELS)
    max_iter: Count = 20
    nb_gradients: Count = 20

    @model_validator(mode="after")
    def _has_a_strength_to_find(self) -> Self:
        DefenceSection(name=self.defence, max_drop=self.max_drop)
        return self


class Study(Section):
    title: str = "Robustness study"
    seed: Annotated[int, Field(ge=0, strict=True)] = 0
    eps: Radius = 8 / 255
    eps_l2: Radius | None = None
    max_queries: Count = 1000
    draws: Count = 10
    clean_draws: Count = 3
    max_clean_cost: Fraction = 0.05
    batch_size: Count = 32
    shard_size: Count = 64
    precision: Annotated[str, _one_of("auto", "float32", "bfloat16", "float16")] = "auto"
    save: Annotated[str, _one_of("none", "exact", "png")] = "none"
    data: Data
    models: Annotated[dict[str, Model], _by_name(lambda source: Path(source).name), Field(min_length=1)]
    ensembles: dict[str, EnsembleSection] = {}
    defences: Annotated[list[DefenceSection], BeforeValidator(_listed)] = []
    attacks: Annotated[list[AttackSection], BeforeValidator(_listed)] = []
    transfer: Annotated[list[TransferSection], BeforeValidator(_listed)] = []
    ensemble_attacks: Annotated[list[EnsembleAttacksSection], BeforeValidator(_listed)] = []
    audits: Annotated[list[AuditSection], BeforeValidator(_listed)] = []

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        for name in set(self.models) & set(self.ensembles):
            raise ValueError(f"{name!r} names both a model and an ensemble. Rename one.")
        targets = [*self.models, *self.ensembles]
        limited: Sequence[Any] = [*self.defences, *self.attacks, *self.transfer]
        for name in [name for section in limited for name in section.models or []] + [a.model for a in self.audits]:
            check_choice("models", name, targets)
        for member in [member for ensemble in self.ensembles.values() for member in ensemble.members]:
            check_choice("members", member.model, self.models)
        copied = [name for name, model in self.models.items() if model.second_copy]
        for attack in self.attacks:
            if attack.bpda != SECOND_COPY:
                check_choice("bpda", attack.bpda or targets[0], self.models)
            elif lacking := [name for name in attack.models or targets if name not in copied]:
                raise ValueError(f"BPDA needs a `second_copy` of {', '.join(lacking)}. Add one, or limit its `models`.")
        for comparison in self.ensemble_attacks:
            check_choice("ensemble", comparison.ensemble, self.ensembles)
        if not (self.attacks or self.transfer or self.ensemble_attacks or self.audits):
            raise ValueError("The study attacks nothing. Add `attacks`, `transfer`, `ensemble_attacks` or `audits`.")
        return self
