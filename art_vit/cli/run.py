"""The flags of the commands for studies: `art-vit run`, `report` and `list`."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from art_vit.cli.flags import (
    BATCH_HELP,
    DATA_HELP,
    OUT_HELP,
    QUERIES_HELP,
    SEED_HELP,
    DataFlags,
    Device,
    DryRun,
    RayFlags,
    Require,
    Sticker,
    again,
)
from art_vit.cli.model_flags import MODEL_HELP, EndpointFlags, ModelFlags
from art_vit.errors import UserError
from art_vit.opening.description import DEFAULT_MAX_CALLS, shown
from art_vit.opening.spelling import parse_number
from art_vit.spelling import writable


@dataclass
class Overrides:
    """The fields are named as the keys of a study, which they replace."""

    source: Annotated[str | None, Option("--data", help=f"The images: {DATA_HELP}")] = None
    eps: Annotated[
        str | None,
        Option(help="The L-infinity radius, which is how far an attacker may change each pixel. By default 8/255."),
    ] = None
    sticker: Sticker = None
    require: Require = None
    max_queries: Annotated[int | None, Option("--queries", help=f"{QUERIES_HELP} By default 1000.")] = None
    images: Annotated[int | None, Option(help="The number of images to attack. By default 100.")] = None
    clean_images: Annotated[
        int | None, Option(help="The number of images on which to measure the accuracy with no attack. By default 500.")
    ] = None
    seed: Annotated[int | None, Option(help=f"{SEED_HELP} By default 0.")] = None
    seeds: Annotated[
        str | None, Option(help="Repeat the defences' and the attacks' draws for each of these, such as 0,1,2.")
    ] = None
    batch_size: Annotated[int | None, Option(help=f"{BATCH_HELP} By default 32.")] = None
    save: Annotated[
        str | None, Option(help="Keep the adversarial images, either unrounded (exact) or as 8-bit files (png).")
    ] = None
    precision: Annotated[
        str | None, Option(help="The precision to attack in: auto (the default), float32, bfloat16 or float16.")
    ] = None


@dataclass
class LimitedEndpointFlags(EndpointFlags):
    max_calls: Annotated[
        int | None, Option(min=1, help=f"The most calls of each URL. By default {DEFAULT_MAX_CALLS:,}.")
    ] = None


def default_out(study: Path | None) -> Path:
    return Path("runs", study.stem if study else "quick")


def run(
    context: typer.Context,
    study: Annotated[
        Path | None,
        Argument(help="A study file in TOML. Without one, give --model, --data, and --attack or --require."),
    ] = None,
    *,
    model: Annotated[list[str] | None, Option(help=f"A model: {MODEL_HELP} Repeatable.")] = None,
    attack: Annotated[
        list[str] | None,
        Option(
            help='An attack, such as PGD, Square, or mine.py:Stripes for your own. "audit" runs the attacks that allow '
            "for a random defence. Repeatable."
        ),
    ] = None,
    out: Annotated[Path | None, Option(help=f"{OUT_HELP} By default runs/STUDY.")] = None,
    overrides: Overrides,
    chosen: DataFlags,
    flags: ModelFlags,
    endpoint: LimitedEndpointFlags,
    device: Device = None,
    dry_run: DryRun = False,
    pool: RayFlags,
) -> int:
    """Attack models as they are and with each --defence in turn, and write a report.

    Options override the study file's settings.
    """
    if study is not None and (model or attack or flags != ModelFlags()):
        raise UserError("A study file names its own models, defences and attacks. Add them there.")
    if study is not None and not study.is_file():
        raise UserError(f"There is no study file {study}.")
    if study is None and not (model and overrides.source and (attack or overrides.require)):
        raise UserError("Give a study file, or --model and --data with --attack or --require.")
    if flags.weights and len(model or []) > 1:
        raise UserError("--weights belongs to one --model. For several, write a study file.")
    content = study or {
        "models": _tables(model or [], flags),
        "data": overrides.source,
        "defences": flags.defence or [],
        "attacks": attack or [],
    }
    changes = {key: value for key, value in (asdict(overrides) | asdict(chosen)).items() if value is not None}
    if overrides.seeds is not None:
        changes["seeds"] = [parse_number(each) for each in overrides.seeds.split(",")]
    from art_vit.commands.run import described_study, run_and_report

    described = described_study(content, changes)
    endpoints = [each for each in described.models.values() if each.is_endpoint]
    arguments = endpoint.arguments(bool(endpoints))
    for each in endpoints:
        each.args |= arguments
    where = {"device": device, **asdict(pool)}
    return run_and_report(described, out or default_out(study), partial(again, context), dry_run, **where)


def report(
    folder: Annotated[Path, Argument(help="The folder of a run, finished or not.")],
    out: Annotated[Path | None, Option(help="Where to write the report. By default FOLDER/report.")] = None,
) -> int:
    """Write a run's report again: an HTML page, tables and figures. The status is 4 if a requirement is not met."""
    from art_vit.commands.run import report_on
    from art_vit.studies import load_run

    return report_on(load_run(folder), out)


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


def _tables(sources: list[str], flags: ModelFlags) -> dict[str, dict[str, Any]]:
    """Each model's table, under the last part of its source if that tells them apart."""
    tables = [flags.described(source).model_dump(exclude_defaults=True) for source in sources]
    names = [Path(flags.weights).stem if flags.weights else Path(shown(source)).name for source in sources]
    distinct = names if len(set(names)) == len(names) else map(shown, sources)
    return dict(zip(map(writable, distinct), tables, strict=True))
