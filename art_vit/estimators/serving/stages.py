"""The classes that a pickle of `to_module()` without a version names. `module.py` migrates it."""

from torch import nn


class Normalisation(nn.Module):
    """Holds `mean` and `std`."""


class Processing(nn.Module):
    """Holds one preprocessor or postprocessor as `defence`."""


class Network(nn.Module):
    """Holds `model`, its `defences` and `nb_classes`."""


class TwoLogits(nn.Module):
    """Pairs a single score."""


class Logarithm(nn.Module):
    """Turns a member's probabilities into logits, which an ensemble does itself."""
