"""One run of fine-tuning, from its plan to its last step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from art_vit.defences.base import is_built_in
from art_vit.errors import UserError
from art_vit.estimators import PatchCleanser, VisionClassifier
from art_vit.estimators.gradients import differentiating
from art_vit.estimators.inputs import to_tensor
from art_vit.estimators.training import Images, Trainer, TrainingFailed
from art_vit.evaluation import audit, cautions
from art_vit.evaluation.worst_case import ThreatFigure
from art_vit.models.digests import digest_of
from art_vit.plurals import counted
from art_vit.progress import progress
from art_vit.randomness import seeded
from art_vit.threats import Ball, Constraint
from art_vit.threats.access import PROVED
from art_vit.training.batches import Batches, augmented
from art_vit.training.checkpoints import Checkpoint, load_checkpoint
from art_vit.training.hardening import Hardener
from art_vit.training.images import TrainingImages
from art_vit.training.migration import from_format_1
from art_vit.training.optimizers import Muon, adamw, learning_rate_at
from art_vit.training.parts import Weights, copied_weights, trainable_weights, training_only, with_weights
from art_vit.training.proofs import consistency_loss, masked_loss, proof_for
from art_vit.training.recipe import recipe_for
from art_vit.training.results import Comparison, Hardening, quietly
from art_vit.training.settings import Settings
from art_vit.training.watch import Watch

_SECONDS_BETWEEN_CHECKPOINTS = 120
_LONGEST_GRADIENT = 1.0
_STEPS_IN_THE_SHOWN_LOSS = 20
# Of the attacks that measure the weights before and after.
EFFORT: dict[str, Any] = {"max_iter": 6, "nb_gradients": 8, "max_queries": 200}


class Training:
    """Making one checks the settings and the images, and changes nothing. `resume` and `run` do the work.

    :ivar identity: All that the result depends on, apart from the starting weights. `start` is their digest.
    :ivar change: What hardening is measured against, or None in plain fine-tuning.
    :ivar proof: The classifier with a proof that the weights are trained for, if any.
    :ivar losses: The loss of each step so far.
    """

    def __init__(
        self, classifier: VisionClassifier, x: Images, y: np.ndarray | None, settings: Settings, verbose: bool = True
    ) -> None:
        self.classifier = classifier
        self.settings = settings
        self.verbose = verbose
        settings.chosen_method(y is not None)  # Refuses what needs labels, before any image is read.
        self.change = settings.change
        self.proof = proof_for(classifier, settings)
        self.images = TrainingImages(classifier, x, y, settings, verbose)
        if isinstance(self.change, Ball):
            constraint = Constraint.of(classifier, self.change)
            constraint.check_for_verdict()
            constraint.check_units(np.asarray(self.images.x[self.images.held_out]))
        self._weights = trainable_weights(classifier, settings.last_blocks)
        self.recipe = recipe_for(classifier, settings, self.images, self._weights)
        self.identity = {**asdict(settings), "data": self.images.digest, **_setup_of(classifier)}
        self.start: str | None = digest_of(classifier.model.state_dict())
        self.losses: list[float] = []
        self._path: Path | None = None
        self._stored: Checkpoint | None = None
        self._lay_out_steps()

    def resume(self, path: Path) -> None:
        """Keep a checkpoint in this file. If it has one, go on from there, with the recipe that it was begun with."""
        self._path = path
        if not path.exists():
            return
        migrate = partial(from_format_1, identity=self.identity, classifier=self.classifier, images=self.images)
        stored = load_checkpoint(path, migrate)
        stored.check_belongs_to(path, self.identity, self.classifier.model.state_dict())
        self.recipe = stored.recipe
        self.losses = stored.losses
        self._lay_out_steps()
        if stored.start is None and len(self.losses) >= self.total and self.start != digest_of(stored.model):
            raise UserError(
                f"{path} is from a finished training of an earlier release, which did not record the model that it "
                "started from. Train somewhere else."
            )
        self.start = stored.start
        self._stored = stored

    @differentiating()
    def run(self) -> list[float]:
        """Train, and return each epoch's mean loss. After `TrainingFailed` the model has its starting weights."""
        classifier = self.classifier
        stored = self._stored
        start = stored.watch.start if stored and stored.watch else copied_weights(classifier)
        watch = stored.watch if stored and stored.watch else Watch(start, start)
        try:
            with training_only(classifier, self._weights), classifier.in_mode(False):
                trainer = self._trainer()
                hardener = None
                if isinstance(self.change, Ball) and not self.proof:
                    seed = self.settings.seed
                    hardener = Hardener(trainer, self.recipe, self.change, self.images, watch, self.total, seed)
                with hardener.ready() if hardener else nullcontext(), self._noticing_divergence():
                    self._take_steps(trainer, hardener, watch)
            per_epoch = self._batches.per_epoch
            means = [float(np.mean(self.losses[i : i + per_epoch])) for i in range(0, len(self.losses), per_epoch)]
            return self._measured(hardener, watch, means) if self.change else means
        except TrainingFailed:
            classifier.model.load_state_dict(start)
            # It could only fail again, and would refuse other settings.
            if self._path:
                self._path.unlink(missing_ok=True)
            raise
        except BaseException:
            # The model goes back to the checkpoint, so that the same call can resume on it.
            if self._path and self._path.exists():
                classifier.model.load_state_dict(torch.load(self._path, "cpu", weights_only=True)["model"])
            raise

    def __str__(self) -> str:
        recipe = self.recipe
        work = f"Hardening at {self.change}" if self.change else "Training"
        if self.proof:
            work = f"Training for {self.proof_name}"
        done = f" {len(self.losses):,} are done already." if self.losses else ""
        return (
            f"{work} on {counted(len(self.images.training), 'image')} for {counted(recipe.nb_epochs, 'epoch')}, in "
            f"{counted(self.total, 'step')} at a learning rate of {recipe.learning_rate:.2g}.{done}"
        )

    @property
    def proof_name(self) -> str:
        setting = f"sticker={self.settings.sticker}" if self.settings.sticker else f"sigma={self.settings.sigma}"
        return f"{type(self.proof).__name__}({setting})"

    @property
    def test(self) -> str:
        """In words, what the figures before and after are found by."""
        if self.proof:
            return f"as {self.proof_name} proves for {self.change}"
        return f"under white-box attacks at {self.change}"

    def compared(self, start: Weights, x: np.ndarray, labels: np.ndarray) -> Comparison:
        """Put the weights `start` and the present ones to the white-box attacks of `assess`, or to their proof."""
        threat = PROVED if self.proof else "white_box"
        # One answer of a smoothed classifier is already a vote over many draws.
        effort = {"draws": 1} if self.proof else EFFORT
        options = {"batch_size": self.recipe.batch_size, "seed": self.settings.seed, "verbose": self.verbose, **effort}
        audited = partial(audit, self.proof or self.classifier, x, labels, change=self.change, **options)

        def worst_case() -> ThreatFigure:
            with quietly():
                found = audited(threat_models=[threat], every_attack=False)
            return found.proved or found[threat].worst_case

        with with_weights(self.classifier, start):
            before = worst_case()
        return Comparison(before, worst_case())

    def _lay_out_steps(self) -> None:
        training = self.images.training
        classes = self.images.classes[training] if self.recipe.even_classes else None
        self._batches = Batches(training, self.recipe.batch_size, self.settings.seed, classes)
        self.total = self.recipe.nb_epochs * self._batches.per_epoch

    def _trainer(self) -> Trainer:
        """Make the optimizer, and put it and the model in the state of the checkpoint."""
        classifier = self.classifier
        decay = float(self.settings.weight_decay)
        if self.recipe.optimizer == "muon":
            optimizer: torch.optim.Optimizer = Muon(classifier.model.plain, classifier.nb_classes, decay)
        else:
            optimizer = adamw(self._weights, decay, self.recipe.stem_rate, is_adversarial=self.change is not None)
        trainer = Trainer(classifier, optimizer, _LONGEST_GRADIENT if self.change else None)
        if self._stored:
            optimizer.load_state_dict(self._stored.optimizer)
            classifier.model.load_state_dict(self._stored.model)
            if self._stored.scaler:
                trainer.scaler.load_state_dict(self._stored.scaler)
        return trainer

    @contextmanager
    def _noticing_divergence(self) -> Iterator[None]:
        """Scores or gradients that were finite in the first step, and are no longer, are the training's doing."""
        try:
            yield
        except FloatingPointError as error:
            if not self.losses:
                raise
            raise TrainingFailed("Training made the model's scores NaN or infinite. Lower `learning_rate`.") from error

    def _take_steps(self, trainer: Trainer, hardener: Hardener | None, watch: Watch) -> None:
        losses = self.losses
        saved_at = time.monotonic()
        with progress(None, "Fine-tuning", total=self.total, initial=len(losses), verbose=self.verbose) as bar:
            while len(losses) < self.total and not watch.has_given_up:
                losses.append(self._step(trainer, hardener, len(losses)))
                is_due = len(losses) % self._batches.per_epoch == 0
                if hardener and len(losses) in hardener.steps_to_check:
                    is_due = True
                    self._check(hardener, bar)
                bar.set_postfix(loss=f"{np.mean(losses[-_STEPS_IN_THE_SHOWN_LOSS:] or [0]):.3f}", refresh=False)
                bar.update(len(losses) - bar.n)
                if self._path and (is_due or time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS):
                    self._checkpoint(trainer, watch if self.change else None).save(self._path)
                    saved_at = time.monotonic()

    def _checkpoint(self, trainer: Trainer, watch: Watch | None) -> Checkpoint:
        model = self.classifier.model.state_dict()
        optimizer = trainer.optimizer.state_dict()
        scaler = trainer.scaler.state_dict()
        return Checkpoint(self.identity, self.start, self.recipe, self.losses, model, optimizer, scaler, watch)

    def _step(self, trainer: Trainer, hardener: Hardener | None, step: int) -> float:
        classifier = self.classifier
        recipe = self.recipe
        for group in trainer.optimizer.param_groups:
            group["lr"] = learning_rate_at(step, self.total, recipe.learning_rate) * group.get("factor", 1)
        positions = self._batches.at(step)
        with seeded(self.settings.seed, "fine-tuning", step):
            x = to_tensor(self.images.x[positions], classifier.device)
            if recipe.shift or recipe.mirror:
                x = augmented(x, classifier.channels_first, recipe.shift, recipe.mirror)
            labels = torch.from_numpy(self.images.classes[positions]).to(classifier.device)
            if isinstance(self.proof, PatchCleanser):
                q = recipe.giving_up_at(step + 1, self.total)
                return trainer.descend(masked_loss(trainer, self.proof, x, labels, q))
            if self.proof:
                share = recipe.warmed_up(step + 1, self.total)
                return trainer.descend(consistency_loss(trainer, self.proof.sigma, x, labels, share))
            return hardener.step(x, labels, step) if hardener else trainer.step(x, labels)

    def _check(self, hardener: Hardener, bar: Any) -> None:
        step = len(self.losses)
        bar.set_postfix_str("checking for a collapse")
        if hardener.check(step):
            return
        watch = hardener.watch
        del self.losses[watch.kept_step :]
        if self.verbose and not watch.has_given_up:
            bar.write(
                f"Training had collapsed by step {step}, so it goes back to step {watch.kept_step} and on with "
                f"{hardener.attack_steps} attack steps."
            )

    def _measured(self, hardener: Hardener | None, watch: Watch, losses: list[float]) -> Hardening:
        """Measure the starting and the trained weights on the held-out images, and print the result."""
        if not hardener:
            watch.kept_step = self.total
        if not watch.kept_step:
            raise TrainingFailed(
                "Training collapsed from the start, even with stronger attacks, so the model is unchanged. Lower "
                "`learning_rate` or `eps`."
            )
        held_out = self.images.held_out
        labelled = hardener.labelled(held_out) if hardener else (self.images.x[held_out], self.images.classes[held_out])
        figures = self.compared(watch.start, *labelled)
        if figures.only_harmed:
            raise TrainingFailed(
                "Training made the model neither more robust nor more accurate, but worse, so it has its starting "
                "weights again. Lower `learning_rate`."
            )
        if watch.has_given_up:
            stop = f"Training kept collapsing, so the model has the weights of step {watch.kept_step} of {self.total}."
            cautions.warn([f"{stop} A lower learning rate or a smaller radius may let it finish."])
        if self.verbose:
            source = "" if self.images.has_labels else ", labelled by the starting model"
            print(f"On {counted(len(held_out), 'held-out image')}{source}, {self.test}:")
            print(figures.described(self.classifier.class_names))
        else:
            cautions.warn(cautions.of_void(figures.after.void))
        return Hardening(losses, figures, held_out, watch)


def _setup_of(classifier: VisionClassifier) -> dict[str, Any]:
    """What decides a training in the classifier, apart from the values of its weights."""
    loss = classifier.loss
    is_module = isinstance(loss, torch.nn.Module)
    weights = classifier.model.named_parameters()
    return {
        "defences": [_settings_of(defence) for defence in classifier.defences],
        "normalisation": [np.ravel(getattr(classifier.preprocessing, name, 0)).tolist() for name in ("mean", "std")],
        "loss": [type(loss).__name__, getattr(loss, "label_smoothing", 0), is_module and digest_of(loss.state_dict())],
        "frozen weights": [name for name, weight in weights if not weight.requires_grad],
    }


def _settings_of(defence: object) -> str:
    if is_built_in(defence):
        return repr(defence)
    numbers = {name: value for name, value in vars(defence).items() if isinstance(value, int | float | str)}
    public = {name: value for name, value in numbers.items() if not name.startswith("_")}
    return f"{type(defence).__name__}{public}"
