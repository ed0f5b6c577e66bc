"""Writing a model's folder so that a failure leaves the model that was there."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from art_vit.errors import UserError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"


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


@contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files then take their places in `folder`. Other files there stay."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new = work / "new"
    old = work / "old"
    try:
        new.mkdir()
        yield new
        _move_in(new, folder, old)
        shutil.rmtree(old, ignore_errors=True)
    except safetensors.SafetensorError as error:
        raise OSError(f"The weights could not be written to {folder}: {error}") from error
    finally:
        # Earlier files that could not be put back are not thrown away.
        shutil.rmtree(new if any(path.is_file() for path in old.rglob("*")) else work, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                folder.rmdir()


def _move_in(new: Path, folder: Path, old: Path) -> None:
    """The configurations leave first and arrive last, so new weights never load with old settings."""
    names = [path.relative_to(new) for path in new.rglob("*") if path.is_file()]
    names.sort(key=lambda name: (name.name != CONFIG, len(name.parts)))
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder. Save the model somewhere else.")
        # safetensors makes its files readable by their owner alone, whatever the umask.
        shutil.copymode(new / CONFIG, new / name)
        with (new / name).open("r+b") as file:
            os.fsync(file.fileno())
    moves = [(folder / name, old / name) for name in names if os.path.lexists(folder / name)]
    moves += [(new / name, folder / name) for name in reversed(names)]
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise
