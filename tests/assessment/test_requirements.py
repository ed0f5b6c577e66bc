import numpy as np
import pytest
from scipy import stats

from art_vit.evaluation.intervals import share
from art_vit.evaluation.requirements import Check, Requirement


def status(total, count, least, is_final=True):
    values = np.full(count, total / count)
    return Check(Requirement("labels", least), share(values, is_final=is_final)).status


@pytest.mark.parametrize("least", [0.05, 0.5, 0.9])
def test_a_model_just_below_a_requirement_passes_at_most_5_percent_of_the_time(least):
    """Exactly, by following every path of 96 images, with a look after each four."""
    chances, passed = np.ones(1), 0.0
    for count in range(4, 97, 4):
        chances = np.convolve(chances, stats.binom.pmf(range(5), 4, least - 1e-6))
        # Only the highest totals can pass.
        for total in range(count, -1, -1):
            if status(total, count, least, is_final=count == 96) != "met":
                break
            passed, chances[total] = passed + chances[total], 0
    assert 0.002 < passed < 0.03


def test_the_final_interval_is_clopper_and_pearsons():
    found, exact = share(np.arange(50) < 37), stats.binomtest(37, 50).proportion_ci(0.96)
    assert (found.value, found.low, found.high) == pytest.approx((0.74, exact.low, exact.high))


def test_too_few_images_is_told_from_failed_with_the_number_that_would_tell():
    assert [status(total, 100, 0.5) for total in (30, 45, 55, 70)] == ["failed", *["too_few_images"] * 2, "met"]
    check = Check(Requirement.parse("labels>=50%"), share(np.arange(100) < 55))
    needed = check.images_needed
    assert (status(0.55 * (needed - 1), needed - 1, 0.5), status(0.55 * needed, needed, 0.5)) == (
        "too_few_images",
        "met",
    )
    assert f"about {needed} images would show that the requirement is met" in str(check)
    assert Check(check.requirement, share(np.arange(100) < 50)).images_needed is None


@pytest.mark.parametrize("text", ["white_box>=7.5%", " White-Box ≥ 7.5 % ", "white box>=0.075", "white_box >= .075"])
def test_spellings(text):
    assert str(Requirement.parse(text)) == "white_box>=7.5%"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("labels", "in quotes for the shell"),
        ("labels<=50%", "Write a requirement as"),
        ("labels>=nan", "Write a requirement as"),
        ("labels>=50", "write 50%"),
        ("labels>=100%", "No number of images"),
        ("lables>=5%", "Did you mean 'labels'"),
    ],
)
def test_bad_requirements_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        Requirement.parse(text)
