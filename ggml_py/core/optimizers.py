"""Training with ggml's optimiser steps."""

from collections.abc import Sequence

import numpy as np

from ggml_py.core.backend import Backend
from ggml_py.core.context import Context, Tensor
from ggml_py.core.enums import Op, Type
from ggml_py.core.scheduler import Scheduler
from ggml_py.errors import InvalidArgument, InvalidState


class Optimizer:
    """Lowers a scalar loss by changing parameters in place. Settings may be changed between steps."""

    learning_rate: float
    weight_decay: float

    def __init__(self, loss: Tensor, parameters: Sequence[Tensor], backend: Backend) -> None:
        self.steps = 0
        self._loss = loss
        self._state, self._context = Context(), Context()
        self.gradients = self._context.gradients(loss, parameters)
        """Readable after a step."""
        self._settings = self._state.new_tensor(Type.F32, len(self._checked_settings()))
        for parameter in parameters:
            parameter.set_param()
        updates = [self._update(*pair) for pair in dict(zip(parameters, self.gradients)).items()]
        # No parameter changes until every gradient is known.
        self._graph = self._context.graph(loss, *self.gradients, *updates)
        self._scheduler = Scheduler(backend, Backend("cpu")) if backend.device.is_gpu else Scheduler(backend)
        backend.alloc(self._state)
        for leaf in (node.tensor for node in self._graph.nodes if node.op == Op.NONE and node.base is None):
            if not leaf.is_allocated and leaf.handle not in leaf.owner.initial_values:
                raise InvalidState(f"{leaf!r} has no memory; call Backend.alloc(context) first")
        self._scheduler.alloc(self._graph)

    def _update(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        raise NotImplementedError

    def _current_settings(self) -> list[float]:
        """In the order that ggml's step reads them."""
        raise NotImplementedError

    def _checked_settings(self) -> list[float]:
        if not (self.learning_rate > 0 and 0 <= self.weight_decay <= 1):
            raise InvalidArgument("the learning rate must be positive, and the weight decay from 0 to 1")
        return self._current_settings()

    def step(self) -> float:
        """Update the parameters once, and return the loss before the update."""
        self._settings.set(self._checked_settings())
        self._scheduler.compute(self._graph)
        self.steps += 1
        return float(self._loss.numpy()[0])


class SGD(Optimizer):
    def __init__(
        self,
        loss: Tensor,
        parameters: Sequence[Tensor],
        backend: Backend,
        *,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.0,
    ) -> None:
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        super().__init__(loss, parameters, backend)

    def _update(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        return self._context.opt_step_sgd(parameter, gradient, self._settings)

    def _current_settings(self) -> list[float]:
        return [self.learning_rate, self.weight_decay]


class AdamW(Optimizer):
    def __init__(
        self,
        loss: Tensor,
        parameters: Sequence[Tensor],
        backend: Backend,
        *,
        learning_rate: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        self.learning_rate, self.betas, self.eps, self.weight_decay = learning_rate, betas, eps, weight_decay
        super().__init__(loss, parameters, backend)

    def _update(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        mean, square = self._state.dup_tensor(parameter), self._state.dup_tensor(parameter)
        return self._context.opt_step_adamw(parameter, gradient, mean, square, self._settings)

    def _current_settings(self) -> list[float]:
        if not all(0 <= beta < 1 for beta in self.betas) or not self.eps >= 0:
            raise InvalidArgument("each beta must be at least 0 and below 1, and eps must not be negative")
        corrections = 1 / (1 - np.power(self.betas, self.steps + 1))
        return [self.learning_rate, *self.betas, self.eps, self.weight_decay, *corrections]
