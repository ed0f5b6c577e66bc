"""The flags of `art-vit export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from art_vit.cli.flags import DataFlags
from art_vit.cli.model_flags import ModelFlags
from art_vit.errors import UserError

_DEFAULT_IMAGES = 256


def export(
    model: Annotated[
        str,
        Argument(
            help="The model: a timm name, a Hugging Face repository, a folder with a model or an ensemble, or a "
            "function that builds it (FILE.py:FUNCTION)."
        ),
    ],
    out: Annotated[Path, Option(help="The file to write: .onnx, or .pt2 for torch.export.")],
    data: Annotated[
        str | None,
        Option(
            help="Images on which to check that the file answers as the model does. By default a few images of noise "
            "are used."
        ),
    ] = None,
    images: Annotated[
        int | None, Option(min=1, help=f"The number of images to check the file on. By default {_DEFAULT_IMAGES}.")
    ] = None,
    *,
    chosen: DataFlags,
    flags: ModelFlags,
) -> None:
    """Write a model with its normalisation and its defences as one file for a server, and check that file."""
    if data is None and (images or chosen != DataFlags()):
        raise UserError("--images, --split and --labels only apply to --data. Give --data too, or leave them out.")
    description = flags.described(model)
    from art_vit.commands.export import run_export

    where = None if data is None else {"source": data, **asdict(chosen)}
    run_export(description, flags.defence, out, where, images or _DEFAULT_IMAGES)
