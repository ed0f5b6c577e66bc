"""Studies: users' models and data in, per-image results out. `docs/studies.md` describes them."""

from art_vit.studies.estimates import dry_run
from art_vit.studies.results import Run, load_run
from art_vit.studies.runner import run_study
from art_vit.studies.study_file import load_study

__all__ = ["Run", "dry_run", "load_run", "load_study", "run_study"]
