"""ART's own tools give the same results on `VisionClassifier` as on `PyTorchClassifier`."""

import copy

import numpy as np
import pytest
import torch
from art.attacks import evasion, extraction, poisoning
from art.attacks.inference import membership_inference, model_inversion
from art.data_generators import NumpyDataGenerator, PyTorchDataGenerator
from art.defences import postprocessor, preprocessor, trainer
from art.defences.transformer.evasion import DefensiveDistillation
from art.estimators.certification.randomized_smoothing import RandomizedSmoothingMixin
from art.estimators.classification import PyTorchClassifier
from art.preprocessing import expectation_over_transformation as eot
from tiny import enliven, images
from torch import nn

from art_vit import Ensemble, VisionClassifier, assess, evaluation, finetune
from art_vit.attacks import Square, white_box
from art_vit.defences import RandomMirror, SmallNoise
from art_vit.randomness import seeded

SHAPE, RANGE = (3, 8, 8), (0.0, 1.0)
X = images(8, SHAPE)
Y = np.eye(4, dtype=np.float32)[np.arange(8) % 4]
QUIET = {"verbose": False}
SHORT = {"max_iter": 2, **QUIET}
EPOCHS = {"batch_size": 4, "nb_epochs": 2}


class Net(nn.Module):
    """ART's class needs it to be no `Sequential` for some trainers, and to take float64 for some attacks."""

    def __init__(self, *layers):
        super().__init__()
        for index, layer in enumerate(layers):
            self.add_module(str(index), layer)

    def forward(self, x):
        x = x.float()
        for layer in self.children():
            x = layer(x)
        return x


@pytest.fixture(autouse=True)
def predict_draws_nothing(monkeypatch):
    """The loader in ART's `predict` takes a seed that it never uses, which would shift all later draws."""

    class Loader(torch.utils.data.DataLoader):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, generator=None if kwargs.get("shuffle") else torch.Generator())

    monkeypatch.setattr(torch.utils.data, "DataLoader", Loader)


def maker(kind):
    def make(*last_layers, cls=kind, **settings):
        torch.manual_seed(0)
        features = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Dropout(0.3), nn.Flatten()
        model = enliven(Net(*features, nn.Linear(144, 4), *last_layers))
        settings = {"clip_values": RANGE, "preprocessing": (0.5, 0.25), "device_type": "cpu", **settings}
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        return cls(
            model=model, loss=nn.CrossEntropyLoss(), input_shape=SHAPE, nb_classes=4, optimizer=optimizer, **settings
        )

    make.kind = kind
    return make


def same_on_both(use):
    results = []
    for kind in PyTorchClassifier, VisionClassifier:
        with seeded(0):
            results.append(use(maker(kind)))
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    return results[1]


def pgd(classifier):
    return evasion.ProjectedGradientDescent(classifier, eps=0.1, eps_step=0.05, **SHORT)


EVASION = {
    "FastGradientMethod": {"eps": 0.1},
    "BasicIterativeMethod": {"eps": 0.1, **SHORT},
    "MomentumIterativeMethod": {"eps": 0.1, **SHORT},
    "ProjectedGradientDescent": {"eps": 1.0, "norm": 2, "num_random_init": 2, **SHORT},
    "AutoProjectedGradientDescent": {"eps": 0.1, "nb_random_init": 1, **SHORT},
    "AutoConjugateGradient": {"eps": 0.1, "nb_random_init": 1, **SHORT},
    "CarliniL2Method": {"binary_search_steps": 2, "initial_const": 10.0, "learning_rate": 0.1, **SHORT},
    "CarliniLInfMethod": {
        "initial_const": 1.0,
        "largest_const": 1.5,
        "learning_rate": 0.1,
        "decrease_factor": 0.1,
        **SHORT,
    },
    "ElasticNet": {"binary_search_steps": 1, "initial_const": 10.0, "learning_rate": 0.1, **SHORT},
    "SimBA": {"attack": "px", "max_iter": 10, **QUIET},
    "DeepFool": SHORT,
    "NewtonFool": SHORT,
    "SaliencyMapMethod": {"theta": 1.0, "gamma": 0.2, **QUIET},
    "SquareAttack": {"eps": 0.3, "max_iter": 10, **QUIET},
    "HopSkipJump": {"max_eval": 10, "init_eval": 5, **SHORT},
    "BoundaryAttack": {"targeted": False, "num_trial": 2, "sample_size": 4, **SHORT},
    "SpatialTransformation": {"max_translation": 25.0, "num_translations": 3, **QUIET},
    "UniversalPerturbation": {"attacker": "fgsm", "attacker_params": {"eps": 0.6}, "delta": 0.0, **SHORT},
    "ShadowAttack": {"nb_steps": 2, "batch_size": 4, **QUIET},
    "FrameSaliencyAttack": lambda c: {"attacker": evasion.FastGradientMethod(c), **QUIET},
}


