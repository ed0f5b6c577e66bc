"""The arguments of `art-vit`. Each command imports its work only once they are sound, as torch takes seconds."""

import sys
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Precision = Annotated[str, Option(help="auto, float32, bfloat16 or float16. Verdicts are always taken in float32.")]
Device = Annotated[str | None, Option(help="A torch device, such as cpu or cuda:1. By default a GPU if there is one.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"art-vit {metadata.version('art-vit')}")
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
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
    if offline and data is not None:
        raise ValueError("--offline trains on digits, so it cannot take --data. Leave one of them out.")
    from art_vit.commands.demo import run_demo

    run_demo(data=data, offline=offline, images=images, queries=queries, out=out, precision=precision, device=device)


Require = Annotated[
    list[str] | None,
    Option(help="Such as 'clean>=70%' or 'labels>=50%'. Repeatable. The exit status is 4 unless all are met."),
]
Ray = Annotated[bool, Option("--ray", help="Start Ray on this machine, on loopback only.")]
RayAddress = Annotated[str | None, Option(help="Join the Ray cluster at HOST:PORT.")]
Workers = Annotated[int | None, Option(help="Ray's workers. By default one for each GPU.")]


def _given(context: typer.Context) -> dict[str, Any]:
    """The arguments that differ from their defaults, by flag, so that a page can suggest the command again."""
    values = {each: context.params[each.name or ""] for each in context.command.params}
    return {each.opts[0]: value for each, value in values.items() if value not in (None, (), [], each.default)}


@app.command()
def assess(
    context: typer.Context,
    model: Annotated[str, Argument(help="A timm name, a hub repository, a folder, an .onnx file, a URL or env:NAME.")],
    data: Annotated[str, Option(help="A folder, a .csv, .parquet or .npz file, or cifar10:FOLDER.")],
    eps: Annotated[str, Option(help="The radius: how far an attacker may change an image.")] = "8/255",
    require: Require = None,
    out: Annotated[Path, Option(help="The folder for the verdict. Run again to resume.")] = Path("runs/assessment"),
    images: Annotated[int, Option(min=1, help="The most images to assess, chosen at random.")] = 200,
    queries: Annotated[int, Option(min=1, help="A query attack's budget for each image.")] = 2000,
    threat_model: Annotated[
        list[str] | None,
        Option(help="labels, queries, surrogate, public_weights or white_box. Repeatable. By default all that apply."),
    ] = None,
    surrogate: Annotated[list[str] | None, Option(help="Another model that the attacker has. Repeatable.")] = None,
    defence: Annotated[list[str] | None, Option(help="A defence to add, such as PRDrop:0.1. Repeatable.")] = None,
    norm: Annotated[str, Option(help="The radius's norm: inf or 2.")] = "inf",
    max_calls: Annotated[int | None, Option(min=1, help="The most calls of an endpoint, or passes of a model.")] = None,
    max_minutes: Annotated[float | None, Option(help="Stop after this long.")] = None,
    all_images: Annotated[bool, Option("--all-images", help="Go on when the requirements are settled.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Look at the model, state the cost, and stop.")] = False,
    split: Annotated[str | None, Option(help="The data's split. By default the test split.")] = None,
    labels: Annotated[str | None, Option(help="The table, column or array that holds the labels, or none.")] = None,
    size: Annotated[str | None, Option(help="For a URL or an .onnx file: 224, 240x320 or 1x28x28.")] = None,
    classes: Annotated[str | None, Option(help="For a URL or an .onnx file: its classes, with commas.")] = None,
    token_env: Annotated[str | None, Option(help="The environment variable that holds a URL's token.")] = None,
    rate: Annotated[float | None, Option(help="The most calls of a URL to start in a second.")] = None,
    concurrency: Annotated[int | None, Option(min=1, help="The calls of a URL at once. By default 4.")] = None,
    model_arg: Annotated[
        list[str] | None, Option(help="NAME=VALUE for RemoteClassifier, open_onnx or timm. Repeatable.")
    ] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    batch_size: Annotated[int, Option(min=1)] = 64,
    precision: Precision = "auto",
    device: Device = None,
    ray: Ray = False,
    ray_address: RayAddress = None,
    workers: Workers = None,
) -> None:
    """Tell how robust a model is against each kind of attacker, and whether it meets your requirements."""
    from art_vit.commands.assess import run_assess
    from art_vit.commands.model_options import ModelOptions

    endpoint = {"token_env": token_env, "rate": rate, "concurrency": concurrency}
    status = run_assess(
        ModelOptions(model, defence or [], size, classes, endpoint, model_arg or [], precision, device),
        {"source": data, "split": split, "labels": labels},
        surrogate or [],
        _given(context),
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
        ray=ray,
        ray_address=ray_address,
        workers=workers,
        batch_size=batch_size,
        seed=seed,
    )
    raise typer.Exit(status)


@app.command()
def run(
    context: typer.Context,
    study: Annotated[
        Path | None, Argument(help="A study file. Without one, give --model, --data and --attack.")
    ] = None,
    model: Annotated[
        list[str] | None, Option(help="A timm name, a hub repository, a folder, an .onnx file or a URL. Repeatable.")
    ] = None,
    data: Annotated[str | None, Option(help="A folder, a .csv, .parquet or .npz file, or cifar10:FOLDER.")] = None,
    defence: Annotated[
        list[str] | None, Option(help="Such as SND, PRDrop:0.1, PRPerm+PNI or mine.py:Dim:0.2. Repeatable.")
    ] = None,
    attack: Annotated[
        list[str] | None, Option(help="Such as PGD, Square, audit or mine.py:Stripes. Repeatable.")
    ] = None,
    weights: Annotated[str | None, Option(help="A safetensors file or state dict for the one --model.")] = None,
    out: Annotated[Path | None, Option(help="The run folder. Run again to resume. By default runs/STUDY.")] = None,
    eps: Annotated[str | None, Option(help="The L-infinity radius. By default 8/255.")] = None,
    require: Require = None,
    queries: Annotated[int | None, Option(help="A query attack's budget for each image. By default 1000.")] = None,
    images: Annotated[int | None, Option(help="Images to attack. By default 100.")] = None,
    clean_images: Annotated[int | None, Option(help="Images for clean accuracy. By default 500.")] = None,
    split: Annotated[str | None, Option(help="The data's split. By default the test split.")] = None,
    labels: Annotated[str | None, Option(help="The table, column or array that holds the labels, or none.")] = None,
    seed: Annotated[int | None, Option(help="By default 0.")] = None,
    batch_size: Annotated[int | None, Option(help="By default 32.")] = None,
    save: Annotated[str | None, Option(help="Keep the adversarial images: exact or png.")] = None,
    precision: Annotated[str | None, Option(help="auto (the default), float32, bfloat16 or float16.")] = None,
    device: Device = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the cells, the queries and the time; run none.")] = False,
    ray: Ray = False,
    ray_address: RayAddress = None,
    workers: Workers = None,
) -> None:
    """Attack models with and without defences, and write a report. Options override the study file's settings."""
    if study is not None and (model or defence or attack or weights):
        raise ValueError("A study file names its own models, defences and attacks. Add them there.")
    if study is not None and not study.is_file():
        raise ValueError(f"There is no study file {study}.")
    if study is None and not (model and data and attack):
        raise ValueError("Give a study file, or all of --model, --data and --attack.")
    if weights and len(model or []) > 1:
        raise ValueError("--weights belongs to one --model. For several, write a study file.")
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
    where = {"device": device, "ray": ray, "ray_address": ray_address, "workers": workers}
    raise typer.Exit(run_and_report(described, out, only_estimate=dry_run, given=_given(context), **where))


class Listed(StrEnum):
    attacks = "attacks"
    defences = "defences"
    protocols = "protocols"


@app.command("list")
def list_available(kind: Annotated[Listed | None, Argument(help="By default all three.")] = None) -> None:
    """Show the attacks, defences and protocols that a study can name, and what each needs."""
    from art_vit.commands.listing import print_available

    print_available(kind)


@app.command()
def report(
    folder: Annotated[Path, Argument(help="The folder of a run, finished or not.")],
    out: Annotated[Path | None, Option(help="Where to write the report. By default FOLDER/report.")] = None,
) -> None:
    """Write a run's report again: an HTML page, tables and figures."""
    from art_vit.commands.report import report_on

    report_on(folder, out)


@app.command()
def finetune(
    model: Annotated[str, Option(help="A timm name, a Hugging Face repository or a local folder.")],
    data: Annotated[str, Option(help="The images to train on. With --eps, they need no labels.")],
    out: Annotated[Path, Option(help="The folder for the model and its checkpoint. Run again to resume.")],
    defence: Annotated[list[str] | None, Option(help="A defence to keep on, such as PRDrop:0.1. Repeatable.")] = None,
    save_defences: Annotated[
        bool | None,
        Option(help="Store the defences in the folder. By default, with --eps or if the model was saved with some."),
    ] = None,
    new_head: Annotated[bool, Option("--new-head", help="Give the model a new head for the data's classes.")] = False,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Start from random weights.")] = False,
    model_arg: Annotated[list[str] | None, Option(help="NAME=VALUE for timm.create_model. Repeatable.")] = None,
    test_data: Annotated[str | None, Option(help="Labelled images on which to report accuracy at the end.")] = None,
    split: Annotated[str, Option(help="The split of --data, where it has splits.")] = "train",
    labels: Annotated[str | None, Option(help="Where its labels are: a column, a table, folders or none.")] = None,
    test_labels: Annotated[str | None, Option(help="The same for --test-data, where that is other data.")] = None,
    images: Annotated[int | None, Option(min=1, help="Use only so many images, with even classes.")] = None,
    last_blocks: Annotated[
        int | None, Option(min=0, help="Train only so many last blocks and the head. With 0, only the head.")
    ] = None,
    eps: Annotated[str | None, Option(help="Train on adversarial examples of this radius, such as 8/255.")] = None,
    norm: Annotated[str | None, Option(help="The radius's norm: inf (the default) or 2.")] = None,
    method: Annotated[str | None, Option(help="fast (the default), trades, or fare, which needs no labels.")] = None,
    attack_steps: Annotated[int | None, Option(min=1, help="For each batch. By default 1 if fast, or else 3.")] = None,
    trades_weight: Annotated[float | None, Option(help="Use TRADES; more is more robust. By default 6.")] = None,
    held_out: Annotated[
        int | None, Option(min=1, help="Images to attack and not train on. By default a tenth, and at most 256.")
    ] = None,
    epochs: Annotated[int, Option(min=1)] = 1,
    batch_size: Annotated[int, Option(min=1)] = 64,
    learning_rate: Annotated[float | None, Option(help="By default 1e-4. With --eps, it fits the model.")] = None,
    weight_decay: float = 0.05,
    augment: Annotated[bool, Option("--augment", help="Mirror and shift the images.")] = False,
    seed: Annotated[int, Option(min=0)] = 0,
    precision: Precision = "auto",
    device: Device = None,
) -> None:
    """Harden a model, or train it with defences on, with a new head, or from scratch."""
    from art_vit.commands.finetune import run_finetune

    run_finetune(
        model=model,
        data=data,
        out=out,
        defences=defence or [],
        save_defences=save_defences,
        new_head=new_head,
        from_scratch=from_scratch,
        model_args=model_arg or [],
        test_data=test_data,
        split=split,
        labels=labels,
        test_labels=test_labels,
        max_images=images,
        last_blocks=last_blocks,
        eps=eps,
        norm=norm,
        method=method,
        attack_steps=attack_steps,
        trades_weight=trades_weight,
        held_out=held_out,
        precision=precision,
        device=device,
        seed=seed,
        nb_epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        augment=augment,
    )


@app.command()
def export(
    model: Annotated[str, Argument(help="A saved model or ensemble, a timm name or a Hugging Face repository.")],
    out: Annotated[Path, Option(help="The file to write: .onnx, or .pt2 for torch.export.")],
    data: Annotated[str | None, Option(help="Images on which to check the file. By default, a few of noise.")] = None,
    images: Annotated[int | None, Option(min=1, help="How many of them. By default 256.")] = None,
    split: Annotated[str | None, Option(help="The data's split. By default the test split.")] = None,
    labels: Annotated[str | None, Option(help="Where its labels are: a column, a table, folders or none.")] = None,
    defence: Annotated[
        list[str] | None, Option(help="In place of the saved defences: such as SND:0.02, or none. Repeatable.")
    ] = None,
    defence_class: Annotated[
        list[str] | None, Option(help="FILE.py:CLASS of a saved defence of your own. Repeatable.")
    ] = None,
) -> None:
    """Write a model with its normalisation and its defences as one file for a server, and check that file."""
    from art_vit.commands.export import run_export

    where = {"data": data, "split": split, "labels": labels}
    run_export(model, out, images=images, defences=defence or [], defence_classes=defence_class or [], **where)


def main() -> None:
    try:
        app()
    except (ValueError, OSError, ModuleNotFoundError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
