"""A kind of change of your own, with its attack: the attacker may make each image lighter or darker as a whole."""

import numpy as np
from art.attacks import EvasionAttack
from art.estimators.estimator import BaseEstimator

from art_vit.attacks import Declaration
from art_vit.threats import Change


class Lighting(Change):
    def __init__(self, amount=0.2):
        self.amount = amount

    def describe(self):
        return f"add up to {self.amount:g} to all pixels of an image, or take as much away"

    def project(self, x, x_adv):
        # Pixels that were clipped have moved less than the others.
        change = (x_adv - x).reshape(len(x), -1)
        shifts = change[np.arange(len(x)), np.abs(change).argmax(1)].clip(-self.amount, self.amount)
        return np.clip(x + shifts.reshape(-1, 1, 1, 1), 0, 1)

    def attacks(self, threat_model, estimator, max_queries):
        return {"Sweep": Sweep(estimator, self.amount, max_queries)} if threat_model == "labels" else {}


class Sweep(EvasionAttack):
    """Tries shifts from darkest to lightest, and keeps the last one that gets a wrong answer."""

    attack_params = ["amount", "max_queries"]
    _estimator_requirements = (BaseEstimator,)
    declaration = Declaration(needs=("labels",), has_radius=False, has_budget=True)

    def __init__(self, estimator, amount=0.2, max_queries=20):
        super().__init__(estimator=estimator)
        self.amount = amount
        self.max_queries = max_queries

    def generate(self, x, y, **kwargs):
        x_adv = x.copy()
        for shift in np.linspace(-self.amount, self.amount, self.max_queries, dtype=np.float32):
            shifted = np.clip(x + shift, 0, 1)
            is_wrong = self.estimator.predict(shifted).argmax(1) != y.argmax(1)
            x_adv[is_wrong] = shifted[is_wrong]
        return x_adv