class Seeded(np.random.RandomState):
    def __init__(self, seed=0):
        super().__init__(seed)


@pytest.mark.parametrize("name", EVASION)
def test_evasion(name, monkeypatch):
    # HopSkipJump and Boundary start from a generator that no seed reaches.
    monkeypatch.setattr(np.random, "RandomState", Seeded)
    x = X[: 1 if name == "ShadowAttack" else 3]

    def use(make):
        classifier = make(nn.Softmax(1)) if name == "SimBA" else make()
        options = EVASION[name]
        options = options(classifier) if callable(options) else options
        return [getattr(evasion, name)(classifier, **options).generate(x.copy())]

    assert np.abs(same_on_both(use)[0] - x).max() > 1e-3


OAAT = {
    **dict.fromkeys(["alpha", "mixup_alpha", "momentum"], 0.5),
    **dict.fromkeys(["beta", "beta_final", "lpips_weight", "i_lpips_weight"], 1.0),
    **dict.fromkeys(["epsilon", "mixup_epsilon"], 0.1),
    **dict.fromkeys(["awp_warmup", "swa_save_epoch", "weight_decay"], 0),
    "i_epsilon": 0.02,
    "alternate_iter_eps": 0.05,
    "awp_gamma": 0.005,
    "oaat_warmup": 1,
    "layer_names_activation": ["2"],
    "list_swa_epoch": [0],
    "list_swa_tau": [0.5],
    "load_swa_model_tau": 0.5,
    "lr": 0.02,
    "lr_schedule": "linear",
    "max_iter": 2,
    "norm": np.inf,
    "models_path": ".",
}


def oaat(classifier, make):
    trainer.AdversarialTrainerOAATPyTorch(classifier, make(), make(), [make()], pgd(classifier), dict(OAAT)).fit(
        X, Y, batch_size=4, nb_epochs=4
    )


TRAINING = {
    "fit": lambda c, _: c.fit(X, Y, **EPOCHS),
    "fit in eval mode": lambda c, _: c.fit(X, Y, training_mode=False, **EPOCHS),
    "fit on soft labels": lambda c, _: c.fit(X, Y * 0.6 + 0.1, **EPOCHS),
    "fit_generator": lambda c, _: c.fit_generator(NumpyDataGenerator(X, Y, 4), nb_epochs=1),
    "AdversarialTrainer": lambda c, _: trainer.AdversarialTrainer(c, pgd(c)).fit(X, Y, **EPOCHS),
    "MadryPGD": lambda c, _: trainer.AdversarialTrainerMadryPGD(c, eps=0.1, eps_step=0.05, max_iter=2, **EPOCHS).fit(
        X, Y
    ),
    "FBF": lambda c, _: trainer.AdversarialTrainerFBFPyTorch(c, eps=0.3).fit(X, Y, **EPOCHS),
    "FBF from a generator": lambda c, _: trainer.AdversarialTrainerFBFPyTorch(c, eps=0.3).fit_generator(
        NumpyDataGenerator(X, Y, 4), nb_epochs=2
    ),
    "TRADES": lambda c, _: trainer.AdversarialTrainerTRADESPyTorch(c, pgd(c), 6.0).fit(X, Y, **EPOCHS),
    "AWP": lambda c, make: trainer.AdversarialTrainerAWPPyTorch(c, make(), pgd(c), "TRADES", 0.01, 6.0, 0).fit(
        X, Y, **EPOCHS
    ),
    "OAAT": oaat,
    "DPInstaHide": lambda c, _: trainer.DPInstaHideTrainer(c, preprocessor.Mixup(4)).fit(X, Y, **EPOCHS),
    "CopycatCNN": lambda c, make: extraction.CopycatCNN(make(), 4, 4, 1, 8).extract(X, thieved_classifier=c),
    "KnockoffNets": lambda c, make: extraction.KnockoffNets(make(), 4, 4, 1, 8, **QUIET).extract(
        X, thieved_classifier=c
    ),
}


