"""Each number rises when a correction changes results. Stored work of a lower one is computed again."""

from collections.abc import Iterable, Mapping
from typing import Any

from art_vit.attacks.declaration import ATTACKS, Declaration

# Of the judge and its checks.
JUDGE_REVISION = 1
# Of the cascade and the line-up.
CASCADE_REVISION = 5


def revision_of(declaration: Declaration, options: Mapping[str, Any]) -> int:
    return declaration.revision(options) if callable(declaration.revision) else declaration.revision


def attacks_revision(names: Iterable[str]) -> int:
    """The corrections that our attacks of those names have had."""
    return sum(revision_of(ATTACKS[name].declaration, {}) for name in names)
