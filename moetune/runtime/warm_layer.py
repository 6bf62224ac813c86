"""A layer whose kernels are compiled ahead, so that no forward pass waits for the compiler."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import cache

import torch

from moetune.kernels.call import LayerCall
from moetune.kernels.launcher import Launch
from moetune.kernels.plan import Batch, routes_in_up
from moetune.kernels.precompile import compile_launches, layer_launches, without_memory
from moetune.runtime.resolver import Resolution
from moetune.runtime.sources import log
from moetune.spec import Config
from moetune.targets.native.invariance import routes_class

_BACKGROUND_PROCESSES = 2  # the server needs the other cores
_PROBE_RATIO = 1.1

_Binaries = tuple[Config, Batch, int, bool]


def binaries_of(config: Config, routes: int, call: LayerCall) -> _Binaries:
    """Equal for calls of one form that launch the same binaries."""
    up_routes = routes_in_up(config, routes, call.w_up.shape[1], call.weights)
    return config, Batch.of(routes), routes_class(config, routes), up_routes


class WarmLayer:
    """Knows which configs are ready, and what to use while a new one is being compiled."""

    def __init__(self, top_k: int, gpu: int, on_compiled: Callable[[], None]) -> None:
        self._top_k, self._gpu, self._on_compiled = top_k, gpu, on_compiled
        # How the layer is called. Layers of one shape may differ in dtypes, a limit or a scale.
        self._forms: dict[str, LayerCall] = {}
        self._ready: set[_Binaries] = set()
        self._started: set[_Binaries] = set()  # in the background; a failed one stays here
        self._compiling = threading.Lock()
        self._warmed: dict[int, _Binaries] = {}  # by token count

    def needs(self, call: LayerCall, tokens: Iterable[int]) -> bool:
        """Whether such calls at these token counts have not been warmed up yet."""
        known = _form_of(call) in self._forms
        return not known or not all(map(self._warmed.__contains__, tokens))

    def add(self, call: LayerCall, configs: Mapping[int, Config]) -> list[Launch]:
        """Take on such calls with these token counts' configs. Gives what they would launch."""
        self._forms.setdefault(_form_of(call), without_memory(call))
        self._warmed |= {tokens: self._binaries(tokens, configs[tokens]) for tokens in configs}
        examples = {self._warmed[tokens]: tokens for tokens in sorted(self._warmed, reverse=True)}
        self._ready, self._started = set(examples), set()
        return [
            launch
            for (config, *_), tokens in examples.items()
            for launch in self._launches(tokens, config)
        ]

    def ready_config(self, tokens: int, wanted: Config) -> Config:
        """`wanted` if it is compiled. If not, a thread compiles it, and an older config serves."""
        binaries = self._binaries(tokens, wanted)
        # At a token count that was not warmed up there is nothing older.
        if binaries in self._ready or tokens not in self._warmed:
            return wanted
        if binaries not in self._started:
            self._started.add(binaries)
            threading.Thread(target=self._compile, args=(tokens, wanted), daemon=True).start()
        return self._warmed[tokens][0]

    def _binaries(self, tokens: int, config: Config) -> _Binaries:
        return binaries_of(config, tokens * self._top_k, next(iter(self._forms.values())))

    def _launches(self, tokens: int, config: Config) -> list[Launch]:
        forms = list(self._forms.values())
        return [launch for form in forms for launch in layer_launches(form, tokens, config)]

    def _compile(self, tokens: int, config: Config) -> None:
        device = next(iter(self._forms.values())).device
        try:
            with self._compiling, torch.cuda.device(self._gpu) if self._gpu >= 0 else nullcontext():
                compile_launches(self._launches(tokens, config), device, _BACKGROUND_PROCESSES)
        except Exception as error:  # serving goes on with the config in hand
            log.warning("moetune: a new config for T=%d cannot be compiled: %s", tokens, error)
        else:
            self._ready.add(self._binaries(tokens, config))
            self._on_compiled()


def configs_at(tokens: Iterable[int], resolve: Callable[[int], Resolution]) -> dict[int, Config]:
    """Each token count's config, with no lookup for counts between two that are resolved alike.

    One row serves an unbroken range of counts. The default rule may return to an earlier choice,
    so it is asked at close intervals.
    """
    counts, look_up = sorted(set(tokens)), cache(resolve)
    configs: dict[int, Config] = {}

    def fill(first: int, last: int) -> None:
        low, high = look_up(counts[first]), look_up(counts[last])
        alike = (low.config, low.source, low.tuned_at) == (high.config, high.source, high.tuned_at)
        if first == last or (alike and counts[last] <= counts[first] * _PROBE_RATIO):
            configs.update(dict.fromkeys(counts[first : last + 1], low.config))
        else:
            middle = (first + last) // 2
            fill(first, middle)
            fill(middle + 1, last)

    if counts:
        fill(0, len(counts) - 1)
    return configs


def _form_of(call: LayerCall) -> str:
    """Equal for calls of one layer shape that get the same binaries at equal token counts."""
    routes = call.routes
    tensors = (
        call.hidden, call.w_up, call.w_down, call.topk_weights, routes.ids, routes.expert_map,
        call.w_up_scale, call.w_down_scale, *call.up_extras.tensors, *call.down_extras.tensors,
    )  # fmt: skip
    layouts = [_layout(one) for one in (*tensors, *(call.router or ()))]
    switches = call.scale is None, call.up_extras.interleaved, call.batch_invariant
    return repr((layouts, call.activation, switches))


def _layout(value: object) -> object:
    return (value.dtype, value.stride()) if isinstance(value, torch.Tensor) else value
