"""The flags of `art-vit run`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from art_vit.cli.flags import DATA_HELP, OUT_HELP, QUERIES_HELP, DataFlags, Device, DryRun, RayFlags, Require, given
from art_vit.cli.model_flags import MODEL_HELP, EndpointFlags, ModelFlags
from art_vit.errors import UserError
from art_vit.opening.description import DEFAULT_MAX_CALLS, is_url, shown


@dataclass
class Overrides:
    """The fields are named as the keys of a study, which they replace."""

    source: Annotated[str | None, Option("--data", help=f"The images: {DATA_HELP}")] = None
    eps: Annotated[
        str | None,
        Option(help="The L-infinity radius, which is how far an attacker may change each pixel. By default 8/255."),
    ] = None
    require: Require = None
    max_queries: Annotated[int | None, Option("--queries", help=f"{QUERIES_HELP} By default 1000.")] = None
    images: Annotated[int | None, Option(help="The number of images to attack. By default 100.")] = None
    clean_images: Annotated[
        int | None, Option(help="The number of images on which to measure the accuracy with no attack. By default 500.")
    ] = None
    seed: Annotated[int | None, Option(help="The seed of every random choice. By default 0.")] = None
    batch_size: Annotated[
        int | None, Option(help="The number of images that go through the model at once. By default 32.")
    ] = None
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
    from art_vit.commands.run import described_study, run_and_report

    described = described_study(content, changes)
    arguments = endpoint.arguments([each.source or "" for each in described.models.values()])
    for each in described.models.values():
        each.args = each.args | arguments if is_url(each.source or "") else each.args
    where = {"device": device, **asdict(pool)}
    return run_and_report(described, out or default_out(study), only_estimate=dry_run, given=given(context), **where)


def _tables(sources: list[str], flags: ModelFlags) -> dict[str, dict[str, Any]]:
    """Each model's table, under the last part of its source if that tells them apart."""
    tables = [flags.described(source).model_dump(exclude_defaults=True) for source in sources]
    names = [Path(flags.weights).stem if flags.weights else Path(shown(source)).name for source in sources]
    distinct = names if len(set(names)) == len(names) else map(shown, sources)
    # A name that is not UTF-8 could be written to no report.
    writable = [name.encode("utf-8", "backslashreplace").decode() for name in distinct]
    return dict(zip(writable, tables, strict=True))
