"""From a served model to a graph that makes its own draws, or to the name of the stage that prevents it."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from art_vit.checks import import_extra
from art_vit.defences import ModelDefence
from art_vit.defences.base import postprocess, takes_tensors
from art_vit.defences.foreign import OnProbabilities
from art_vit.defences.ports import PortedPostprocessor, PortedSqueezing
from art_vit.estimators.base import TensorClassifier
from art_vit.estimators.defended_model import DefendedModel
from art_vit.estimators.onnx.graph import pop_attribute, random_nodes
from art_vit.estimators.preprocessing import preprocess
from art_vit.estimators.repeatability import watching_draws
from art_vit.estimators.scores import relative_gap
from art_vit.estimators.serving.checking import SAME_DRAW, ExportError
from art_vit.estimators.serving.devices import follow_the_input
from art_vit.estimators.shipping import ServedModel, modules_in, parts_of, processors_of
from art_vit.estimators.trial import any_images
from art_vit.randomness import LastingStream, RandomStream

_CPU = torch.device("cpu")
_NB_TRIALS = 4
_NB_PROBES = 8
_MOST_ONNX_BYTES = 2**31 - 2**24  # a protocol buffer's limit, less room for the graph
_CURE = "Serve the module from `to_module()` in PyTorch instead"
_WRAPPERS = (OnProbabilities, PortedPostprocessor, PortedSqueezing)


class _GraphsOwnDraws(TorchFunctionMode):
    """A graph cannot hold our private generators, so their draws become the runtime's. Others are left alone."""

    def __init__(self, streams: Sequence[RandomStream | LastingStream]) -> None:
        super().__init__()
        self._streams = streams

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "generator" in kwargs and any(kwargs["generator"] is each.generator(_CPU) for each in self._streams):
            del kwargs["generator"]
        return func(*args, **kwargs)


class _Stage(nn.Module):
    """The whole pipeline or one step of it, with an input, in the form that `torch.export` needs.

    :param name: What a refusal calls it.
    :param parts: The models and processors that `run` goes through.
    """

    def __init__(self, name: str, run: Callable[[Tensor], Tensor], parts: Sequence[object], x: Tensor) -> None:
        super().__init__()
        self.name = name
        self.training = False
        self.run = run
        self.example = x
        parts = [layer for part in parts for layer in _layers_of(part)]
        self.runs_in_numpy = any(not isinstance(part, nn.Module) and not takes_tensors(part) for part in parts)
        self._draws = _GraphsOwnDraws([stream for part in parts for stream in _streams_of(part)])
        # The first two passes prove the defences' sites and learn what the scores are, which must not be traced.
        with torch.no_grad():
            self.output = self(x.clone())
            self(x.clone())
        self.networks = nn.ModuleList(network for part in parts for network in _networks_of(part))

    def forward(self, pixels: Tensor) -> Tensor:
        with self._draws:
            return self.run(pixels)


def exported_file(module: ServedModel, suffix: str, metadata: dict[str, str]) -> bytes:
    """The content of an .onnx or .pt2 file. `module` must be on the CPU, and is used up."""
    is_onnx = suffix == ".onnx"
    if is_onnx and sum(weight.nbytes for weight in module.state_dict().values()) > _MOST_ONNX_BYTES:
        raise ExportError("The weights are larger than the 2 GB that one ONNX file holds. Export a .pt2 file.")
    classifiers = list(parts_of(module.classifier))
    stages = [stage for each in classifiers if isinstance(each.model, DefendedModel) for stage in _stages_alone(each)]
    for stage in stages:
        _check_draws(stage)
    for each in classifiers:
        _ask_every_member(each)
    parts = [part for each in classifiers for part in (each.model, *processors_of(each))]
    whole = _Stage("This model", module.forward, parts, any_images(module.classifier, 2))
    convert = partial(_onnx_file if is_onnx else _pt2_file, metadata=metadata)
    try:
        return convert(whole)
    except ExportError:
        raise
    except Exception as error:  # The tracer and the converter share no narrower base.
        name = next((stage.name for stage in stages if _fails(convert, stage)), whole.name)
        raise ExportError(f"{name} cannot be written as {suffix}. {_CURE}. {_root_cause(error)}") from error


@torch.no_grad()
def _ask_every_member(classifier: TensorClassifier) -> None:
    """A random ensemble's first passes may miss a member, which must have shown whether it gives probabilities."""
    if hasattr(classifier.model, "member_logits"):
        for index in range(len(classifier.model.estimators)):
            for half in any_images(classifier, _NB_PROBES).chunk(2):  # Two passes, as for a `_Stage`.
                classifier.model.member_logits(index, half)


