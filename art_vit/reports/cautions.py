"""Why a run's figures may not mean what they seem to."""

from collections import defaultdict
from collections.abc import Iterator

from art_vit.evaluation.cautions import of_accuracy, of_classes, of_void
from art_vit.plurals import counted
from art_vit.studies import Run
from art_vit.studies.figures import figure_of_clean_images, masking_reasons_of
from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.protocols.attack_work import is_unaware
from art_vit.studies.records import NO_DEFENCE
from art_vit.studies.results import CellResult

_NAMED_CELLS = 3


def cautions(run: Run) -> list[str]:
    """Each distinct warning once, with the cells that it concerns."""
    cells: dict[str, list[str]] = defaultdict(list)
    for result in sorted(run.results, key=lambda result: result.failure is None):
        for text in dict.fromkeys(_of_cell(run, result)):
            cells[text].append(str(result.cell))
    return [*_of_run(run), *(f"{text} (This concerns {_some(names)}.)" for text, names in cells.items())]


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED_CELLS
    return "; ".join(names[:_NAMED_CELLS]) + (f"; and {more} more" if more > 0 else "")


def _of_run(run: Run) -> Iterator[str]:
    manifest = run.manifest
    if unfinished := sum(not result.is_complete for result in run.results):
        yield (
            f"This run is partial: {unfinished} of its {counted(len(run.results), 'measurement')} did not finish. Run "
            "the study again, into the same folder, to complete it."
        )
    found = len(manifest["image_sets"]["attacked"]["indices"])
    wanted = manifest["study"]["data"]["images"]
    if found < wanted:
        yield (
            f"The study asks for {wanted:,} images to attack, but only {found:,} qualified, so the intervals are wider."
        )
    attacked, everyone = (set(manifest["image_sets"][name]["labels"]) for name in ("attacked", "clean"))
    if len(attacked) < min(found, len(everyone)) / 2 or len(attacked) == 1 < min(found, len(everyone)):
        yield (
            f"The attacked images cover only {len(attacked)} of the data's {len(everyone)} classes, so the figures may "
            "not hold for the others."
        )
    yield from manifest["notes"]
    shards = [facts for result in run.results for facts in result.facts]
    if len({str(facts["versions"]) for facts in shards}) > 1:
        yield (
            "Parts of this run were computed with different versions of the libraries. Each Parquet file in the run's "
            "`cells` folder records its versions."
        )
    audited = {(result.cell.model, result.cell.defence) for result in [*run.select("audit"), *run.select("worst_case")]}
    defended = [result for result in run.select("attack") if result.cell.defence != NO_DEFENCE]
    unaudited = [result for result in defended if (result.cell.model, result.cell.defence) not in audited]
    if any(result.cell.threat == "queries" for result in unaudited):
        yield (
            "These figures hold only against the attacks that were run. An attacker who adapts to a defence may fool "
            'the model far more often. Before you rely on a defence, add "audit" to the study\'s attacks.'
        )


def _of_cell(run: Run, result: CellResult) -> Iterator[str]:
    cell = result.cell
    if result.failure:
        yield (
            f"A measurement failed with {result.failure[:500].rstrip('.')}. The traceback is in a file failure.txt, "
            "under the run's `cells` folder."
        )
    if not result.facts:
        return
    yield from (text for facts in result.facts for text in facts["warnings"])
    yield from of_void(PROTOCOLS[cell.kind].void_reasons(result.value))
    yield from getattr(result.value, "warnings", [])
    yield from masking_reasons_of(run, cell)
    if result.example_path.is_file() and result.example is None:
        yield (
            f"{result.example_path.relative_to(run.folder).as_posix()} is damaged, so its picture is left out. No "
            "figure depends on it. To get the picture back, delete this file and the Parquet file of the same name, "
            "and run the study again."
        )
    if result.is_outdated:
        yield (
            "This figure is outdated and may be too high, because the code that computed it has been corrected since. "
            "Run the study again, into the same folder, to compute it anew."
        )
    if cell.kind == "clean":
        cure = {} if cell.defence == NO_DEFENCE else {"cure": "The defence is too strong, so lower its strength."}
        yield from of_accuracy(result.value, result.nb_classes, **cure)
        yield from of_classes(figure_of_clean_images(run, result)) if "label" in result.columns else []
    if (fitted := min(facts["batch_size"] for facts in result.facts)) < run.manifest["study"]["batch_size"]:
        yield (
            f"The GPU ran out of memory, so the batch was cut to {fitted}. The random draws depend on the batch size, "
            "so a run with another one may give slightly different figures."
        )
    if cell.threat == "gradients" and is_unaware(result):
        yield (
            "The model is random, but the attack takes each gradient from a single pass, so robust accuracy may be too "
            "high. Set the attack's `nb_gradients` to average several passes, or run an audit."
        )


def void_cells(run: Run) -> dict[str, list[str]]:
    """The cells of which some figure is void, with the reasons."""
    found = {str(r.cell): PROTOCOLS[r.cell.kind].void_reasons(r.value) for r in run.results if r.facts}
    return {cell: list(dict.fromkeys(reasons)) for cell, reasons in found.items() if reasons}