@pytest.mark.parametrize("name", TRAINING)
def test_training(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def use(make):
        classifier = make()
        before = classifier.predict(X)
        TRAINING[name](classifier, make)
        return before, classifier.predict(X), *classifier.model.state_dict().values()

    before, after, *_ = same_on_both(use)
    assert np.abs(after - before).max() > 0.01


def smoothed(make):
    class Smoothed(RandomizedSmoothingMixin, make.kind):
        def _predict_classifier(self, x, batch_size, training_mode, **kwargs):
            return make.kind.predict(self, x, batch_size, training_mode)

    return make(cls=Smoothed, sample_size=32, scale=0.5, alpha=0.2).predict(X)


def distilled(make):
    return DefensiveDistillation(make(nn.Softmax(1)), 4, 1)(X, make(nn.Softmax(1))).predict(X)


MATCHING = {"max_trials": 1, "max_epochs": 2, "learning_rate_schedule": ([0.1], [5]), "verbose": 0}
OTHERS = {
    "GradientMatchingAttack": lambda make: (
        poisoning.GradientMatchingAttack(make(), 0.25, **MATCHING).poison(X[:1], Y[1:2], X, Y)[0] - X
    ),
    "FeatureCollisionAttack": lambda make: (
        poisoning.FeatureCollisionAttack(make(), X[:1], 4, learning_rate=5.0, **SHORT).poison(X[1:2])[0] - X[1:2]
    ),
    "BullseyePolytope": lambda make: (
        poisoning.BullseyePolytopeAttackPyTorch(make(), X[:1], 4, dropout=0.0, **SHORT).poison(X[1:3], Y[[1, 1]])[0]
        - X[1:3]
    ),
    "FeatureAdversaries": lambda make: (
        evasion.FeatureAdversariesPyTorch(make(), 0.1, layer=4, step_size=0.05, **SHORT).generate(X[:2], X[2:4]) - X[:2]
    ),
    "AdversarialPatch": lambda make: (
        evasion.AdversarialPatchPyTorch(
            make(), scale_min=0.5, learning_rate=0.1, patch_shape=(3, 4, 4), **SHORT
        ).generate(X[:2], Y[:2])[0]
        - 0.5
    ),
    "TargetedUniversalPerturbation": lambda make: (
        evasion.TargetedUniversalPerturbation(
            make(), attacker_params={"eps": 0.6, "targeted": True}, max_iter=1
        ).generate(X, Y[[1] * 8])
        - X
    ),
    "MIFace": lambda make: model_inversion.MIFace(make(), **SHORT).infer(None, np.arange(4)),
    "membership": lambda make: membership_inference.MembershipInferenceBlackBoxRuleBased(make()).infer(X, Y),
    "randomised smoothing": smoothed,
    "DefensiveDistillation": distilled,
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_tools(name):
    assert same_on_both(lambda make: [OTHERS[name](make)])[0].any()


PROCESSORS = [
    preprocessor.FeatureSqueezing(RANGE, bit_depth=3),
    preprocessor.JpegCompression(RANGE, channels_first=True),
    preprocessor.SpatialSmoothing(channels_first=True),
    preprocessor.GaussianAugmentation(0.1, augmentation=False, apply_fit=False, apply_predict=True),
    preprocessor.LabelSmoothing(),
    preprocessor.CutoutPyTorch(3, channels_first=True, device_type="cpu"),
    preprocessor.MixupPyTorch(4, device_type="cpu"),
    eot.EoTBrightnessPyTorch(3, RANGE, 0.2),
    eot.EoTGaussianNoisePyTorch(2, RANGE, 0.2),
    eot.EoTImageRotationPyTorch(2, RANGE, 30.0),
    postprocessor.ClassLabels(),
    postprocessor.GaussianNoise(),
    postprocessor.HighConfidence(),
    postprocessor.Rounded(1),
]


@pytest.mark.parametrize("step", PROCESSORS, ids=lambda step: type(step).__name__)
def test_processors(step):
    argument = "postprocessing_defences" if isinstance(step, postprocessor.Postprocessor) else "preprocessing_defences"

    def use(make):
        classifier = make(**{argument: copy.deepcopy(step)})
        results = classifier.predict(X), classifier.loss_gradient(X, Y), classifier.compute_loss(X, Y)
        classifier.fit(X, Y, **EPOCHS)
        return *results, *classifier.model.state_dict().values()

    same_on_both(use)


@pytest.mark.parametrize("switch", ["set_batchnorm", "set_dropout"])
@pytest.mark.parametrize("train", [True, False])
def test_switches_of_layers(switch, train):
    def use(make):
        classifier, x = make(), torch.tensor(X)
        usual = classifier.predict(X)
        classifier.model.train(not train)
        with torch.no_grad():
            with seeded(1):
                before = classifier.model(x)
            getattr(classifier, switch)(train)
            with seeded(1):
                after = classifier.model(x)
        return before, after, usual, classifier.predict(X)

    before, after, *_ = same_on_both(use)
    assert not torch.allclose(before, after)


@pytest.mark.parametrize("x", [X * 255, X * 4 - 2])
def test_predictions_and_gradients_take_what_arts_take(x):
    def use(make):
        classifier = make()
        objects = Y.argmax(1).astype(object)
        gradients = classifier.loss_gradient(x, Y), classifier.class_gradient(x, objects)
        # The net takes any image that leaves 36 places, whatever `input_shape` says.
        other_size = classifier.predict(images(2, (3, 6, 11)))
        return (
            classifier.predict(x),
            classifier.compute_loss(x, Y),
            classifier.get_activations(x, 0),
            other_size,
            *gradients,
        )

    same_on_both(use)


def from_a_loader(classifier, x):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(Y)), 4)
    classifier.fit_generator(PyTorchDataGenerator(loader, len(x), 4), nb_epochs=1)


