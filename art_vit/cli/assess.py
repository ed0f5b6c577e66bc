"""The flags of `art-vit assess`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from art_vit.cli.flags import BatchSize, Device, Precision, RayFlags, Require, Seed, given


def assess(
    context: typer.Context,
    model: Annotated[
        str,
        Argument(
            help="The model: a timm name, a Hugging Face repository, a folder, an .onnx file or a URL. env:NAME reads "
            "the URL from an environment variable."
        ),
    ],
    data: Annotated[str, Option(help="The images: a folder, a .csv, .parquet or .npz file, or cifar10:FOLDER.")],
    eps: Annotated[
        str, Option(help="The radius, which is how far an attacker may change an image. Pixels run from 0 to 1.")
    ] = "8/255",
    require: Require = None,
    out: Annotated[Path, Option(help="The folder for the results. Run the same command again to resume.")] = Path(
        "runs/assessment"
    ),
    images: Annotated[int, Option(min=1, help="The most images to assess, chosen at random.")] = 200,
    queries: Annotated[int, Option(min=1, help="The most queries that one attack may spend on one image.")] = 2000,
    threat_model: Annotated[
        list[str] | None,
        Option(
            help="What the attacker has: labels (the model's answers), queries (its scores), surrogate (a similar "
            "model), public_weights (the model without its defences) or white_box (everything). By default all "
            "that apply are tested. Repeatable."
        ),
    ] = None,
    surrogate: Annotated[
        list[str] | None,
        Option(help="Another model for the same task, on which the attacker can make examples. Repeatable."),
    ] = None,
    defence: Annotated[
        list[str] | None, Option(help="A defence to add, as NAME or NAME:STRENGTH, such as PRDrop:0.1. Repeatable.")
    ] = None,
    norm: Annotated[str, Option(help="The norm in which the radius is measured: inf or 2.")] = "inf",
    max_calls: Annotated[
        int | None,
        Option(min=1, help="Stop after this many calls of an endpoint, or passes of an image through a model."),
    ] = None,
    max_minutes: Annotated[float | None, Option(help="Stop after this many minutes.")] = None,
    all_images: Annotated[
        bool,
        Option("--all-images", help="Assess all the images, even once it is clear whether the requirements are met."),
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Inspect the model, print what the assessment would cost, and stop.")
    ] = False,
    split: Annotated[str | None, Option(help="The split of the data to use. By default it is the test split.")] = None,
    labels: Annotated[
        str | None, Option(help="The table, column or array that holds the labels. Give none to ignore the labels.")
    ] = None,
    size: Annotated[
        str | None, Option(help="The image size that a URL or an .onnx file takes, such as 224, 240x320 or 1x28x28.")
    ] = None,
    classes: Annotated[
        str | None, Option(help="The class names of a URL or an .onnx file, in order and separated by commas.")
    ] = None,
    token_env: Annotated[str | None, Option(help="The environment variable that holds a URL's token.")] = None,
    rate: Annotated[float | None, Option(help="The most calls of a URL to start in a second.")] = None,
    concurrency: Annotated[
        int | None, Option(min=1, help="The most calls of a URL to have open at once. By default 4.")
    ] = None,
    model_arg: Annotated[
        list[str] | None,
        Option(
            help="An argument for loading the model, as NAME=VALUE. It goes to RemoteClassifier, open_onnx or timm. "
            "Repeatable."
        ),
    ] = None,
    seed: Seed = 0,
    batch_size: BatchSize = 64,
    precision: Precision = "auto",
    device: Device = None,
    *,
    pool: RayFlags,
) -> None:
    """Tell how robust a model is against each kind of attacker, and whether it meets your requirements."""
    from art_vit.commands.assess import run_assess
    from art_vit.commands.model_options import ModelOptions

    endpoint = {"token_env": token_env, "rate": rate, "concurrency": concurrency}
    status = run_assess(
        ModelOptions(model, defence or [], size, classes, endpoint, model_arg or [], precision, device),
        {"source": data, "split": split, "labels": labels},
        surrogate or [],
        given(context),
        eps=eps,
        norm=norm,
        require=require or [],
        threat_models=threat_model or None,
        max_queries=queries,
        max_images=images,
        max_calls=max_calls,
        max_minutes=max_minutes,
        stop_early=not all_images,
        out=out,
        dry_run=dry_run,
        batch_size=batch_size,
        seed=seed,
        **asdict(pool),
    )
    raise typer.Exit(status)
