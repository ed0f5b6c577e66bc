"""Private random streams, which no attack's reseeding of the global generators can replay."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from art_vit.checks import check_seed


def derive_seed(seed: int | None, *roles: object) -> int:
    """A 63-bit seed for one role. Other roles give unrelated streams; no seed gives fresh entropy."""
    if seed is None:
        return secrets.randbits(63)
    check_seed(seed)
    digest = hashlib.sha256("/".join(map(str, (seed, *roles))).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


class _Scope:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.stand_ins: dict[RandomStream, RandomStream] = {}

    def stand_in(self, stream: "RandomStream") -> "RandomStream":
        if stream not in self.stand_ins:
            self.stand_ins[stream] = RandomStream(self.seed, len(self.stand_ins))
        return self.stand_ins[stream]


_scope: ContextVar[_Scope | None] = ContextVar("art_vit_seed_scope", default=None)


class RandomStream:
    """The draws of one defence or ensemble, with a generator for each device."""

    def __init__(self, seed: int | None, *roles: object) -> None:
        self._seed = None if seed is None else derive_seed(seed, *roles)
        self._generators: dict[torch.device, torch.Generator] = {}

    def generator(self, device: torch.device) -> torch.Generator:
        scope = _scope.get()
        stream = self if scope is None else scope.stand_in(self)
        if device not in stream._generators:
            stream._generators[device] = torch.Generator(device).manual_seed(derive_seed(stream._seed, device))
        return stream._generators[device]

    def __getstate__(self) -> dict[str, Any]:
        # Copies of an unseeded stream, such as those sent to workers, must not repeat one another.
        return {"_seed": self._seed, "_generators": {} if self._seed is None else self._generators}


@contextmanager
def seeded(seed: int | None, *roles: object, private: bool = True) -> Iterator[None]:
    """Make all that is drawn inside the block follow from `seed` and `roles`, then put every generator back.

    This covers the private streams and the global NumPy and torch generators, which stock attacks and users' own
    random models read. With no seed, the private streams run on and the global generators take fresh entropy.
    An attack passes `private=False`: its seed must not fix the defences' draws.
    """
    scope_seed = derive_seed(seed, *roles)
    numpy_state = np.random.get_state()
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    token = _scope.set(_scope.get() if seed is None or not private else _Scope(scope_seed))
    try:
        with torch.random.fork_rng(devices=devices):
            np.random.seed(derive_seed(scope_seed, "numpy") % 2**32)
            torch.default_generator.manual_seed(derive_seed(scope_seed, "torch"))
            for index in devices:
                torch.cuda.default_generators[index].manual_seed(derive_seed(scope_seed, "cuda", index))
            yield
    finally:
        _scope.reset(token)
        np.random.set_state(numpy_state)
