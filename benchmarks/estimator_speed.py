"""`VisionClassifier` and the gradient attacks beside the bare model and stock ART, in images a second."""

import argparse
import copy
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from common import CNN, VIT, bare_model, hardware, median_and_quartiles, print_row, timed_rounds

from art_vit import Ensemble, VisionClassifier
from art_vit.attacks import BSR, FMN, MEF, SAGA, BalancedSAGA, TorchAttack

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--vit", default=VIT)
parser.add_argument("--cnn", default=CNN)
parser.add_argument("--batch-size", type=int, help="by default 256 on a GPU, else 2")
parser.add_argument("--precision", default="auto")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--rounds", type=int, default=7)
tasks = ["predict", "loss_gradient", "PGD step", "ViT and CNN step", "transfer", "FMN"]
parser.add_argument("--tasks", nargs="+", choices=tasks)
arguments = parser.parse_args()

vit, cnn = (
    VisionClassifier.from_pretrained(name, precision=arguments.precision) for name in (arguments.vit, arguments.cnn)
)
size, steps = arguments.batch_size or (256 if vit.device.type == "cuda" else 2), arguments.steps
x = np.random.default_rng(0).random((size, *vit.input_shape), np.float32)
y = np.eye(vit.nb_classes, dtype=np.float32)[np.zeros(size, int)]
images, labels = torch.tensor(x, device=vit.device).to(vit.dtype), torch.tensor(y.argmax(1), device=vit.device)
bare_vit, bare_cnn = bare_model(vit), bare_model(cnn)
stock = PyTorchClassifier(
    copy.deepcopy(vit.model.plain),
    vit.loss,
    vit.input_shape,
    vit.nb_classes,
    clip_values=(0, 1),
    preprocessing=(np.array(vit.preprocessing.mean), np.array(vit.preprocessing.std)),
)
quiet = {"batch_size": size, "verbose": False}


def bare_gradients(*models: torch.nn.Module) -> None:
    for model in models:
        point = images.to(next(model.parameters()).dtype, copy=True).requires_grad_()
        torch.autograd.grad(F.cross_entropy(model(point), labels), point)


def compare(title: str, passes: int, bare: Callable[[], object], others: dict[str, Callable[[], object]]) -> None:
    """`others` make `passes` passes each."""
    if arguments.tasks and title not in arguments.tasks:
        return
    times = timed_rounds({"bare": lambda: [bare() for _ in range(passes)], **others}, arguments.rounds)
    for name, time in times.items():
        print_row(title, name, f"{size * passes / np.median(time):,.2f}", median_and_quartiles(times["bare"] / time))


def art_pgd(estimator: PyTorchClassifier) -> np.ndarray:
    return ProjectedGradientDescent(estimator, eps=0.03, eps_step=0.003, max_iter=steps, **quiet).generate(x, y)


print(f"batch {size}, {steps} steps, ours and bare in {vit.precision}, stock ART in float32, {hardware(vit.device)}")
print_row("Task", "Version", "Images/s", "Share of bare")
many = np.concatenate([x] * 4)
compare(
    "predict",
    4,
    torch.no_grad()(lambda: bare_vit(images)),
    {"ours": lambda: vit.predict(many, size), "stock ART": lambda: stock.predict(many, size)},
)
compare(
    "loss_gradient",
    2,
    lambda: bare_gradients(bare_vit),
    {
        "ours": lambda: [vit.loss_gradient(x, y) for _ in range(2)],
        "stock ART": lambda: [stock.loss_gradient(x, y) for _ in range(2)],
    },
)
compare(
    "PGD step",
    steps,
    lambda: bare_gradients(bare_vit),
    {
        "ours, torchattacks' loop": lambda: TorchAttack(vit, "PGD", steps=steps, **quiet).generate(x, y),
        "ours, ART's loop": lambda: art_pgd(vit),
        "stock ART": lambda: art_pgd(stock),
    },
)
ensemble = Ensemble([vit, cnn])
compare(
    "ViT and CNN step",
    steps,
    lambda: bare_gradients(bare_vit, bare_cnn),
    {
        "SAGA": lambda: SAGA(ensemble, max_iter=steps, **quiet).generate(x, y),
        "BalancedSAGA": lambda: BalancedSAGA(ensemble, max_iter=steps, **quiet).generate(x, y),
    },
)
copies = {"max_iter": 2, "nb_copies": steps, **quiet}
compare(
    "transfer",
    2 * steps,
    lambda: bare_gradients(bare_vit),
    {"BSR": lambda: BSR(vit, **copies).generate(x, y), "MEF": lambda: MEF(vit, **copies).generate(x, y)},
)
# FMN stops at the boundary, so it always runs in float32.
exact_vit = bare_model(vit).float()
compare(
    "FMN",
    3 * steps,
    lambda: bare_gradients(exact_vit),
    {
        "L∞": lambda: FMN(vit, max_iter=3 * steps, **quiet).generate(x, y),
        "L2": lambda: FMN(vit, norm=2, max_iter=3 * steps, **quiet).generate(x, y),
    },
)