def _stages_alone(classifier: TensorClassifier) -> list[_Stage]:
    """The model and each defence by itself, with the input that it gets in the pipeline."""
    stages = []
    x = any_images(classifier, 2)
    for step in classifier.preprocessing_operations:
        stages.append(_Stage(_name_of(step), partial(_preprocessed, step), [step], x))
        x = stages[-1].output
    for defence in None, *classifier.model.defences:
        stages.append(_model_stage(classifier.model, defence, x))
    x = stages[-1].output
    for step in classifier.postprocessing_defences or []:
        stages.append(_Stage(_name_of(step), partial(postprocess, step), [step], x))
        x = stages[-1].output
    return stages


def _model_stage(model: DefendedModel, defence: ModelDefence | None, x: Tensor) -> _Stage:
    alone = DefendedModel(model.plain, [] if defence is None else [defence], nb_classes=model.nb_classes, device=_CPU)
    alone.pairs_single_score = model.pairs_single_score
    name = f"The model {type(model.plain).__name__}" if defence is None else type(defence).__name__
    return _Stage(name, alone.forward, [alone], x)


def _preprocessed(step: Any, x: Tensor) -> Tensor:
    return preprocess([step], x, None, fit=False)[0]


def _layers_of(part: Any) -> list[Any]:
    """A model or a processor, and what it wraps."""
    return [part, *_layers_of(part.inner)] if isinstance(part, OnProbabilities) else [part]


def _name_of(step: Any) -> str:
    return _name_of(step.inner) if isinstance(step, _WRAPPERS) else type(step).__name__


def _streams_of(part: object) -> Sequence[RandomStream | LastingStream]:
    if isinstance(part, DefendedModel):
        return part.streams
    return [value for value in vars(part).values() if isinstance(value, RandomStream)]


def _networks_of(part: object) -> list[nn.Module]:
    if dropper := getattr(part, "dropper", None):
        return [dropper.model.traced_module()]
    return [part.traced_module()] if isinstance(part, DefendedModel) else modules_in(part)


@torch.no_grad()
def _check_draws(stage: _Stage) -> None:
    x = stage.example
    copies = x[[0, 0]]
    answers = [stage(copies.clone()) for _ in range(_NB_TRIALS)]

    def with_the_same_draws() -> Tensor:
        with torch.random.fork_rng(devices=[]):
            return stage(copies.clone())

    with watching_draws(stage) as watch:
        repeats = torch.equal(with_the_same_draws(), with_the_same_draws())
    if watch.drew or not repeats:
        raise ExportError(
            f"{stage.name} draws from NumPy, from Python or from a generator or a counter of its own, so one draw "
            f"would be frozen into the graph. {_CURE}, or draw with torch as an `InputDefence` does."
        )
    if stage.runs_in_numpy:
        raise ExportError(f"{stage.name} runs in NumPy, which a graph cannot hold. {_CURE}.")
    if all(_alike(*answer) for answer in answers) and not all(_alike(answers[0], answer) for answer in answers):
        # Two images may also get the same draw by chance, where there are few different ones.
        more = [stage(x[[0] * 8].clone()) for _ in range(_NB_TRIALS)]
        if all(_alike(answer[0], row) for answer in more for row in answer):
            raise ExportError(f"{stage.name} makes one draw for a whole batch. Make one for each image.")


def _alike(first: Tensor, second: Tensor) -> bool:
    return relative_gap(first, second) <= SAME_DRAW


def _program(stage: _Stage) -> ExportedProgram:
    with torch.no_grad(), _quietly():
        program = torch.export.export(stage, (stage.example.clone(),), dynamic_shapes=({0: Dim.DYNAMIC},), strict=False)
    # They hold paths of this machine.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def _pt2_file(stage: _Stage, metadata: dict[str, str]) -> bytes:
    program = _program(stage)
    follow_the_input(program)
    file = io.BytesIO()
    torch.export.save(program, file, extra_files=metadata)
    return file.getvalue()


def _onnx_file(stage: _Stage, metadata: dict[str, str]) -> bytes:
    program = _program(stage)
    with _quietly():
        names = {"input_names": ["pixels"], "output_names": ["scores"]}
        converted = torch.onnx.export(program, dynamic_shapes=({0: "batch"},), verbose=False, **names)  # type: ignore[arg-type]
    assert converted is not None
    model = converted.model_proto
    for node in model.graph.node:
        node.ClearField("metadata_props")
    draws = random_nodes(model)
    for node in draws:
        pop_attribute(node, "seed")
    if len(draws) < _nb_draws(program):
        raise ExportError(f"The conversion to ONNX froze or merged some draws. {_CURE}, or export a .pt2 file.")
    import_extra("onnx", "onnx").helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _nb_draws(program: ExportedProgram) -> int:
    """Dropout and attention are marked as random too, but draw nothing in eval mode."""
    names = [getattr(node.target, "__name__", "") for node in program.graph.nodes if node.users]
    return sum(name.startswith(("rand", "normal", "uniform", "bernoulli", "multinomial")) for name in names)


def _fails(convert: Callable[[_Stage], bytes], stage: _Stage) -> bool:
    try:
        convert(stage)
    except Exception:
        return True
    return False


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters print whole graphs, and warn of their own insides."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
