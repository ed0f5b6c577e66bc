"""The flags of `art-vit list`."""

from enum import StrEnum
from typing import Annotated

from typer import Argument


class Listed(StrEnum):
    attacks = "attacks"
    defences = "defences"
    protocols = "protocols"


def list_available(
    kind: Annotated[Listed | None, Argument(help="What to list. By default all three are listed.")] = None,
) -> None:
    """Show the attacks, defences and protocols (kinds of measurement) that a study can name, and what each needs."""
    from art_vit.commands.listing import print_available

    print_available(kind)
