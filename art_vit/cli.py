"""The arguments of `art-vit`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Precision = Annotated[str, Option(help="auto, float32, bfloat16 or float16. Verdicts are always taken in float32.")]
Device = Annotated[str | None, Option(help="A torch device, such as cpu or cuda:1. By default a GPU if there is one.")]


@app.callback()
def _describe() -> None:
    """Attack and defend Vision Transformers."""


@app.command()
def demo(
    data: Annotated[str | None, Option(help="Your own photographs, with or without labels.")] = None,
    offline: Annotated[bool, Option("--offline", help="Train two small models on digits; download nothing.")] = False,
    images: Annotated[int | None, Option(min=1, help="Images to attack. By default 4, or 64 offline.")] = None,
    queries: Annotated[int | None, Option(min=1, help="Square's budget. By default 50, or 200 offline.")] = None,
    out: Annotated[Path, Option(help="The HTML page to write.")] = Path("art-vit-demo.html"),
    precision: Precision = "auto",
    device: Device = None,
) -> None:
    """Attack a ViT and a ResNet together, defend the ViT, and write a page with the images."""
    from art_vit.commands.demo import run_demo

    run_demo(data=data, offline=offline, images=images, queries=queries, out=out, precision=precision, device=device)


@app.command()
def finetune(
    model: Annotated[str, Option(help="A timm name, a Hugging Face repository or a local folder.")],
    data: Annotated[str, Option(help="Labelled images. Where they have splits, the training split is used.")],
    out: Annotated[Path, Option(help="The folder for the model and its checkpoint. Run again to resume.")],
    defence: Annotated[list[str] | None, Option(help="A defence to keep on, such as PRDrop:0.1. Repeatable.")] = None,
    new_head: Annotated[bool, Option("--new-head", help="Give the model a new head for the data's classes.")] = False,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Start from random weights.")] = False,
    model_arg: Annotated[list[str] | None, Option(help="NAME=VALUE for timm.create_model. Repeatable.")] = None,
    test_data: Annotated[str | None, Option(help="Labelled images on which to report accuracy at the end.")] = None,
    epochs: Annotated[int, Option(min=1)] = 1,
    batch_size: Annotated[int, Option(min=1)] = 64,
    learning_rate: float = 1e-4,
    weight_decay: float = 0.05,
    augment: Annotated[bool, Option("--augment", help="Mirror and shift the images.")] = False,
    seed: Annotated[int, Option(min=0)] = 0,
    precision: Precision = "auto",
    device: Device = None,
) -> None:
    """Train a model with defences on, with a new head, or from scratch."""
    from art_vit.commands.finetune import run_finetune

    run_finetune(
        model=model,
        data=data,
        out=out,
        defences=defence or [],
        new_head=new_head,
        from_scratch=from_scratch,
        model_args=model_arg or [],
        test_data=test_data,
        precision=precision,
        device=device,
        seed=seed,
        nb_epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        augment=augment,
    )


def main() -> None:
    try:
        app()
    except (ValueError, OSError, ModuleNotFoundError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
