"""The flags of `art-vit export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def export(
    model: Annotated[str, Argument(help="A saved model or ensemble, a timm name or a Hugging Face repository.")],
    out: Annotated[Path, Option(help="The file to write: .onnx, or .pt2 for torch.export.")],
    data: Annotated[
        str | None,
        Option(
            help="Images on which to check that the file answers as the model does. By default a few images of noise "
            "are used."
        ),
    ] = None,
    images: Annotated[
        int | None, Option(min=1, help="The number of images to check the file on. By default 256.")
    ] = None,
    split: Annotated[str | None, Option(help="The split of the data to use. By default it is the test split.")] = None,
    labels: Annotated[
        str | None, Option(help="Where the labels of --data are: the name of a column or a table, folders, or none.")
    ] = None,
    defence: Annotated[
        list[str] | None,
        Option(help="A defence to export in place of the saved ones, such as SND:0.02, or none. Repeatable."),
    ] = None,
    defence_class: Annotated[
        list[str] | None,
        Option(help="The class of a saved defence that you wrote yourself, as FILE.py:CLASS. Repeatable."),
    ] = None,
) -> None:
    """Write a model with its normalisation and its defences as one file for a server, and check that file."""
    from art_vit.commands.export import run_export

    where = {"data": data, "split": split, "labels": labels}
    run_export(model, out, images=images, defences=defence or [], defence_classes=defence_class or [], **where)
