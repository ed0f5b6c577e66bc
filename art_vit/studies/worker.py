"""Computing one shard of one cell. A worker reads and writes no file, so it can run on any machine."""

import contextlib
import random
import time
import traceback
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from art_vit.attacks import SubstituteAttack
from art_vit.attacks.gradient.ensemble_attack import EnsembleAttack
from art_vit.attacks.query.query_attack import QueryAttack
from art_vit.estimators import VisionClassifier
from art_vit.estimators.inputs import real_classes
from art_vit.estimators.scores import are_probabilities
from art_vit.estimators.views import Answers
from art_vit.evaluation import Evaluation, EvaluationWarning, audit, ensemble_outcome, evaluate, transfer_matrix
from art_vit.evaluation.ensembles import ensemble_attacks
from art_vit.evaluation.sanity import model_warnings
from art_vit.evaluation.verdicts import attack_warnings, drawn_labels
from art_vit.models import UnsupportedModelError
from art_vit.randomness import derive_seed, seeded
from art_vit.studies.cells import Cell, digest
from art_vit.studies.environment import hardware, versions
from art_vit.studies.targets import Targets, within_memory

NO_ATTACK = "No attack"
_SOFTMAX_WARNING = "The model returns probabilities, which weakens ART's gradient attacks. Remove its final softmax."
_AUDIT_COLUMNS = ("clean_correct", "held", "distance", "valid")


@dataclass
class Task:
    """`number` counts the shards of the cell, and `indices` are the images' places in the data."""

    cell: Cell
    number: int
    indices: np.ndarray
    labels: np.ndarray


@dataclass
class Outcome:
    """Columns with one row for each image, and facts about the shard as a whole. Or else an `error`."""

    columns: dict[str, np.ndarray] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    x_adv: np.ndarray | None = None
    example: dict[str, np.ndarray] | None = None
    error: str | None = None

    @classmethod
    def failure(cls, error: BaseException) -> "Outcome":
        return cls(error=f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error))}")


