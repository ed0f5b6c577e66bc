"""What an attack's cell stores about its work, and what a report reads from that."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from art_vit.opening.plug_ins import PlugInStamp
from art_vit.studies.records import Cell, Stored, Work
from art_vit.threats import THREAT_MODELS


class SubstituteWork(TypedDict):
    model: str
    source: str
    split: str


class AttackWork(Work):
    attack: str
    options: dict[str, Any]
    nb_gradients: NotRequired[int]
    bpda: NotRequired[str]
    substitute: NotRequired[SubstituteWork]
    surrogates: NotRequired[list[str]]
    target_class: NotRequired[int]
    plug_in: NotRequired[PlugInStamp]


def query_budget(cell: Cell[Any]) -> int | None:
    return cell.work.get("options", cell.work).get("max_queries")


def is_untargeted(cell: Cell[Any]) -> bool:
    """Whether it is an attack or an audit that aims at any wrong answer."""
    is_targeted = "target_class" in cell.work or cell.work.get("options", {}).get("targeted")
    return cell.kind in ("attack", "audit", "worst_case") and not is_targeted


def threat_of(cell: Cell[Any], needs: Sequence[str]) -> str:
    """The threat model whose access the attack needs. `needs` is that of its declaration, or names the threat model."""
    if len(needs) == 1 and needs[0] in THREAT_MODELS:
        return needs[0]
    if "surrogates" in cell.work:
        return "surrogate"
    return "white_box" if cell.threat == "gradients" else cell.threat


def attack_method(stored: Stored[AttackWork]) -> dict[str, str]:
    """How the cell was attacked, for a report's section on the method."""
    cell = stored.cell
    work = stored.cell.work
    facts = stored.facts[0]
    given = work["options"] | {key: value for key, value in work.items() if key in ("nb_gradients", "target_class")}
    settings = ", ".join(f"{key} = {value}" for key, value in given.items()) or "default settings"
    if "training_queries" in facts:
        settings += f"; {facts['training_queries']:,} queries to train"
    if "plug_in" in work:
        settings += f"; code SHA-256 {work['plug_in']['code'][:12]}"
    method = {f"Attack {cell.attack}": f"{work['attack']}, {settings}"}
    if "bpda" in work:
        method[f"Backward pass of {cell.attack} on {cell.model}"] = work["bpda"]
    elif facts.get("uses_bpda"):
        method[f"Backward pass through {cell.defence}"] = "BPDA, since the defence has no gradient of its own"
    if "surrogates" in work:
        method[f"Surrogates of {cell.attack} on {cell.model}"] = ", ".join(work["surrogates"])
    return method


def needs_only_labels(stored: Stored[AttackWork]) -> bool:
    return stored.facts[0].get("needs") == ["labels"]


def is_unaware(stored: Stored[AttackWork]) -> bool:
    """Whether the model is random, and the attack makes no allowance for that."""
    work = stored.cell.work
    facts = stored.facts[0]
    # The first release noted nothing, and had no aware attack but those that averaged gradients.
    draws = [work.get("nb_gradients", 1), *(work["options"].get(key, 1) for key in ("nb_draws", "eot_iter"))]
    averaged = max(draws) > 1 or work["options"].get("version") == "rand"
    return any(each.get("is_random", False) for each in stored.facts) and not facts.get("is_aware", averaged)
