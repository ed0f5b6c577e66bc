"""Finished work on disk: names that follow from what decides a result, and files that are whole or count as missing."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from art_vit.files import replacing


def digest(*parts: Any) -> str:
    """A short hash of anything that JSON can spell, or that has a `str`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def write_arrays(path: Path, arrays: Mapping[str, Any], *, compressed: bool = False) -> None:
    with replacing(path) as file:
        (np.savez_compressed if compressed else np.savez)(file, allow_pickle=False, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """The arrays of an `.npz` file, or None if it is missing or damaged."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return dict(stored)
    except (ValueError, EOFError, OSError, TypeError, NotImplementedError, zipfile.BadZipFile, zlib.error):
        return None


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, default=str))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))
