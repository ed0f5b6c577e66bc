"""Users' own code: `file.py:Name`, `module:Name`, or the name of an installed package's entry point."""

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, TypedDict

from art_vit.checks import suggestion
from art_vit.errors import UserError

ATTACK_GROUP = "art_vit.attacks"
DEFENCE_GROUP = "art_vit.defences"
_FILE_MODULE_PREFIX = "art_vit_file_"
_REFERENCE = re.compile(r"(.+\.py|\w+(\.\w+)*):[^\W\d]\w*")

# For each place: its module, and the hash of its code when it was imported.
_imported: dict[str, tuple[ModuleType, str]] = {}


class PlugInStamp(TypedDict):
    """Where a class lies, and the hash of its code."""

    reference: str
    code: str


def is_reference(text: str) -> bool:
    return bool(_REFERENCE.fullmatch(text))


def installed(group: str) -> dict[str, str]:
    """From the names of a group's entry points to their references. Nothing is imported."""
    return {point.name: f"{point.module}:{point.attr}" for point in metadata.entry_points(group=group)}


def beside(folder: str | Path, reference: str) -> str:
    """With a file's path made absolute."""
    place, _, name = reference.rpartition(":")
    return f"{Path(folder, Path(place).expanduser()).absolute()}:{name}" if place.endswith(".py") else reference


def short_name(reference: str) -> str:
    """Without folders, which mean nothing to a report's readers."""
    return Path(reference).name if is_reference(reference) else reference


def load(reference: str) -> Any:
    """This runs the user's code. Code that has been edited since it was imported is imported again."""
    place, _, name = reference.rpartition(":")
    if place in _imported and _code_hash(_imported[place][0]) != _imported[place][1]:
        _forget(place)
    if place not in _imported:
        module = _import(place)
        _imported[place] = module, _code_hash(module)
    module = _imported[place][0]
    if not callable(getattr(module, name, None)):
        raise UserError(f"{place} has no class or function {name!r}.{suggestion(name, dir(module))}")
    return getattr(module, name)


def stamp(reference: str) -> PlugInStamp:
    load(reference)
    return {"reference": reference, "code": _imported[reference.rpartition(":")[0]][1]}


def users_modules() -> list[ModuleType]:
    """The loaded code that no installed package holds, so that another machine cannot import it."""
    return [each for module, _ in _imported.values() for each in own_modules(module) if not _is_installed(each)]


def own_modules(root: ModuleType) -> list[ModuleType]:
    """The module, and what it imports, in any number of steps, from its own package or from no installed one."""
    found = [root]
    package = root.__name__.partition(".")[0]
    for module in found:
        for other in filter(None, map(sys.modules.get, _imported_names(module))):
            is_own = other.__name__.partition(".")[0] == package or not _is_installed(other)
            if is_own and other not in found and _source(other) and not other.__name__.startswith("art_vit."):
                found.append(other)
    return found


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise UserError(f"There is no file {place}.")
    folder = Path(place).parent if is_file else Path.cwd()
    # Another plug-in's `layers.py`, which is imported already, would pass for the one in this folder.
    for other in [other for other in _imported if _has_namesake(_imported[other][0], folder.absolute())]:
        _forget(other)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        return _run_file(Path(place)) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise UserError(f"{place} cannot be imported. {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(folder))


def _forget(place: str) -> None:
    """Have the next `load` import its code again."""
    for module in own_modules(_imported.pop(place)[0]):
        sys.modules.pop(module.__name__, None)


def _has_namesake(root: ModuleType, folder: Path) -> bool:
    """Whether one of the modules of `root` has the name of another module in `folder`."""
    for module in own_modules(root):
        package = module.__name__.partition(".")[0]
        here = [path for path in (folder / package, folder / f"{package}.py") if path.exists()]
        if here and not _is_installed(module) and not any(map(Path(module.__file__ or "").is_relative_to, here)):
            return True
    return False


def _run_file(path: Path) -> ModuleType:
    name = _FILE_MODULE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Not through the import system, whose cache of bytecode misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _source(module: ModuleType) -> bytes:
    path = Path(getattr(module, "__file__", None) or "")
    return path.read_bytes() if path.suffix == ".py" and path.is_file() else b""


def _is_installed(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    folders = set(Path(getattr(module, "__file__", None) or "").parts)
    return package in (*sys.stdlib_module_names, "art_vit") or bool(folders & {"site-packages", "dist-packages"})


def _imported_names(module: ModuleType) -> Iterator[str]:
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(_source(module))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
                yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def _code_hash(module: ModuleType) -> str:
    return hashlib.sha256(b"\0".join(map(_source, own_modules(module)))).hexdigest()[:16]
