"""The passes that a train rank has made for a step whose batch is still being sampled.

Gradients add up, so a finished group can go through the model at once. That takes a guess: that the step will train
its episodes in the first update, with the advantages that the group alone gives. The whole batch is planned as if
nothing had been done, and the gradient is kept only if the plan bears out the guess.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch

from baton.actors.train.backends.interface import Backend
from baton.actors.train.credit import Estimates
from baton.actors.train.objective import Objective
from baton.actors.train.parallel.collectives import all_reduce
from baton.actors.train.plan import StepPlan


@dataclass
class Piece:
    """Episodes that went through the model together. A key stands for an episode's tokens and its loss."""

    weights: dict[Hashable, float]  # that the normaliser gave each of them, on whichever rank it is
    own: list[Hashable]  # this rank's, in the order of its per-token arrays
    estimates: Estimates
    objective: Objective


class HeadStart:
    """One step's pieces. Their gradient is in the backend, and lacks only the normaliser's common factor."""

    def __init__(self, backend: Backend, step: int) -> None:
        self.step = step
        self.pieces: list[Piece] = []
        self.kept = 0  # episodes whose gradient the update has taken over
        self._backend = backend
        self._scale = 1.0
        self._is_spoilt = False

    def keys(self) -> set[Hashable]:
        return {key for piece in self.pieces for key in piece.weights}

    def is_whole(self) -> bool:
        """Running out of memory drops the gradient, on all ranks. Passes made after that do not bring it back."""
        self._is_spoilt |= bool(self.pieces) and not self._backend.has_gradient()
        return not self._is_spoilt

    def can_take(self, plan: StepPlan, keys: Sequence[Hashable]) -> bool:
        """A piece must have weights that can be scaled, and no episode that is already in the gradient."""
        new = [keys[i] for i in plan.minibatches[0]]
        weights = plan.weights[plan.minibatches[0]]
        is_new = len(set(new) - self.keys()) == len(new)
        return is_new and bool(np.isfinite(weights).all() and weights.all()) and self.is_whole()

    def place(self, plan: StepPlan, keys: Sequence[Hashable]) -> tuple[set[int], list[list[int]]] | None:
        """Where its episodes are in the whole batch: all of them, and this rank's for each piece.

        None if the first update does not have them all, or gives them weights in other proportions.
        """
        if not (self.pieces and plan.has_gradient):
            return None
        first_update = {keys[i]: i for i in plan.minibatches[0]}
        if not self.keys() <= first_update.keys():
            return None
        ratios = [plan.weights[first_update[key]] / w for piece in self.pieces for key, w in piece.weights.items()]
        if not np.allclose(ratios, ratios[0], rtol=1e-9, atol=0):
            return None
        self._scale = float(ratios[0])
        own = [[first_update[key] for key in piece.own] for piece in self.pieces]
        return {first_update[key] for key in self.keys()}, own

    def fill_in(self, estimates: Estimates) -> None:
        """The pieces' tokens come first in the whole batch's arrays."""
        for name in (field.name for field in fields(Estimates)):
            if self.pieces and (whole := getattr(estimates, name)) is not None:
                known = torch.cat([getattr(piece.estimates, name) for piece in self.pieces])
                whole[: len(known)] = known

    def hand_over(self, objective: Objective) -> bool:
        """Collective. Makes the gradient the start of the first update's if it is still right, and else drops it."""
        earlier = [piece.objective for piece in self.pieces]
        if not earlier:
            return False
        is_right = self.is_whole() and objective.has_the_inputs_of(earlier)
        self._is_spoilt = True  # a second try at the update starts from nothing
        self.kept = 0
        if all_reduce(torch.tensor(int(not is_right), device=self._backend.device), "MAX"):
            self._backend.drop_gradient()
            return False
        self._backend.scale_gradient(self._scale)
        objective.carry_on_from(earlier, self._scale)
        self.kept = len(self.keys())
        return True
