"""The command that was typed, for a page that suggests it again with a change."""

from collections.abc import Callable, Mapping
from typing import Any

from art_vit.opening.description import shown


def again(command: str, given: Mapping[str, Any]) -> Callable[..., list[str]]:
    """`given` has the arguments by their flags, or by their names where they have none."""

    def words(**changes: object) -> list[str]:
        found = ["art-vit", command]
        for flag, value in {**given, **{f"--{name}": value for name, value in changes.items()}}.items():
            for each in value if isinstance(value, list | tuple) else [value]:
                # Credentials and a query string are never written down.
                text = str(each) if shown(str(each)) == str(each) else "env:MODEL_URL"
                if flag.startswith("-"):
                    found.append(flag)
                if each is not True:
                    found.append(text)
        return found

    return words
