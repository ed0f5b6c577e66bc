"""Loading and saving a classifier together with the size, normalisation and class names that belong to it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import safetensors.torch
import timm
import timm.data
import torch
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from torch import nn

from art_vit.checks import import_extra, suggestion
from art_vit.models import transformers_vit
from art_vit.models.shapes import check_input_shape
from art_vit.models.transformers_processor import (
    ImageSettings,
    pair,
    per_channel,
    processor_config,
    read_processor,
    taking_rgb,
)


class ModelLoadError(ValueError):
    """A model could not be found, downloaded or read."""


@dataclass
class Pretrained:
    """A module that takes normalised images, and how its images are made. `config` is timm's `config.json`."""

    module: Any
    input_shape: tuple[int, int, int]
    nb_classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = 1.0
    interpolation: str = "bicubic"
    class_names: list[str] | None = None
    config: dict[str, Any] | None = None

    def replace_head(self, nb_classes: int, class_names: list[str] | None = None) -> None:
        """Put a new, untrained head on the module."""
        if self.config is not None:
            self.module.reset_classifier(nb_classes)
        else:
            for layer in self.module.named_modules():
                if isinstance(layer[1], nn.Linear) and "classifier" in layer[0]:
                    self.module.set_submodule(layer[0], nn.Linear(layer[1].in_features, nb_classes))
            self.module.num_labels = self.module.config.num_labels = nb_classes
        self.nb_classes, self.class_names = nb_classes, class_names

    def save(self, folder: str | Path) -> None:
        """Write a folder that `load_pretrained` reads, as does timm or transformers."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if self.config is None:
            if self.class_names:
                self.module.config.id2label = dict(enumerate(self.class_names))
                self.module.config.label2id = {name: index for index, name in enumerate(self.class_names)}
            self.module.save_pretrained(folder)
            order = tuple(range(self.input_shape[0]))
            settings = ImageSettings(
                self.input_shape[1:], self.mean, self.std, order, self.crop_pct, self.interpolation
            )
            name, config = "preprocessor_config.json", processor_config(settings)
        else:
            safetensors.torch.save_model(self.module, str(folder / "model.safetensors"))
            name, config = "config.json", {**self.config, **_timm_description(self)}
        (folder / name).write_text(json.dumps(config, indent=2), encoding="utf-8")
        # safetensors makes its files readable by their owner alone, whatever the umask.
        for weights in folder.glob("model*.safetensors"):
            shutil.copymode(folder / name, weights)


@torch.inference_mode(False)
def load_pretrained(name: str | Path, *, pretrained: bool = True, **model_args: Any) -> Pretrained:
    """Load a timm name, a Hugging Face repository or a local folder in either's format.

    `model_args` go to `timm.create_model`. `pretrained=False` gives the architecture with random weights.
    """
    name = str(name)
    if model_args.get("img_size") is not None:
        check_input_shape((model_args.get("in_chans", 3), *pair(model_args["img_size"])))
    try:
        if Path(name).expanduser().is_dir():
            return _from_repository(str(Path(name).expanduser()), pretrained, model_args)
        if Path(name).is_file():
            raise ModelLoadError(f"{name} is a file. Pass the folder that holds config.json and the weights.")
        if "/" in name:
            return _from_repository(name.removeprefix("hf-hub:"), pretrained, model_args)
        return _from_timm_name(name, pretrained, model_args)
    except LocalEntryNotFoundError as error:
        raise ModelLoadError(
            f"{name} is not in the cache and could not be downloaded. Check the name, the network connection and "
            "HF_HUB_OFFLINE, or pass a local folder."
        ) from error
    except (HfHubHTTPError, HFValidationError) as error:
        raise ModelLoadError(
            f"{name} is neither a local folder nor a Hugging Face model that can be downloaded. Check the spelling, "
            f"and log in if it is private. The hub said: {str(error).strip().splitlines()[0]}"
        ) from error
    except (OSError, RuntimeError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise ModelLoadError(f"{name} could not be loaded: {error}") from error


def _from_timm_name(name: str, pretrained: bool, model_args: dict[str, Any]) -> Pretrained:
    if not timm.is_model(name):
        raise ModelLoadError(
            f"Unknown model {name!r}: it is no timm name, no local folder, and no Hugging Face repository "
            f"(`owner/name`).{suggestion(name, timm.list_models())}"
        )
    module = timm.create_model(name, pretrained=pretrained, **model_args)
    return _describe_timm(module, {"architecture": name.split(".")[0]}, model_args)


def _from_repository(repository: str, pretrained: bool, model_args: dict[str, Any]) -> Pretrained:
    config = _read_json(repository, "config.json")
    if "architecture" in config:
        return _from_timm_repository(repository, config, pretrained, model_args)
    if "model_type" not in config:
        raise ModelLoadError(f"The config.json of {repository} is in neither timm's nor transformers' format.")
    if model_args or not pretrained:
        raise ModelLoadError(f"{repository} is in transformers' format; only timm's models take other settings.")
    processor = _read_json(repository, "preprocessor_config.json")
    try:
        return _from_transformers(repository, config, read_processor(repository, config, processor))
    except (ModelLoadError, HFValidationError):
        raise
    except (ValueError, KeyError) as error:
        reason = f"its configuration has no {error}" if isinstance(error, KeyError) else error
        raise ModelLoadError(f"{repository} could not be loaded: {reason}") from error


def _from_timm_repository(
    repository: str, config: dict[str, Any], pretrained: bool, model_args: dict[str, Any]
) -> Pretrained:
    source, overlay = "local-dir" if Path(repository).is_dir() else "hf-hub", None
    if pretrained and config.get("model_type") == "timm_wrapper" and _has_safetensors(repository):
        # transformers' `TimmWrapper` may have put its own name before that of each weight.
        weights = {name.removeprefix("timm_model."): value for name, value in _weights(repository).items()}
        overlay = {"source": "", "state_dict": weights}
    module = timm.create_model(f"{source}:{repository}", pretrained, pretrained_cfg_overlay=overlay, **model_args)
    module.pretrained_cfg.pop("state_dict", None)
    return _describe_timm(module, config, model_args)


def _from_transformers(repository: str, config: dict[str, Any], settings: ImageSettings) -> Pretrained:
    takes_rgb = list(settings.order) == sorted(settings.order)
    if takes_rgb and transformers_vit.is_convertible(config) and _has_safetensors(repository):
        weights = transformers_vit.timm_weights(_weights(repository))
        arguments, eps = transformers_vit.timm_arguments(config), config.get("layer_norm_eps", 1e-12)
        module = timm.create_model("vit_base_patch16_224", num_classes=len(weights.get("head.weight", ())), **arguments)
        module.load_state_dict(weights)
        _set_layer_norm_eps(module, eps)
        loaded = _describe_transformers(module, module.num_classes, config, settings)
        loaded.config = {"architecture": "vit_base_patch16_224", "model_args": arguments, "layer_norm_eps": eps}
        return loaded
    transformers = import_extra("transformers", "transformers")
    module, info = transformers.AutoModelForImageClassification.from_pretrained(repository, output_loading_info=True)
    missing = sorted(info["missing_keys"])
    if any("classifier" not in key for key in missing):
        raise ModelLoadError(f"The checkpoint of {repository} lacks weights that the model needs: {missing[:3]}.")
    loaded = _describe_transformers(module, module.config.num_labels, config, taking_rgb(module, settings))
    if missing:
        loaded.nb_classes = 0
    return loaded


def _weights(repository: str) -> dict[str, torch.Tensor]:
    return safetensors.torch.load_file(_fetch(repository, "model.safetensors"))


def _has_safetensors(repository: str) -> bool:
    try:
        return Path(_fetch(repository, "model.safetensors")).is_file()
    except huggingface_hub.errors.EntryNotFoundError:
        return False


def _fetch(repository: str, filename: str) -> str:
    if Path(repository).is_dir():
        return str(Path(repository, filename))
    return huggingface_hub.hf_hub_download(repository, filename)


def _read_json(repository: str, filename: str) -> dict[str, Any]:
    return json.loads(Path(_fetch(repository, filename)).read_bytes())


def _set_layer_norm_eps(module: nn.Module, eps: float) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.eps = eps


def _describe_timm(module: Any, config: dict[str, Any], model_args: dict[str, Any]) -> Pretrained:
    model_args = {**(config.get("model_args") or {}), **model_args}
    model_args.pop("num_classes", None)
    kept = {"architecture": config["architecture"], "model_args": model_args}
    if "layer_norm_eps" in config:
        kept["layer_norm_eps"] = config["layer_norm_eps"]
        _set_layer_norm_eps(module, config["layer_norm_eps"])
    data = timm.data.resolve_model_data_config(module)
    channels = model_args.get("in_chans", data["input_size"][0])
    size = pair(model_args.get("img_size", data["input_size"][1:]))
    mean, std = (per_channel(data[key], channels) for key in ("mean", "std"))
    names = _timm_class_names(module)
    shape = (channels, *size)
    return Pretrained(
        module.eval(), shape, module.num_classes, mean, std, data["crop_pct"], data["interpolation"], names, kept
    )


def _timm_class_names(module: Any) -> list[str] | None:
    names = module.pretrained_cfg.get("label_names")
    if names and len(names) == module.num_classes:
        return [names[str(index)] for index in range(len(names))] if isinstance(names, dict) else list(names)
    subset = timm.data.infer_imagenet_subset(module)
    if subset is None:
        return None
    imagenet = timm.data.ImageNetInfo(subset)
    return [imagenet.index_to_description(index) for index in range(module.num_classes)]


def _describe_transformers(
    module: nn.Module, nb_classes: int, config: dict[str, Any], settings: ImageSettings
) -> Pretrained:
    labels = config.get("id2label") or {}
    names = [labels[str(index)] for index in range(nb_classes)] if len(labels) == nb_classes else None
    shape, geometry = (len(settings.mean), *settings.size), (settings.crop_pct, settings.interpolation)
    return Pretrained(module.eval(), shape, nb_classes, settings.mean, settings.std, *geometry, names)


def _timm_description(model: Pretrained) -> dict[str, Any]:
    data = {
        "input_size": model.input_shape,
        "mean": model.mean,
        "std": model.std,
        "crop_pct": model.crop_pct,
        "interpolation": model.interpolation,
        "num_classes": model.nb_classes,
        **{key: model.module.pretrained_cfg.get(key) for key in ("first_conv", "classifier", "fixed_input_size")},
    }
    names = {"label_names": model.class_names} if model.class_names else {}
    return {"num_classes": model.nb_classes, "pretrained_cfg": data, **names}
