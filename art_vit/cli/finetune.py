"""The flags of `art-vit finetune`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from art_vit.cli.flags import BatchSize, Device, Precision, Seed


@dataclass
class Training:
    """The fields are named as the arguments of `art_vit.finetune`."""

    max_images: Annotated[
        int | None, Option("--images", min=1, help="Use only this many images, spread evenly over the classes.")
    ] = None
    last_blocks: Annotated[
        int | None,
        Option(min=0, help="Train only the head and this many of the last blocks. With 0, only the head is trained."),
    ] = None
    eps: Annotated[
        str | None, Option(help="Harden the model, by training on adversarial examples of this radius, such as 8/255.")
    ] = None
    norm: Annotated[str | None, Option(help="The norm in which the radius is measured: inf (the default) or 2.")] = None
    method: Annotated[
        str | None, Option(help="How to harden: fast (the default), trades, or fare, which needs no labels.")
    ] = None
    attack_steps: Annotated[
        int | None,
        Option(
            min=1, help="The steps of the attack on each batch. By default 1 with the method fast, and otherwise 3."
        ),
    ] = None
    trades_weight: Annotated[
        float | None,
        Option(help="Use TRADES with this weight. A higher one favours robustness over accuracy. By default 6."),
    ] = None
    held_out: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of images to keep out of training, to watch robust accuracy on. By default a tenth, and "
            "at most 256.",
        ),
    ] = None
    nb_epochs: Annotated[int, Option("--epochs", min=1, help="The number of passes over the training images.")] = 1
    batch_size: BatchSize = 64
    learning_rate: Annotated[
        float | None,
        Option(help="The learning rate. By default 1e-4, or with --eps a rate chosen from the model's size."),
    ] = None
    weight_decay: Annotated[float, Option(help="The optimizer's weight decay.")] = 0.05
    augment: Annotated[bool, Option("--augment", help="Mirror and shift the images.")] = False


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
    seed: Seed = 0,
    precision: Precision = "auto",
    device: Device = None,
    *,
    training: Training,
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
        precision=precision,
        device=device,
        seed=seed,
        **asdict(training),
    )