class Worker:
    def __init__(self, targets: Targets, seed: int, batch_size: int, save: str) -> None:
        self._targets, self._seed, self._batch_size, self._save = targets, seed, batch_size, save
        self._smaller_batches: dict[str, int] = {}
        self._trained: dict[str, SubstituteAttack] = {}

    def compute(self, task: Task, x: np.ndarray) -> Outcome:
        cell, start, python_state = task.cell, time.perf_counter(), random.getstate()
        seed = derive_seed(self._seed, cell.kind, self._role(cell), task.number)

        def attempt(batch_size: int) -> Outcome:
            # Some of ART's stock attacks draw from Python's own generator.
            random.seed(derive_seed(seed, "python"))
            with seeded(seed, "shard"):
                return getattr(self, f"_{cell.kind}")(task, x, seed, batch_size)

        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                outcome, batch_size = within_memory(attempt, self._smaller_batches.get(cell.key, self._batch_size))
            estimator = self._targets.estimator(cell.work["target"])
        except Exception as error:
            return Outcome.failure(error)
        finally:
            random.setstate(python_state)
        self._smaller_batches[cell.key] = batch_size
        # Those of `evaluate` count one shard's images, so the report works them out again for the whole cell.
        said = [
            str(w.message)
            for w in caught
            if issubclass(w.category, UserWarning) and w.category is not EvaluationWarning
        ]
        outcome.facts |= {
            "seed": seed,
            "batch_size": batch_size,
            "seconds": time.perf_counter() - start,
            "precision": str(estimator.dtype).removeprefix("torch."),
            "is_random": outcome.facts.get("is_random", not estimator.is_deterministic),
            "hardware": hardware(estimator.device),
            "versions": versions(),
            "warnings": list(dict.fromkeys([*outcome.facts.get("warnings", []), *said])),
        }
        return outcome

    @staticmethod
    def _role(cell: Cell) -> str:
        """The work without its paths, so that moving the files changes no draw."""
        return digest({key: value for key, value in cell.work.items() if key != "substitute"})

    def _clean(self, task: Task, x: np.ndarray, seed: int, batch_size: int) -> Outcome:
        estimator = self._targets.estimator(task.cell.work["target"])
        answers = drawn_labels(estimator, x, task.cell.work["draws"], batch_size)
        return Outcome({"clean_correct": (answers == task.labels).sum(0)})

    def _attack(self, task: Task, x: np.ndarray, seed: int, batch_size: int) -> Outcome:
        work, as_png = task.cell.work, self._save == "png"
        estimator, attack = self._targets.estimator(work["target"]), self._made_attack(task.cell, batch_size)
        if as_png:
            # The clean image is saved wherever it stands in for the example, so it must fit in 8 bits too.
            x = (x * 255).round() / np.float32(255)
        targets, nb_classes = None, real_classes(estimator)
        if getattr(attack, "targeted", False):
            offsets = [1 + derive_seed(self._seed, "target", index) % (nb_classes - 1) for index in task.indices]
            targets = (task.labels + np.array(offsets)) % nb_classes
        settings = {"eps": work["eps"], "norm": float(work["norm"]), "draws": work["draws"], "batch_size": batch_size}
        result = evaluate(estimator, attack, x, task.labels, seed=seed, targets=targets, as_png=as_png, **settings)
        outcome = Outcome(dict(result.records), {"has_radius": getattr(attack, "eps", None) is not None})
        outcome.facts["warnings"] = attack_warnings(estimator, attack)
        if isinstance(attack, EnsembleAttack):
            # It takes every member's gradient, so the random choice among them hides nothing from it.
            outcome.facts["is_random"] = not all(Answers(each).is_deterministic for each in attack.member_estimators())
        if isinstance(attack, QueryAttack):
            outcome.columns["distances"], outcome.facts["checkpoints"] = attack.distances, attack.checkpoints.tolist()
        if isinstance(attack, SubstituteAttack):
            outcome.facts["training_queries"] = attack.total_queries
        if self._save != "none":
            outcome.x_adv = result.x_adv
        if task.number == 0:
            outcome.example = _example(estimator, x, result)
            if task.cell.threat == "gradients" and are_probabilities(torch.from_numpy(estimator.predict(x[:1]))):
                outcome.facts["warnings"].append(_SOFTMAX_WARNING)
        return outcome

    def _made_attack(self, cell: Cell, batch_size: int) -> Any:
        if "substitute" not in cell.work:
            return self._targets.attack(cell.work, batch_size)
        if cell.key not in self._trained or self._trained[cell.key].batch_size != batch_size:
            attack = self._targets.attack(cell.work, batch_size)
            # The cell's seed, not the shard's: a resumed run must train the same substitute again.
            with seeded(self._seed, "substitute", self._role(cell)):
                attack.train()
            self._trained = {cell.key: attack}
        return self._trained[cell.key]

    def _transfer(self, task: Task, x: np.ndarray, seed: int, batch_size: int) -> Outcome:
        work = task.cell.work
        found = transfer_matrix(
            {name: self._targets.estimator(work["models"][name]) for name in work["order"]},
            x,
            task.labels,
            copies={name: self._targets.estimator(target) for name, target in work["copies"].items()},
            **{key: work[key] for key in ("eps", "families", "attacks", "draws")},
            batch_size=batch_size,
            seed=seed,
            verbose=False,
        )
        columns = {name: np.moveaxis(getattr(found, name), -1, 0) for name in ("correct", "counted", "fooled")}
        return Outcome(columns, {name: getattr(found, name) for name in ("names", "families", "attacks", "copied")})

    def _ensemble_attacks(self, task: Task, x: np.ndarray, seed: int, batch_size: int) -> Outcome:
        work = task.cell.work
        ensemble = self._targets.estimator(work["target"])
        settings = {key: work[key] for key in ("eps", "nb_gradients", "nb_draws", "weights")}
        attacks = {NO_ATTACK: None, **ensemble_attacks(ensemble, batch_size=batch_size, **settings)}
        one_hot, outcomes = np.eye(real_classes(ensemble), dtype=np.float32)[task.labels], []
        for name, attack in attacks.items():
            with seeded(seed, name):
                x_adv = x if attack is None else attack.generate(x.copy(), one_hot)
                if not np.abs(x_adv - x).max() <= work["eps"] + 1e-5:
                    raise ValueError(f"{name} broke the radius, so its success would be overstated.")
                outcomes.append(
                    ensemble_outcome(ensemble, x_adv, task.labels, draws=work["draws"], batch_size=batch_size)
                )
        columns = {
            name: np.moveaxis(np.array([getattr(outcome, name) for outcome in outcomes]), -1, 0)
            for name in ("members", "all_members", "majority", "consensus")
        }
        return Outcome(columns, {"attacks": list(attacks)})

    def _audit(self, task: Task, x: np.ndarray, seed: int, batch_size: int) -> Outcome:
        settings = dict(task.cell.work)
        estimator = self._targets.estimator(settings.pop("target"))
        found = audit(estimator, x, task.labels, batch_size=batch_size, seed=seed, verbose=False, **settings)
        pairs = [(threat, name) for threat, model in found.threat_models.items() for name in model.attacks]
        records = [found[threat].attacks[name].records for threat, name in pairs]
        columns = {column: np.stack([each[column] for each in records], 1) for column in _AUDIT_COLUMNS}
        columns["selection"] = np.stack([found[threat].selection[name] for threat, name in pairs], 1)
        said = model_warnings(estimator, x) if task.number == 0 else []
        return Outcome(columns, {"attacks": pairs, "warnings": said})


def _example(estimator: Any, x: np.ndarray, result: Evaluation) -> dict[str, np.ndarray]:
    """The image on which the attack did most."""
    assert result.x_adv is not None
    row = int(np.argmax(result.records["clean_correct"] - result.records["held"]))
    pair = np.stack([x[row], result.x_adv[row]])
    example = {"row": np.array(row), "clean": pair[0].astype(np.float16)}
    example |= {"change": (pair[1] - pair[0]).astype(np.float16), "answers": Answers(estimator).labels(pair, 1)}
    if isinstance(estimator, VisionClassifier) and estimator.has_attention:
        # A transformer of no known family has results all the same, only no map.
        with contextlib.suppress(UnsupportedModelError):
            example["rollout"] = estimator.attention_rollout(pair, 1).astype(np.float16)
    return example
