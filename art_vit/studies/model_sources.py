"""A study's models: from the hub, a checkpoint or the user's own function, with a fingerprint of each."""

import hashlib
import inspect
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from art_vit.estimators.runner import logits_of
from art_vit.models import ModelLoadError, Pretrained, load_pretrained
from art_vit.randomness import seeded
from art_vit.studies import plug_ins
from art_vit.studies.sections import Settings, Weights


def copy_name(model: str) -> str:
    return f"{model} (second copy)"


def substitute_name(weights: Weights) -> str:
    return f"substitute {hashlib.sha256(weights.model_dump_json().encode()).hexdigest()[:8]}"


def load_models(study: Settings, substitutes: Iterable[Weights] = ()) -> tuple[dict[str, Pretrained], dict[str, str]]:
    """Every model that the study needs, and the fingerprints, by name."""
    sections: dict[str, Weights] = dict(study.models)
    sections |= {copy_name(name): model.second_copy for name, model in study.models.items() if model.second_copy}
    models = {name: _load(name, section) for name, section in sections.items()}
    _check_same_classes(models)
    nb_classes = next(iter(models.values())).nb_classes
    for section in substitutes:
        name = substitute_name(section)
        sections[name], models[name] = section, _load(name, section)
        if models[name].nb_classes != nb_classes:
            with seeded(0, "new head"):
                models[name].replace_head(nb_classes)
    return models, {name: _fingerprint(models[name], section) for name, section in sections.items()}


def _load(name: str, section: Weights) -> Pretrained:
    try:
        # What a factory or a new head draws must not differ from one start to the next.
        with seeded(0, "initial weights"):
            model = _from_factory(section) if section.factory else _from_source(section)
        if section.weights:
            _load_weights(model.module, Path(section.weights))
        return _described(model, section)
    except (ValueError, TypeError) as error:
        raise ModelLoadError(f"Model {name!r}: {error}") from error


def _from_source(section: Weights) -> Pretrained:
    assert section.source is not None
    if Path(section.source).is_file():
        raise ValueError(
            f"{section.source} holds only weights. Give it as `weights` (--weights), with the architecture's timm "
            "name as the source."
        )
    if Path(section.source).is_absolute() and not Path(section.source).exists():
        raise ValueError(f"There is no folder {section.source}.")
    return load_pretrained(section.source, **{"pretrained": section.weights is None, **section.args})


def _from_factory(section: Weights) -> Pretrained:
    made = plug_ins.load(str(section.factory))(**section.args)
    if isinstance(made, Pretrained):
        return made
    if not isinstance(made, nn.Module):
        raise ValueError(f"The factory must return a torch module, not {type(made).__name__}.")
    if section.input_shape is None:
        raise ValueError("A factory's module needs `input_shape`, and `mean` and `std` unless it takes 0…1.")
    channels = section.input_shape[0]
    try:
        like = next(made.parameters(), torch.zeros(0))
        with torch.no_grad():
            nb_classes = logits_of(made.eval()(like.new_zeros(1, *section.input_shape))).shape[1]
    except RuntimeError as error:
        raise ValueError(f"The module fails on images of shape {section.input_shape}: {error}") from error
    if nb_classes < 2:
        raise ValueError("The module must return one score for each class. For a single logit z, return (0, z).")
    return Pretrained(made, section.input_shape, nb_classes, (0.0,) * channels, (1.0,) * channels)


def _load_weights(module: nn.Module, path: Path) -> None:
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")
    state: Any
    try:
        if path.suffix == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"{path} is damaged, or holds more than tensors and is not unpickled. Save `model.state_dict()`."
        ) from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{path} holds no state dict. Save `model.state_dict()`.")
    state = next(
        (state[k] for k in ("state_dict", "model_state_dict", "model") if isinstance(state.get(k), dict)), state
    )
    if set(state) != set(module.state_dict()):
        state = {str(key).removeprefix("module.").removeprefix("_orig_mod."): value for key, value in state.items()}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit the model. Check `args`, such as num_classes. {error!s:.400}") from error


def _described(model: Pretrained, section: Weights) -> Pretrained:
    changes = section.model_dump(include={"input_shape", "crop_pct", "class_names"}, exclude_none=True)
    channels = (section.input_shape or model.input_shape)[0]
    for key, values in {"mean": section.mean, "std": section.std}.items():
        if values is not None:
            if len(values) not in (1, channels):
                raise ValueError(f"`{key}` needs one number, or one for each of the {channels} channels.")
            changes[key] = tuple(values) * (channels // len(values))
    return replace(model, **changes)


def _check_same_classes(models: dict[str, Pretrained]) -> None:
    counts = {name: model.nb_classes for name, model in models.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"The models of a study share its labels, but their numbers of classes differ: {counts}.")
    named = [(name, model.class_names) for name, model in models.items() if model.class_names]
    for name, names in named[1:]:
        if names != named[0][1] and sorted(names) == sorted(named[0][1]):
            raise ValueError(f"{name} and {named[0][0]} have the same classes in another order. Study them apart.")


def _own_sources(factory: Any, module: nn.Module) -> list[Path]:
    """The factory's file, and those of the layers' classes that no installed library holds."""
    files = [getattr(inspect.getmodule(each), "__file__", None) for each in (factory, *map(type, module.modules()))]
    own = [file for file in files[1:] if file and not {"site-packages", "dist-packages"} & set(Path(file).parts)]
    return [Path(file) for file in dict.fromkeys([files[0], *own]) if file]


def _fingerprint(model: Pretrained, section: Weights) -> str:
    """Of the weights, the preprocessing, and a factory's source files."""
    described = (model.input_shape, model.mean, model.std, model.crop_pct, model.interpolation, model.config)
    digest = hashlib.sha256(repr((described, sorted(section.args.items()))).encode())
    if section.factory:
        digest.update(section.factory.rpartition(":")[2].encode())
        for source in _own_sources(plug_ins.load(str(section.factory)), model.module):
            digest.update(source.read_bytes())
    for key, tensor in {**dict(model.module.named_buffers()), **model.module.state_dict()}.items():
        if isinstance(tensor, torch.Tensor):
            digest.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
