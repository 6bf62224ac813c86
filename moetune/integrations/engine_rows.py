"""`MOETUNE_PLUGIN=tables`: the rows for an engine's own Triton kernel, from MOETUNE_SOURCE."""

import logging
from typing import NamedTuple

import torch

from moetune import spec
from moetune.errors import InputError, MoetuneError
from moetune.kernels import checks
from moetune.runtime.sources import FixedSource, Source, open_source, printable
from moetune.spec import Config, Device, Key, Shape, settings
from moetune.table import Table
from moetune.table.answers import under_any_routing
from moetune.table.query import Query
from moetune.targets import get_target


class EngineLayer(NamedTuple):
    """One rank's layer in moetune's words. Unlike a Shape, it is cheap to build at each call."""

    experts: int
    top_k: int
    hidden: int
    ffn: int
    dtype: str  # the checkpoint's format: "fp8_block" even if the engine has split its blocks
    activation: str = "silu"
    ep_size: int = 1

    def shape(self) -> Shape:
        top_k, ep_size = spec.rank_share(self.experts, self.top_k, self.ep_size)
        sizes = self.experts, top_k, self.hidden, self.ffn
        return Shape(*sizes, self.dtype, self.activation).in_variant(ep_size)


class EngineRows:
    """One engine target's rows, for the GPU of this process.

    A batch size keeps its first answer until the engine restarts. A later row would make a request
    wait for the engine's compiler, and could not change a captured graph anyway.
    """

    def __init__(self, target: str) -> None:
        self.source_name = printable(settings.source())
        self._target = get_target(target)
        self._log = logging.getLogger(f"{target}.moetune")
        self._opened: tuple[Device, Source] | None = None
        # The row, and the key to report as a miss.
        self._memo: dict[tuple[EngineLayer, int], tuple[Config | None, Key | None]] = {}

    def why_untunable(self, layer: EngineLayer) -> str | None:
        """Why no row can ever be stored for this layer, if that is so."""
        try:
            self._target.check_shape(layer.shape())
        except InputError as error:
            return str(error)
        return None

    def row_for(self, layer: EngineLayer, tokens: int) -> Config | None:
        """The config tuned for this layer at or near `tokens`; None leaves the engine's choice.

        The first call outside a graph capture reads the source. All others answer from memory.
        """
        if self._opened is None:
            if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
                return None
            self._opened = self._open()
        device, source = self._opened
        call = layer, tokens
        if call not in self._memo:
            self._memo[call] = self._look_up(source.table, device, layer, tokens)
        row, miss = self._memo[call]
        if miss is not None:
            source.report_miss(miss)
        return row

    def _open(self) -> tuple[Device, Source]:
        device = checks.current_device()
        try:
            return device, open_source(settings.source(), device, on_change=lambda: None)
        except MoetuneError as error:
            self._log.warning("moetune: %s; the engine keeps its own tables", error)
            return device, FixedSource(Table(), str(error))

    def _look_up(
        self, table: Table, device: Device, layer: EngineLayer, tokens: int
    ) -> tuple[Config | None, Key | None]:
        if not 0 < tokens <= spec.MAX_TOKENS or self.why_untunable(layer):
            return None, None
        shape = layer.shape()
        miss = Key.of(device.name, shape, tokens, self._target.name)
        query = Query.of(device.name, shape, tokens, self._target.name)
        answer = under_any_routing(table, query, None, device)
        # A row imported from an engine's file was not measured on this H and top-k.
        if answer.entry is None or answer.entry.key.hidden is None:
            return None, miss
        return answer.config, None if answer.match == "exact" and not answer.stale else miss
