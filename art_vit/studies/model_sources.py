"""A study's models: from the hub, a checkpoint or the user's own function, with a fingerprint of each."""

import hashlib
import inspect
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
from torch import nn

from art_vit.errors import UserError
from art_vit.estimators.defended_model import DefendedModel
from art_vit.estimators.runner import logits_of
from art_vit.models import ModelLoadError, Pretrained, load_pretrained
from art_vit.models.folders import WEIGHTS
from art_vit.models.loading import stored_in
from art_vit.models.stored import StoredClassifier, StoredEnsemble, member_folder
from art_vit.randomness import seeded
from art_vit.studies import plug_ins
from art_vit.studies.deployed import PACING, is_onnx, is_url
from art_vit.studies.deployed_sources import load_deployed
from art_vit.studies.sections import Settings, Weights
from art_vit.studies.study_model import StudyModel, study_model

_OF_ONE_MODEL = ("weights", "args", "input_shape", "mean", "std")


def copy_name(model: str) -> str:
    return f"{model} (second copy)"


def substitute_name(weights: Weights) -> str:
    # Keys that came after the first release count only where they are set, so that its folders keep their names.
    unset = {"saved_defences", "defence_classes"} - set(weights.model_dump(exclude_defaults=True))
    return f"substitute {hashlib.sha256(weights.model_dump_json(exclude=unset).encode()).hexdigest()[:8]}"


def load_models(
    study: Settings, substitutes: Iterable[Weights] = ()
) -> tuple[dict[str, StudyModel], dict[str, Weights]]:
    """Every model that the study needs, and the section that it came from, by name."""
    named: dict[str, Weights] = dict(study.models)
    named |= {copy_name(name): model.second_copy for name, model in study.models.items() if model.second_copy}
    deployed = {name: each for name, each in named.items() if is_url(each.source or "") or is_onnx(each.source or "")}
    loaded = [each for name, section in named.items() if name not in deployed for each in _load(name, section)]
    # Endpoints come last, since they may learn their classes from the others.
    for name, section in sorted(deployed.items(), key=lambda item: is_url(item[1].source or "")):
        try:
            loaded.append((name, load_deployed(section, study.data, {n: model for n, model, _ in loaded}), section))
        except (ValueError, TypeError) as error:
            raise ModelLoadError(f"Model {name!r}: {error}") from error
    _check_same_classes({name: model for name, model, _ in loaded if name in named})
    nb_classes = loaded[0][1].nb_classes
    for name, section in {substitute_name(section): section for section in substitutes}.items():
        loaded += _load(name, section)
        if loaded[-1][1].members:
            raise UserError(f"A substitute is one model, but {section.source} holds an ensemble.")
        if loaded[-1][1].nb_classes != nb_classes:
            with seeded(0, "new head"):
                loaded[-1][1].replace_head(nb_classes)
    return {name: model for name, model, _ in loaded}, {name: section for name, _, section in loaded}


def _load(name: str, section: Weights) -> list[tuple[str, StudyModel, Weights]]:
    """The model, after its members if it is a saved ensemble."""
    try:
        folder = Path(section.source or "")
        stored = stored_in(folder) if section.source and folder.is_dir() else None
        if not isinstance(stored, StoredEnsemble):
            return [(name, _load_one(section), section)]
        if fixed := [key for key in _OF_ONE_MODEL if getattr(section, key)]:
            raise UserError(f"`{fixed[0]}` is for one model, but {folder} holds an ensemble. Remove it.")
        members = {f"{name} (member {i})": folder / member_folder(i) for i in range(stored.nb_members)}
        for member in members.values():
            if not member.is_dir() or member.resolve().parent != folder.resolve():
                raise UserError(f"{member} is missing, or is a link that leaves the ensemble's folder.")
    except (ValueError, TypeError) as error:
        raise ModelLoadError(f"Model {name!r}: {error}") from error
    loaded = []
    for member_name, path in members.items():
        loaded += _load(member_name, section.model_copy(update={"source": str(path)}))
        # An ensemble takes its images as its first member does.
        model = loaded[-1][1]
        model.crop_pct = section.crop_pct or stored.crop_pct
        model.interpolation = stored.interpolation
        model.class_names = section.class_names or stored.class_names
    whole = replace(model, module=nn.Module(), input_shape=cast(Any, stored.input_shape), estimator=None, defences=[])
    return [*loaded, (name, replace(whole, members=list(members), rule=stored.rule), section)]


def _load_one(section: Weights) -> StudyModel:
    # What a factory or a new head draws must not differ from one start to the next.
    with seeded(0, "initial weights"):
        model = _from_factory(section) if section.factory else _from_source(section)
    if section.weights and not _fills_a_factory(section):
        _load_weights(model.module, Path(section.weights))
        if section.saved_defences and model.estimator is None:
            _refuse_to_drop_defences(Path(section.weights))
    return _described(study_model(model, section.saved_defences, section.defence_classes), section)


def _fills_a_factory(section: Weights) -> bool:
    return bool(section.factory and section.weights and Path(section.weights).is_dir())


def _refuse_to_drop_defences(weights: Path) -> None:
    try:
        stored = stored_in(weights.parent) if weights.name == WEIGHTS else None
    except ModelLoadError:
        return  # The file lies in no model's folder.
    if isinstance(stored, StoredClassifier) and stored.estimator.defences:
        raise UserError(
            f"{weights} was saved with defences, which the file alone does not hold. Name its folder instead, or set "
            "saved_defences = false."
        )


