"""Adapters on a device: each one's rows are gathered, multiplied, and added back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.backends.adapters import AdaptedRows, Adapter
from treadle.backends.torch.devices import upload
from treadle.graph import Rows
from treadle.graph.sites import Site
from treadle.lora import WeightUpdate


class DeviceUpdate(NamedTuple):
    """A `WeightUpdate` on a device."""

    down: Tensor
    up: Tensor | None
    scale: float
    bias: Tensor | None

    @staticmethod
    def of(update: WeightUpdate, device: torch.device, dtype: torch.dtype) -> "DeviceUpdate":
        def send(values: Any) -> Any:
            return None if values is None else torch.tensor(values).to(device, dtype)

        return DeviceUpdate(send(update.down), send(update.up), update.scale, send(update.bias))

    def apply(self, hidden: Tensor, result: Tensor, rows: Tensor) -> None:
        """Updates some rows of a result, given their products with `down`."""
        if self.up is not None:
            result.index_add_(0, rows, (hidden @ self.up.T).to(result.dtype), alpha=self.scale)
        else:
            result[rows] = (hidden if self.bias is None else hidden + self.bias).to(result.dtype)


class StepAdapter(NamedTuple):
    """One of a step's adapters, and the rows that use it."""

    weights: Mapping[Site, DeviceUpdate]
    rows: Mapping[Rows, Tensor]


def step_adapters(
    adapters: Mapping[Adapter, AdaptedRows], device: torch.device
) -> list[StepAdapter]:
    """Sends the rows of each adapter to the device, in one copy."""
    runs = [run for rows in adapters.values() for run in rows]
    sent = upload(np.array([row for run in runs for row in run], np.int64), device)
    parts = iter(sent.split_with_sizes([len(run) for run in runs]))
    return [
        StepAdapter(each.weights, {Rows.TOKENS: next(parts), Rows.LOGITS: next(parts)})
        for each in adapters
    ]


def has_updates(adapters: Sequence[StepAdapter], sites: Iterable[Site]) -> bool:
    return any(site in adapter.weights for site in sites for adapter in adapters)


def adapt_products(
    adapters: Sequence[StepAdapter], results: Iterable[tuple[Site, Tensor]], x: Tensor, kind: Rows
) -> None:
    """Updates the products of `x` in place."""
    for site, result in results:
        for weights, rows in adapters:
            if (update := weights.get(site)) and len(own := rows[kind]):
                update.apply(x[own].to(update.down.dtype) @ update.down.T, result, own)


def adapt_lookup(adapters: Sequence[StepAdapter], site: Site, tokens: Tensor, x: Tensor) -> None:
    """Updates the embeddings of tokens in place."""
    for weights, rows in adapters:
        if update := weights.get(site):
            own = rows[Rows.TOKENS]
            update.apply(update.down[:, tokens[own]].T, x, own)
