"""BalancedSAGA with one part changed at a time, and beside its rivals at equal gradient cost."""

import argparse
from collections.abc import Callable

import torch
from common import CNN, VIT, first_correct, hardware, print_row
from torch import Tensor

from art_vit import Ensemble, VisionClassifier
from art_vit.attacks import BalancedSAGA
from art_vit.estimators.inputs import one_hot
from art_vit.estimators.scores import margins
from art_vit.evaluation import ensemble_outcome, paired_p_value
from art_vit.evaluation.ensembles import ensemble_attacks
from art_vit.randomness import seeded


class Margin(BalancedSAGA):
    def _objective(self, goals: Tensor, targeted: bool) -> Callable[[Tensor], Tensor]:
        return lambda logits: -margins(logits, goals, targeted)


class RawGradients(BalancedSAGA):
    def _scaled(self, gradients: Tensor) -> Tensor:
        return gradients


class EqualWeights(BalancedSAGA):
    _nb_corrections = 0

    def _first_log_weights(self, member_margins: Tensor) -> Tensor:
        return torch.zeros_like(member_margins)


class NoMomentum(BalancedSAGA):
    _decay = 0.0


class SmallSteps(BalancedSAGA):
    def _step_size(self, step: int) -> float:
        return self.eps / self.max_iter


class LastIterate(BalancedSAGA):
    def _keep(self, x: Tensor, best: Tensor, improved: Tensor) -> Tensor:
        return x


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--models", nargs="+", default=[VIT, CNN])
parser.add_argument("--images", type=int, default=32)
parser.add_argument("--eps", type=float, default=1 / 255)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--only", nargs="*", help="the rows to run, after BalancedSAGA's")
arguments = parser.parse_args()

members = [VisionClassifier.from_pretrained(name) for name in arguments.models]
ensemble, eps, quiet = Ensemble(members), arguments.eps, {"batch_size": arguments.batch_size, "verbose": False}
x, y = first_correct(arguments.data, members, arguments.images)
attacks = {
    "BalancedSAGA": BalancedSAGA(ensemble, eps, **quiet),
    "with the attention mask": BalancedSAGA(ensemble, eps, attention="rollout", **quiet),
    "the closest rival only": Margin(ensemble, eps, **quiet),
    "no momentum": NoMomentum(ensemble, eps, **quiet),
    "no unit length": RawGradients(ensemble, eps, **quiet),
    "equal weights": EqualWeights(ensemble, eps, **quiet),
    "steps of ε/10": SmallSteps(ensemble, eps, **quiet),
    "the last iterate": LastIterate(ensemble, eps, **quiet),
    **ensemble_attacks(ensemble, eps, batch_size=arguments.batch_size),
}
print(f"{len(x)} images, ε = {eps:.4f}, 10 gradients a member, {hardware(ensemble.device)}")
print_row("Attack", *arguments.models, "Fools all", "Random selection", "p, paired with BalancedSAGA")
fooled = {}
for name in attacks if arguments.only is None else ["BalancedSAGA", *arguments.only]:
    with seeded(0, name):
        x_adv = attacks[name].generate(x, one_hot(y, ensemble.nb_classes))
    outcome = ensemble_outcome(ensemble, x_adv, y, batch_size=arguments.batch_size)
    fooled[name] = outcome.all_members
    print_row(
        name,
        *(f"{member.mean():.1%}" for member in outcome.members),
        outcome.shares["all"],
        f"{outcome.random.mean():.1%}",
        f"{paired_p_value(fooled[name], fooled['BalancedSAGA']):.2g}",
    )
