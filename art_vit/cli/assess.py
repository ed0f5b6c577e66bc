"""The flags of `art-vit assess`."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from art_vit.cli.flags import (
    BATCH_HELP,
    DATA_HELP,
    OUT_HELP,
    QUERIES_HELP,
    DataFlags,
    Device,
    DryRun,
    Precision,
    RayFlags,
    Require,
    Seed,
    Sticker,
    again,
)
from art_vit.cli.model_flags import MODEL_HELP, EndpointFlags, ModelFlags
from art_vit.opening.description import DEFAULT_MAX_CALLS, is_url
from art_vit.opening.spelling import parse_number

DEFAULT_OUT = Path("runs/assessment")


@dataclass
class Settings:
    """The fields are named as the arguments of `art_vit.assess`."""

    require: Require = None
    out: Annotated[Path, Option(help=OUT_HELP)] = DEFAULT_OUT
    max_images: Annotated[int, Option("--images", min=1, help="The most images to assess, chosen at random.")] = 200
    max_queries: Annotated[int, Option("--queries", min=1, help=QUERIES_HELP)] = 2000
    threat_models: Annotated[
        list[str] | None,
        Option(
            "--threat-model",
            help="What the attacker has: labels (the model's answers), queries (its scores), surrogate (a similar "
            "model), public_weights (the model without its defences) or white_box (everything). By default all "
            "that apply are tested. With proved, a model's proof runs alone. Repeatable.",
        ),
    ] = None
    norm: Annotated[
        str | None, Option(help="The norm in which the radius is measured: inf, which is the default, or 2.")
    ] = None
    sticker: Sticker = None
    max_calls: Annotated[
        int | None,
        Option(
            min=1,
            help=f"Stop after this many calls of a URL (by default {DEFAULT_MAX_CALLS:,}), or passes of an image "
            "through any other model (by default no limit).",
        ),
    ] = None
    max_minutes: Annotated[float | None, Option(help="Stop after this many minutes.")] = None
    dry_run: DryRun = False
    seed: Seed = 0
    batch_size: Annotated[int, Option(min=1, help=BATCH_HELP)] = 64


def assess(
    context: typer.Context,
    model: Annotated[str, Argument(help=f"The model: {MODEL_HELP}")],
    data: Annotated[str, Option(help=f"The images: {DATA_HELP}")],
    *,
    eps: Annotated[
        str | None,
        Option(
            help="The radius, which is how far an attacker may change an image. Pixels run from 0 to 1. By default "
            "8/255, or with --norm 2 a radius that suits the images' size: 5 at 3x224x224. A model that offers a "
            "proof gets its own sticker, or its sigma in L2."
        ),
    ] = None,
    settings: Settings,
    all_images: Annotated[
        bool,
        Option("--all-images", help="Assess all the images, even once it is clear whether the requirements are met."),
    ] = False,
    surrogate: Annotated[
        list[str] | None,
        Option(help="Another model for the same task, on which the attacker can make examples. Repeatable."),
    ] = None,
    chosen: DataFlags,
    flags: ModelFlags,
    endpoint: EndpointFlags,
    precision: Precision = "auto",
    device: Device = None,
    pool: RayFlags,
) -> int:
    """Tell how robust a model is against each kind of attacker, and whether it meets your requirements."""
    description = flags.described(model, **endpoint.arguments(is_url(model)))
    surrogates = [ModelFlags(defence_class=flags.defence_class).described(each) for each in surrogate or []]
    radius = None if eps is None else parse_number(eps)
    from art_vit.commands.assess import Subject, run_assess

    subject = Subject(description, model, flags.name_of(model), flags.defence, surrogates, precision, device)
    options = {"eps": radius, "stop_early": not all_images, **asdict(settings), **asdict(pool)}
    return run_assess(subject, {"source": data, **asdict(chosen)}, partial(again, context), options)