@pytest.mark.parametrize("x", [X * 255, X * 4 - 2])
def test_training_refuses_images_of_the_wrong_scale(x):
    classifier = maker(VisionClassifier)(preprocessing=None)
    before = classifier.predict(X)
    for train in (
        lambda: classifier.fit(x, Y),
        lambda: classifier.fit_generator(NumpyDataGenerator(x, Y, 4), nb_epochs=1),
        lambda: from_a_loader(classifier, x),
        lambda: trainer.AdversarialTrainerTRADESPyTorch(classifier, pgd(classifier), 6.0).fit(x, Y, **EPOCHS),
    ):
        with pytest.raises(ValueError, match="clip_values"):
            train()
    np.testing.assert_array_equal(classifier.predict(X), before)


def test_training_from_a_loader_keeps_the_preprocessors():
    seen = []
    squeezing = preprocessor.FeatureSqueezing(RANGE, bit_depth=1, apply_fit=True)
    classifier = maker(VisionClassifier)(preprocessing=None, preprocessing_defences=squeezing)
    classifier.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    from_a_loader(classifier, X)
    assert torch.cat(seen).unique().tolist() == [0, 1]


def test_arts_own_gradient_path_takes_a_torch_preprocessor_beside_a_numpy_one():
    squeezing = preprocessor.FeatureSqueezing(RANGE, bit_depth=3)
    classifier = maker(VisionClassifier)(defences=[RandomMirror(1), SmallNoise(0.01), squeezing])
    assert classifier.defences[-1] is squeezing
    # The gradient of squeezing and of noise is the identity, and the images are divided by 0.25.
    gradients = images(8, (4, *SHAPE))
    for given in gradients, gradients[:, 0]:
        np.testing.assert_allclose(classifier._apply_preprocessing_gradient(X, given), 4 * given[..., ::-1], rtol=1e-5)
    labels = classifier.predict(X).argmax(1)
    attack = evasion.AutoProjectedGradientDescent(classifier, loss_type="cross_entropy", nb_random_init=1, **SHORT)
    assert (
        classifier.compute_loss(attack.generate(X, labels), labels).mean() > classifier.compute_loss(X, labels).mean()
    )


def square(estimator):
    return Square(estimator, eps=0.1, max_queries=5, verbose=False)


FIGURES = {
    "evaluate": lambda c, x: evaluation.evaluate(c, square(c), x, Y),
    "judge": lambda c, x: evaluation.judge(c, x, x, Y, eps=0.1),
    "audit": lambda c, x: evaluation.audit(c, x, Y, eps=0.1),
    "assess": lambda c, x: assess(c, x, Y, eps=0.1),
    "strongest_setting": lambda c, x: evaluation.strongest_setting(c, SmallNoise, x, Y, max_drop=0.1),
    "trade_off": lambda c, x: evaluation.trade_off(c, SmallNoise, square, X, Y, clean=(x, Y)),
    "transfer_matrix": lambda c, x: evaluation.transfer_matrix({"a": c, "b": c}, x, Y, eps=0.1),
    "compare_ensemble_attacks": lambda c, x: evaluation.compare_ensemble_attacks(Ensemble([c, c]), x, Y, eps=0.1),
    "white_box": lambda c, x: white_box("PGD", c, 0.1, **SHORT).generate(x),
    "finetune": lambda c, x: finetune(c, x, Y, nb_epochs=1, **QUIET),
}


@pytest.mark.parametrize("name", FIGURES)
def test_no_figure_is_made_of_normalised_images(name):
    with pytest.raises(ValueError, match="look normalised"):
        FIGURES[name](maker(VisionClassifier)(), X * 4 - 2)


def test_our_apgd_leaves_the_weights_gradients_alone():
    classifier = maker(VisionClassifier)()
    weight = next(classifier.model.parameters())
    weight.grad = torch.ones_like(weight)
    white_box("APGD", classifier, 0.1, **SHORT).generate(X)
    assert weight.grad is not None and (weight.grad == 1).all()
