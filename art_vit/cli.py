"""The arguments of `art-vit`. Each command imports its work only once they are sound, as torch takes seconds."""

import sys
import warnings
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from art_vit.errors import UserError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Precision = Annotated[
    str,
    Option(help="The precision to work in: auto, float32, bfloat16 or float16. Examples are always judged in float32."),
]
Device = Annotated[
    str | None, Option(help="The torch device, such as cpu or cuda:1. By default a GPU is used if there is one.")
]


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
    """Measure how robust an image classifier is against attacks, and make it more robust."""


@app.command()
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


Require = Annotated[
    list[str] | None,
    Option(
        help="An accuracy that the model must reach, such as 'clean>=70%' (with no attack) or 'labels>=50%' (under "
        "that threat model). The exit status is 4 unless all are met. Repeatable."
    ),
]
Ray = Annotated[bool, Option("--ray", help="Work in parallel with Ray, started on this machine and on loopback only.")]
Seed = Annotated[int, Option(min=0, help="The seed of every random choice.")]
BatchSize = Annotated[int, Option(min=1, help="The number of images that go through the model at once.")]
RayAddress = Annotated[str | None, Option(help="Join the Ray cluster at HOST:PORT.")]
Workers = Annotated[int | None, Option(help="The number of Ray workers. By default there is one for each GPU.")]


def _given(context: typer.Context) -> dict[str, Any]:
    """The arguments that differ from their defaults, by flag, so that a page can suggest the command again."""
    values = {each: context.params[each.name or ""] for each in context.command.params}
    return {each.opts[0]: value for each, value in values.items() if value not in (None, (), [], each.default)}


@app.command()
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
    ray: Ray = False,
    ray_address: RayAddress = None,
    workers: Workers = None,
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
    where = {"device": device, "ray": ray, "ray_address": ray_address, "workers": workers}
    raise typer.Exit(run_and_report(described, out, only_estimate=dry_run, given=_given(context), **where))


class Listed(StrEnum):
    attacks = "attacks"
    defences = "defences"
    protocols = "protocols"


@app.command("list")
def list_available(
    kind: Annotated[Listed | None, Argument(help="What to list. By default all three are listed.")] = None,
) -> None:
    """Show the attacks, defences and protocols (kinds of measurement) that a study can name, and what each needs."""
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
    out: Annotated[
        Path, Option(help="The folder for the model and its checkpoint. Run the same command again to resume.")
    ],
    defence: Annotated[
        list[str] | None, Option(help="A defence to keep on during training, such as PRDrop:0.1. Repeatable.")
    ] = None,
    save_defences: Annotated[
        bool | None,
        Option(
            help="Store the defences with the model. By default they are stored if --eps is given, or if the model was "
            "saved with some."
        ),
    ] = None,
    new_head: Annotated[bool, Option("--new-head", help="Give the model a new head for the data's classes.")] = False,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Start from random weights.")] = False,
    model_arg: Annotated[
        list[str] | None, Option(help="An argument for timm.create_model, as NAME=VALUE. Repeatable.")
    ] = None,
    test_data: Annotated[str | None, Option(help="Labelled images on which to report accuracy at the end.")] = None,
    split: Annotated[str, Option(help="The split of --data, where it has splits.")] = "train",
    labels: Annotated[
        str | None, Option(help="Where the labels of --data are: the name of a column or a table, folders, or none.")
    ] = None,
    test_labels: Annotated[
        str | None, Option(help="Where the labels of --test-data are, if that is other data than --data.")
    ] = None,
    images: Annotated[
        int | None, Option(min=1, help="Use only this many images, spread evenly over the classes.")
    ] = None,
    last_blocks: Annotated[
        int | None,
        Option(min=0, help="Train only the head and this many of the last blocks. With 0, only the head is trained."),
    ] = None,
    eps: Annotated[
        str | None, Option(help="Harden the model, by training on adversarial examples of this radius, such as 8/255.")
    ] = None,
    norm: Annotated[
        str | None, Option(help="The norm in which the radius is measured: inf (the default) or 2.")
    ] = None,
    method: Annotated[
        str | None, Option(help="How to harden: fast (the default), trades, or fare, which needs no labels.")
    ] = None,
    attack_steps: Annotated[
        int | None,
        Option(
            min=1, help="The steps of the attack on each batch. By default 1 with the method fast, and otherwise 3."
        ),
    ] = None,
    trades_weight: Annotated[
        float | None,
        Option(help="Use TRADES with this weight. A higher one favours robustness over accuracy. By default 6."),
    ] = None,
    held_out: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of images to keep out of training, to watch robust accuracy on. By default a tenth, and "
            "at most 256.",
        ),
    ] = None,
    epochs: Annotated[int, Option(min=1, help="The number of passes over the training images.")] = 1,
    batch_size: BatchSize = 64,
    learning_rate: Annotated[
        float | None,
        Option(help="The learning rate. By default 1e-4, or with --eps a rate chosen from the model's size."),
    ] = None,
    weight_decay: Annotated[float, Option(help="The optimizer's weight decay.")] = 0.05,
    augment: Annotated[bool, Option("--augment", help="Mirror and shift the images.")] = False,
    seed: Seed = 0,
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


def _plain_warning(message: Warning | str, *_place: object, **_line: object) -> str:
    return f"Warning: {message}\n"


def main() -> None:
    # A line of our source tells the user of a command nothing.
    warnings.formatwarning = _plain_warning  # type: ignore[assignment]
    try:
        app()
    except (ValueError, OSError, ModuleNotFoundError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