def _from_source(section: Weights) -> Pretrained:
    assert section.source is not None
    if Path(section.source).is_file():
        raise UserError(
            f"{section.source} holds only weights. Give it as `weights` (--weights), with the architecture's timm "
            "name as the source."
        )
    if Path(section.source).is_absolute() and not Path(section.source).exists():
        raise UserError(f"There is no folder {section.source}.")
    return load_pretrained(section.source, **{"pretrained": section.weights is None, **section.args})


def _from_factory(section: Weights) -> Pretrained:
    factory = plug_ins.load(str(section.factory))
    try:
        made = factory(**section.args)
    except Exception as error:  # The user's code may raise anything.
        raise UserError(f"{section.factory} raised {type(error).__name__}: {error}. Mend it, or its `args`.") from error
    if isinstance(made, Pretrained):
        return load_pretrained(str(section.weights), model=made.module) if _fills_a_factory(section) else made
    if not isinstance(made, nn.Module):
        raise UserError(f"The factory must return a torch module, not {type(made).__name__}.")
    if isinstance(made, DefendedModel) and made.defences:
        raise UserError(
            "The factory returns the module inside a defended classifier, which may lack some of the defences. Save "
            "the classifier with `save_pretrained`, and give that folder as the `source`."
        )
    if _fills_a_factory(section):
        return load_pretrained(str(section.weights), model=made)
    if section.input_shape is None:
        raise UserError(
            "A model from a `factory` needs `input_shape`. It also needs `mean` and `std`, unless it takes pixels in "
            "0…1."
        )
    channels = section.input_shape[0]
    try:
        like = next(made.parameters(), torch.zeros(0))
        with torch.no_grad():
            nb_classes = logits_of(made.eval()(like.new_zeros(1, *section.input_shape))).shape[1]
    except Exception as error:
        raise UserError(f"The module fails on images of shape {section.input_shape}: {error}") from error
    return Pretrained(made, section.input_shape, nb_classes, (0.0,) * channels, (1.0,) * channels)


def _load_weights(module: nn.Module, path: Path) -> None:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    state: Any
    try:
        if path.suffix == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, safetensors.SafetensorError) as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors. Other objects are never unpickled, because that could run "
            "code. Save `model.state_dict()`."
        ) from error
    if not isinstance(state, Mapping):
        raise UserError(f"{path} holds no state dict. Save `model.state_dict()`.")
    state = next(
        (state[k] for k in ("state_dict", "model_state_dict", "model") if isinstance(state.get(k), dict)), state
    )
    if set(state) != set(module.state_dict()):
        state = {str(key).removeprefix("module.").removeprefix("_orig_mod."): value for key, value in state.items()}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"{path} does not fit the model. Check `args`, such as num_classes. {error!s:.400}") from error


def _described(model: StudyModel, section: Weights) -> StudyModel:
    changes = section.model_dump(include={"input_shape", "crop_pct", "class_names"}, exclude_none=True)
    channels = (section.input_shape or model.input_shape)[0]
    for key, values in {"mean": section.mean, "std": section.std}.items():
        if values is not None:
            if len(values) not in (1, channels):
                raise UserError(f"`{key}` needs one number, or one for each of the {channels} channels.")
            changes[key] = tuple(values) * (channels // len(values))
    return replace(model, **changes)


def _check_same_classes(models: dict[str, StudyModel]) -> None:
    counts = {name: model.nb_classes for name, model in models.items()}
    if len(set(counts.values())) > 1:
        raise UserError(f"The models of a study share its labels, but their numbers of classes differ: {counts}.")
    named = [(name, model.class_names) for name, model in models.items() if model.class_names]
    for name, names in named[1:]:
        if names != named[0][1] and sorted(names) == sorted(named[0][1]):
            raise UserError(
                f"{name} and {named[0][0]} have the same classes in another order, so they cannot share the study's "
                "labels. Put them in separate studies."
            )


def _own_sources(factory: Any, module: nn.Module) -> list[Path]:
    """The factory's file, and those of the layers' classes that no installed library holds."""
    files = [getattr(inspect.getmodule(each), "__file__", None) for each in (factory, *map(type, module.modules()))]
    own = [file for file in files[1:] if file and not {"site-packages", "dist-packages"} & set(Path(file).parts)]
    return [Path(file) for file in dict.fromkeys([files[0], *own]) if file]


def description_of(model: StudyModel, section: Weights) -> str:
    """All that is said of a model in words and numbers, apart from its weights and its code."""
    described = (model.input_shape, model.mean, model.std, model.crop_pct, model.interpolation, model.config)
    defences = "".join(map(str, model.stored_defences))
    if is_url(section.source or ""):
        # A run that met its limit of calls must be able to go on with a higher one.
        settings = sorted(item for item in section.args.items() if item[0] not in PACING)
        return repr((described, settings, model.deployed.name, model.class_names, section.mean, section.std))
    return repr((described, sorted(section.args.items()))) + (section.factory or "").rpartition(":")[2] + defences


def fingerprint_of(model: StudyModel, section: Weights) -> str:
    """The name of a model that a run folder has not met: a hash of its description, weights and source files."""
    digest = hashlib.sha256(description_of(model, section).encode())
    if is_onnx(section.source or ""):
        digest.update(Path(str(section.source)).read_bytes() + repr((section.mean, section.std)).encode())
    if section.factory:
        for source in _own_sources(plug_ins.load(str(section.factory)), model.module):
            digest.update(source.read_bytes())
    for key, tensor in {**dict(model.module.named_buffers()), **model.module.state_dict()}.items():
        if isinstance(tensor, torch.Tensor):
            digest.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
