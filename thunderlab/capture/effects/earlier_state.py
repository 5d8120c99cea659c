"""Copies of the tensors and generators that a call changes, kept only for `transforms` and `check`.

Capture gives eager's result. Those options need the program's own on the first call too, so it has
to run from the state in which the call began.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from thunderlab.util.replay import Transfer
from thunderlab.util.rng import GeneratorStates, restore_generators, states_of


class EarlierState:
    def __init__(self) -> None:
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._generators: GeneratorStates = []
        self.received: list[Transfer] = []  # From other ranks, who take part only once.

    def keep_tensor(self, tensor: torch.Tensor) -> None:
        self._tensors.append((tensor.data, tensor.data.clone()))

    def keep_generators(self, generators: Iterable[torch.Generator]) -> None:
        known = [each for each, _ in self._generators]
        self._generators += states_of(g for g in generators if all(g is not k for k in known))

    def exchange(self) -> None:
        """Put the kept state in place, and keep the present one instead."""
        present = [(tensor, tensor.clone()) for tensor, _ in self._tensors]
        for tensor, kept in reversed(self._tensors):  # Where two overlap, the first is the older.
            with torch.inference_mode(tensor.is_inference()):
                tensor.copy_(kept)
        states = states_of(each for each, _ in self._generators)
        restore_generators(self._generators)
        self._tensors, self._generators = present, states
