"""The flags of `art-vit demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from art_vit.cli.flags import Device, Precision
from art_vit.errors import UserError


def demo(
    data: Annotated[str | None, Option(help="Your own photographs, with or without labels.")] = None,
    offline: Annotated[bool, Option("--offline", help="Train two small models on digits; download nothing.")] = False,
    images: Annotated[int | None, Option(min=1, help="Images to assess. By default 20, or 64 offline.")] = None,
    queries: Annotated[
        int | None, Option(min=1, help="A query attack's budget for each image. By default 16, or 200 offline.")
    ] = None,
    out: Annotated[Path, Option(help="The HTML page to write.")] = Path("art-vit-demo.html"),
    precision: Precision = "auto",
    device: Device = None,
) -> None:
    """Assess a pretrained ViT with and without a defence, attack it and a ResNet together, and write the verdict."""
    if offline and data is not None:
        raise UserError("--offline trains on digits, so it cannot take --data. Leave one of them out.")
    from art_vit.commands.demo import run_demo

    run_demo(data=data, offline=offline, images=images, queries=queries, out=out, precision=precision, device=device)
