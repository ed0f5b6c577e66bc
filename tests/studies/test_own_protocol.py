from art_vit.evaluation.intervals import share
from art_vit.reports import write_report
from art_vit.studies import dry_run, run_study
from art_vit.studies.protocols import PROTOCOLS
from art_vit.studies.protocols.base import Protocol
from art_vit.studies.records import Cell, Outcome


def test_a_protocol_needs_only_its_own_class(study, tmp_path):
    class Brightness(Protocol):
        kind = "brightness"

        def plan(self, planner):
            yield Cell(self.kind, "vit", {"target": planner.target("vit"), "draws": 1})

        def compute(self, work, shard):
            return Outcome({"mean": shard.x.mean((1, 2, 3))})

        def read(self, stored):
            return stored.columns["mean"]

        def figures(self, value):
            return {"Brighter than a tenth": share(value > 0.1)}

    try:
        study |= {"attacks": "FGSM", "defences": []}
        assert "vit, brightness" in dry_run(study)
        page = write_report(run_study(study, tmp_path)).read_text(encoding="utf-8")
    finally:
        del PROTOCOLS["brightness"]
    assert "<td>Brighter than a tenth</td><td>100.0%" in page
