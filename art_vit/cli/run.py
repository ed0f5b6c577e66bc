"""The flags of `art-vit run`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from art_vit.cli.flags import Device, RayFlags, Require, given
from art_vit.errors import UserError


def run(
    context: typer.Context,
    study: Annotated[
        Path | None, Argument(help="A study file in TOML. Without one, give --model, --data and --attack.")
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(help="A model: a timm name, a Hugging Face repository, a folder, an .onnx file or a URL. Repeatable."),
    ] = None,
    data: Annotated[
        str | None, Option(help="The images: a folder, a .csv, .parquet or .npz file, or cifar10:FOLDER.")
    ] = None,
    defence: Annotated[
        list[str] | None,
        Option(
            help="A defence to compare, such as SND. PRDrop:0.1 sets a strength, PRPerm+PNI combines two, and "
            "mine.py:Dim:0.2 names your own. Repeatable."
        ),
    ] = None,
    attack: Annotated[
        list[str] | None,
        Option(
            help='An attack, such as PGD, Square, or mine.py:Stripes for your own. "audit" runs the attacks that allow '
            "for a random defence. Repeatable."
        ),
    ] = None,
    weights: Annotated[
        str | None, Option(help="A safetensors file or a state dict to load into the model. It needs a single --model.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="The folder for the results, by default runs/STUDY. Run the same command again to resume."),
    ] = None,
    eps: Annotated[
        str | None,
        Option(help="The L-infinity radius, which is how far an attacker may change each pixel. By default 8/255."),
    ] = None,
    require: Require = None,
    queries: Annotated[
        int | None, Option(help="The most queries that one attack may spend on one image. By default 1000.")
    ] = None,
    images: Annotated[int | None, Option(help="The number of images to attack. By default 100.")] = None,
    clean_images: Annotated[
        int | None, Option(help="The number of images on which to measure the accuracy with no attack. By default 500.")
    ] = None,
    split: Annotated[str | None, Option(help="The split of the data to use. By default it is the test split.")] = None,
    labels: Annotated[
        str | None, Option(help="The table, column or array that holds the labels. Give none to ignore the labels.")
    ] = None,
    seed: Annotated[int | None, Option(help="The seed of every random choice. By default 0.")] = None,
    batch_size: Annotated[
        int | None, Option(help="The number of images that go through the model at once. By default 32.")
    ] = None,
    save: Annotated[
        str | None, Option(help="Keep the adversarial images, either unrounded (exact) or as 8-bit files (png).")
    ] = None,
    precision: Annotated[
        str | None, Option(help="The precision to attack in: auto (the default), float32, bfloat16 or float16.")
    ] = None,
    device: Device = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the measurements with their queries and time, and run none of them.")
    ] = False,
    *,
    pool: RayFlags,
) -> None:
    """Attack models with and without defences, and write a report. Options override the study file's settings."""
    if study is not None and (model or defence or attack or weights):
        raise UserError("A study file names its own models, defences and attacks. Add them there.")
    if study is not None and not study.is_file():
        raise UserError(f"There is no study file {study}.")
    if study is None and not (model and data and attack):
        raise UserError("Give a study file, or all of --model, --data and --attack.")
    if weights and len(model or []) > 1:
        raise UserError("--weights belongs to one --model. For several, write a study file.")
    from art_vit.commands.run import described_study, run_and_report

    described = described_study(
        study,
        models=model or [],
        data=data,
        defences=defence or [],
        attacks=attack or [],
        weights=weights,
        eps=eps,
        require=require,
        max_queries=queries,
        images=images,
        clean_images=clean_images,
        split=split,
        labels=labels,
        seed=seed,
        batch_size=batch_size,
        save=save,
        precision=precision,
    )
    out = out or Path("runs", study.stem if study else "quick")
    where = {"device": device, **asdict(pool)}
    raise typer.Exit(run_and_report(described, out, only_estimate=dry_run, given=given(context), **where))
