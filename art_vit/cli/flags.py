"""The flags that several commands share. Each means the same in all of them."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any

import typer
from typer import Option

from art_vit.opening.description import listed, shown

DATA_HELP = "a folder, a .csv, .parquet or .npz file, or cifar10:FOLDER."
BATCH_HELP = "The number of images that go through the model at once."
SEED_HELP = "The seed of every random choice."
OUT_HELP = "The folder for the results. Run the same command again to resume."
QUERIES_HELP = "The most queries that one attack may spend on one image."

Precision = Annotated[
    str,
    Option(help="The precision to work in: auto, float32, bfloat16 or float16. Examples are always judged in float32."),
]
Device = Annotated[
    str | None, Option(help="The torch device, such as cpu or cuda:1. By default a GPU is used if there is one.")
]
Require = Annotated[
    list[str] | None,
    Option(
        help="An accuracy that the model must reach, such as 'clean>=70%' (with no attack), 'labels>=50%' (under "
        "that threat model) or 'proved>=30%'. It may end in 'for every class', or in 'over 10 submissions'. "
        "The exit status is 0 only if all were checked and met. Repeatable."
    ),
]
Sticker = Annotated[
    int | None,
    Option(min=1, help="In place of --eps: the side, in the model's pixels, of a square that may hold anything."),
]
Seed = Annotated[int, Option(min=0, help=SEED_HELP)]
Labels = Annotated[
    str | None, Option(help="Where the labels are: the name of a table, a column or an array, folders, or none.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print what the work would cost, and stop. With a requirement, the status is not 0.")
]


@dataclass
class DataFlags:
    """The fields are named as the arguments of `open_dataset`."""

    split: Annotated[str | None, Option(help="The split of the data to use. By default it is the test split.")] = None
    labels: Labels = None


@dataclass
class RayFlags:
    ray: Annotated[
        bool, Option("--ray", help="Work in parallel with Ray, started on this machine and on loopback only.")
    ] = False
    ray_address: Annotated[str | None, Option(help="Join the Ray cluster at HOST:PORT.")] = None
    workers: Annotated[int | None, Option(help="The number of Ray workers. By default one for each GPU.")] = None


def with_groups(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Turn each parameter whose type is a dataclass into one flag for each field. The command gets the dataclass."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in parameters.items() if is_dataclass(each.annotation)
    }
    flat = [
        flag.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, each in parameters.items()
        for flag in (inspect.signature(groups[name]).parameters.values() if name in groups else [each])
    ]

    @functools.wraps(command)
    def gather(**values: Any) -> int | None:
        filled = {name: kind(**{f.name: values.pop(f.name) for f in fields(kind)}) for name, kind in groups.items()}
        return command(**values, **filled)

    gather.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gather.__annotations__ = {each.name: each.annotation for each in flat}
    return gather


def again(context: typer.Context, **changes: object) -> list[str]:
    """The words of the command that was typed, with `changes` to its flags, for a page that suggests it."""
    typed = {each: context.params[each.name or ""] for each in context.command.params}
    values = {each.opts[0]: value for each, value in typed.items() if value not in (None, each.default)}
    values |= {f"--{name}": value for name, value in changes.items()}
    words = ["art-vit", str(context.info_name)]
    for flag, value in values.items():
        for each in listed(value):
            if flag.startswith("-"):
                words.append(flag)
            if each is not True:
                # Credentials and a query string are never written down.
                words.append(str(each) if shown(str(each)) == str(each) else "env:MODEL_URL")
    return words
