"""From a served model to a graph that makes its own draws, or to the name of the stage that prevents it."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from art_vit.checks import import_extra
from art_vit.estimators.onnx.graph import pop_attribute, random_nodes
from art_vit.estimators.repeatability import watching_draws
from art_vit.estimators.serving.checking import ExportError
from art_vit.estimators.serving.module import ServedModel
from art_vit.estimators.serving.stages import Network, Processing, Stage

_CPU = torch.device("cpu")
_NB_TRIALS = 4
_MOST_ONNX_BYTES = 2**31 - 2**24  # a protocol buffer's limit, less room for the graph
_CURE = "Serve the module from `to_module()` in PyTorch instead"
Convert = Callable[[nn.Module, Tensor], Any]


class _GraphsOwnDraws(TorchFunctionMode):
    """A graph cannot hold our private generators, so their draws become the runtime's. Others are left alone."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        stages = [stage for stage in module.modules() if isinstance(stage, Stage)]
        self._private = [stream.generator(_CPU) for stage in stages for stream in stage.streams]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if any(kwargs.get("generator") is generator for generator in self._private):
            del kwargs["generator"]
        return func(*args, **kwargs)


class _Traceable(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.served = module
        self.training = False
        self._draws = _GraphsOwnDraws(module)

    def forward(self, pixels: Tensor) -> Tensor:
        with self._draws:
            return self.served(pixels)


def write_graph(module: ServedModel, images: Tensor, path: Path, metadata: dict[str, str]) -> None:
    """`module` must be on the CPU, and is used up."""
    is_onnx = path.suffix == ".onnx"
    if is_onnx and sum(weight.nbytes for weight in module.state_dict().values()) > _MOST_ONNX_BYTES:
        raise ExportError("The weights are larger than the 2 GB that one ONNX file holds. Export a .pt2 file.")
    convert: Convert = _onnx_model if is_onnx else _program
    stages = _stages_alone(module, images)
    for stage, x in stages:
        _check_draws(stage, x)
    try:
        graph = convert(module, images)
    except ExportError:
        raise
    except Exception as error:  # The tracer and the converter share no narrower base.
        name = next((stage.name for stage, x in stages if _fails(convert, stage, x)), "This model")
        raise ExportError(f"{name} cannot be written as {path.suffix}. {_CURE}. {_root_cause(error)}") from error
    if is_onnx:
        import_extra("onnx", "onnx").helper.set_model_props(graph, metadata)
        path.write_bytes(graph.SerializeToString())
    else:
        # Through Python, so that a full disk is an OSError.
        with path.open("wb") as file:
            torch.export.save(graph, file, extra_files=metadata)


@torch.no_grad()
def _stages_alone(module: ServedModel, images: Tensor) -> list[tuple[Stage, Tensor]]:
    """Each model and each defence by itself, with an input that it got."""
    inputs: dict[nn.Module, Tensor] = {}
    with contextlib.ExitStack() as hooks:
        for stage in module.modules():
            if isinstance(stage, Processing | Network):
                hooks.enter_context(stage.register_forward_pre_hook(lambda s, x: inputs.update({s: x[0].clone()})))
        module(images.clone())
    stages: list[tuple[Stage, Tensor]] = []
    for stage, x in inputs.items():
        if isinstance(stage, Network):
            choices = [[], *([defence] for defence in stage.defences)]
            stages += [(Network(stage.model, chosen, stage.nb_classes).eval(), x) for chosen in choices]
        elif isinstance(stage, Processing):
            stages.append((stage, x))
    return stages


@torch.no_grad()
def _check_draws(stage: Stage, x: Tensor) -> None:
    traceable = _Traceable(stage)
    copies = x[[0, 0]]
    answers = [traceable(copies.clone()) for _ in range(_NB_TRIALS)]

    def with_the_same_draws() -> Tensor:
        with torch.random.fork_rng(devices=[]):
            return traceable(copies.clone())

    with watching_draws(undo=False) as watch:
        repeats = torch.equal(with_the_same_draws(), with_the_same_draws())
    if watch.drew or not repeats:
        raise ExportError(
            f"{stage.name} draws from NumPy, from Python or from a generator or a counter of its own, so one draw "
            f"would be frozen into the graph. {_CURE}, or draw with torch as an `InputDefence` does."
        )
    if isinstance(stage, Processing) and stage.runs_in_numpy:
        raise ExportError(f"{stage.name} runs in NumPy, which a graph cannot hold. {_CURE}.")
    if all(_alike(*answer) for answer in answers) and not all(_alike(answers[0], answer) for answer in answers):
        # Two images may also get the same draw by chance, where there are few different ones.
        more = [traceable(x[[0] * 8].clone()) for _ in range(_NB_TRIALS)]
        if all(_alike(answer[0], row) for answer in more for row in answer):
            raise ExportError(f"{stage.name} makes one draw for a whole batch. Make one for each image.")


def _alike(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=1e-5 * float(first.abs().max()))


def _program(module: nn.Module, images: Tensor) -> ExportedProgram:
    for stage in list(module.modules()):
        if isinstance(stage, Network) and stage.defences:
            stage.expose_twin(_CPU)
    traceable = _Traceable(module)
    with torch.no_grad(), _quietly():
        traceable(images.clone())  # The first pass proves the defences' sites, with hooks that must not be traced.
        program = torch.export.export(traceable, (images.clone(),), dynamic_shapes=({0: Dim.DYNAMIC},), strict=False)
    # They hold paths of this machine.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def _onnx_model(module: nn.Module, images: Tensor) -> Any:
    program = _program(module, images)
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
    return model


def _nb_draws(program: ExportedProgram) -> int:
    """Dropout and attention are marked as random too, but draw nothing in eval mode."""
    names = [getattr(node.target, "__name__", "") for node in program.graph.nodes if node.users]
    return sum(name.startswith(("rand", "normal", "uniform", "bernoulli", "multinomial")) for name in names)


def _fails(convert: Convert, stage: Stage, x: Tensor) -> bool:
    try:
        convert(stage, x)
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
