"""Writing a model's folder so that a failure or a kill leaves a model that loads."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from art_vit.errors import UserError
from art_vit.files import replacing_files
from art_vit.models.lora import ADAPTER_CONFIG

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
# Holds the earlier model while a new one moves in.
_PREVIOUS = ".previous-model"
_MODEL_FILES = ("*config.json", "model*.safetensors*", "pytorch_model*.bin*", "member-*/**/*.*")


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def write_weights(module: nn.Module, folder: Path) -> None:
    state = module.state_dict()
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise UserError(f"The model's state {name!r} is not a tensor, and is never pickled. Make it a buffer.")
    # Copies, since safetensors refuses weights that are tied or are views.
    weights = {name: value.detach().to("cpu", copy=True).contiguous() for name, value in state.items()}
    safetensors.torch.save_file(weights, folder / WEIGHTS)


def whole_model_in(folder: Path) -> Path:
    """The folder itself, or the place of its earlier model if a save was killed before the new one was complete."""
    was_killed = not (folder / CONFIG).exists() and (folder / _PREVIOUS / CONFIG).exists()
    return folder / _PREVIOUS if was_killed else folder


@contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files then replace the model in `folder`. Other files there stay."""
    if (folder / ADAPTER_CONFIG).exists():
        raise UserError(f"{folder} holds an adapter, which would be applied to the saved model. Choose another folder.")
    try:
        # The configuration leaves first and arrives last, so new weights never load with old settings.
        with replacing_files(folder, CONFIG) as new:
            yield new
            if (folder / CONFIG).exists():
                _keep_previous(folder)
    except safetensors.SafetensorError as error:
        raise OSError(f"The weights could not be written to {folder}: {error}") from error
    finally:
        if (folder / CONFIG).exists():
            shutil.rmtree(folder / _PREVIOUS, ignore_errors=True)


def _keep_previous(folder: Path) -> None:
    shutil.rmtree(folder / _PREVIOUS, ignore_errors=True)
    for file in {path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()}:
        kept = folder / _PREVIOUS / file.relative_to(folder)
        kept.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(file.resolve(), kept)
        except OSError:  # Not every file system has hard links.
            shutil.copyfile(file, kept)
