"""Reads a model's expert layer from its config by field names, whatever its architecture."""

import re
from collections import ChainMap, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from moetune.errors import InputError
from moetune.models import families
from moetune.models.dtype import describe_quantization, quantization_config, weight_dtype
from moetune.models.source import load_model_document
from moetune.targets.engine.table_name import formats_called

# Each field's spellings, most specific first.
_EXPERTS = (
    "n_routed_experts", "num_routed_experts", "num_local_experts", "num_experts",
    "moe_num_experts", "num_moe_experts", "n_experts",
)  # fmt: skip
# Never `top_k`, which saved configs carry as a sampling setting.
_TOP_K = (
    "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts",
    "moe_top_k", "moe_topk", "moe_k", "moe_router_topk", "num_selected_experts",
    "num_activated_experts", "n_activated_experts", "experts_top_k", "router_top_k",
    "moe_experts_per_token",
)  # fmt: skip
_LATENT = ("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size")
_MODEL_WIDTH = ("hidden_size", "d_model", "n_embd", "model_dim", "dim")
_HIDDEN = (*_LATENT, *_MODEL_WIDTH)
# Names not listed yet. The first kind is taken for the experts' input width; the second may be it.
_OTHER_LATENT = re.compile(r"(?=.*latent)(?=.*(moe|expert|routed))\w+_(size|dim|width)")
_POSSIBLE_LATENT = re.compile(
    r"((ffn|mlp)_)?latent_(hidden_)?(size|dim|width)"
    r"|(moe|experts?|routed)_(\w+_)?(hidden|input|in|model|embed|bottleneck)_(size|dim|width)"
)
_FFN = (
    "moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size",
    "moe_ffn_hidden_size", "expert_hidden_dim", "moe_inter_dim", "moe_expert_inner_dim",
)  # fmt: skip
_DENSE_FFN = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "d_ff", "hidden_dim")
# An expert's width under a name not listed yet, which must not lose to the dense layers' width.
_OTHER_FFN = re.compile(r"(moe|experts?|routed)_(\w+_)?(intermediate|ffn|inter|mlp)_(size|dim)")
_SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_SHARED_FFN = (
    "moe_shared_expert_intermediate_size", "shared_expert_intermediate_size",
    "shared_intermediate_size", "share_expert_dim",
)  # fmt: skip
_ACTIVATION = (
    "moe_hidden_act", "mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function",
    "ffn_act_fn", "dense_act_fn",
)  # fmt: skip
_ACTIVATIONS = {
    "silu": "silu", "swish": "silu", "swiglu": "silu",
    "gelu": "gelu", "geglu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh", "gelu_tanh": "gelu_tanh", "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu2": "relu2", "relu_squared": "relu2", "squared_relu": "relu2",
}  # fmt: skip
# Fields with which models change their gate. What each means is up to the model's class.
_GATE_FIELD = re.compile(
    r"(glu|gate|expert|activation|act)_(\w{1,40}_)?(limit|alpha|beta|clamp|softcap)"
)
_MOE_SWITCHES = ("enable_moe_block", "is_moe", "use_moe")
# Inherited from an enclosing config. Its sizes are not: they may be another tower's.
_INHERITED = (
    "architectures", "model_type", "dtype", "torch_dtype", "expert_dtype",
    "quantization_config", "compression_config", "quantization",
)  # fmt: skip
_LANGUAGE_WORDS = ("text", "llm", "language", "thinker", "decoder")
_BLOCK_WORDS = ("ffn", "moe", "mlp", "expert", "experts", "router")


@dataclass(frozen=True, slots=True)
class Model:
    """A whole, unsharded expert layer.

    Each field is read only when asked for, so that a flag can stand in for one that is missing or
    unsupported.
    """

    ASSUMABLE: ClassVar = ("activation", "hidden", "ffn", "dtype")

    location: str
    fields: Mapping[str, Any]

    @property
    def experts(self) -> int:
        switched_off = any(self.fields.get(name) is False for name in _MOE_SWITCHES)
        count = self._size(_EXPERTS)
        if switched_off or count is None or count == 1:
            raise InputError(
                f"{self.location} is a dense model, with no experts to tune; if it has some under"
                " a field that moetune does not know, give --experts"
            )
        return count

    @property
    def top_k(self) -> int:
        return self._required(_TOP_K, "--top-k")

    @property
    def hidden(self) -> int:
        return self._required((*self._latent_names, *_MODEL_WIDTH), "--hidden")

    @property
    def ffn(self) -> int:
        width = self._required(self._ffn_names, "--ffn")
        return width // 2 if self.is_family(families.DOUBLED_WIDTH) else width

    @property
    def dtype(self) -> str:
        return weight_dtype(self._dtype_fields, self.location)

    def dtype_called(self, word: str) -> str:
        """The model's own format, if the engines' scripts have this word for it; else the word."""
        return next(filter(self.has_dtype, formats_called(word)), word)

    def has_dtype(self, dtype: str) -> bool:
        with suppress(InputError):
            return self.dtype == dtype
        return False

    @property
    def quantization(self) -> str:
        """In words; empty if there is none."""
        return describe_quantization(self._dtype_fields, self.location)

    @property
    def quant_method(self) -> str:
        return str(self.quant_field("quant_method") or "").strip().lower()

    @property
    def unquantized_layers(self) -> list[str]:
        names = self.quant_field("ignore")
        return list(map(str, names)) if isinstance(names, list) else []

    @property
    def activation(self) -> str:
        name = self._activation_name or "silu"
        if name in _ACTIVATIONS:
            # No engine has a gated squared ReLU.
            ungated = self.is_family(families.UNGATED) or _ACTIVATIONS[name] == "relu2"
            return _ACTIVATIONS[name] + "_no_mul" * ungated
        if self._activation_variant:
            return "silu"
        raise InputError(
            f"{self.location} has the activation {name[:50]!r}, which moetune does not know: give"
            " --activation silu if its experts are gated, or silu_no_mul if they are not"
        )

    @property
    def exact_activation(self) -> tuple[str, float | None]:
        """The function and the limit to run the model with. `activation` only has its GEMMs."""
        name, limit = self._activation_name or "", self.fields.get("swiglu_limit")
        steering = {
            field for field in filter(_GATE_FIELD.search, self.fields) if self.fields[field]
        }
        if self.is_family(families.SWIGLU_OAI) or name == "swigluoai":
            is_usual = self.fields.get("swiglu_alpha", 1.702) == 1.702
            if is_usual and self.fields.get("swiglu_beta", 1) == 1:
                return "swiglu_oai", limit
        elif name in _ACTIVATIONS and not steering:
            return self.activation, None
        elif self.is_family(families.CLAMPED_SILU) and steering == {"swiglu_limit"}:
            return "silu", limit
        said = ", ".join([name or "no activation", *sorted(steering)])[:200]
        raise InputError(
            f"{self.location} does not settle the experts' activation (it has {said}): give"
            " activation=, and limit= if it has one"
        )

    @property
    def family(self) -> str:
        """The class that an engine loads, or else the model type; lower-case letters and digits."""
        classes = self.fields.get("architectures")
        name = (
            classes[0] if classes and isinstance(classes, list) else self.fields.get("model_type")
        )
        return re.sub(r"[^a-z0-9]", "", str(name or "").lower())

    def is_family(self, pattern: str) -> bool:
        return re.match(pattern, self.family) is not None

    def size(self, name: str) -> int | None:
        return self._size((name,))

    def assumptions(self, values: Collection[str]) -> Iterator[str]:
        """What is guessed of these values, which are among ASSUMABLE, and the flag to change it."""
        if "activation" in values and (guess := self._activation_guess):
            yield guess
        if "hidden" in values:
            yield from self._hidden_guesses()
        if "ffn" in values and (name := self._first(self._ffn_names)) not in (*_FFN, *_DENSE_FFN):
            yield f"the unknown field {name} is taken for the expert width; --ffn changes that"
        names_dtype = self.fields.get("dtype") or self.fields.get("torch_dtype")
        if "dtype" in values and not (names_dtype or self.quantization):
            yield f"the config names no dtype, so {self.dtype} is assumed; --dtype changes that"

    @property
    def shared_experts(self) -> int:
        """How many shared experts have the routed experts' own shape."""
        width = self._size(_SHARED_FFN)
        if self._size(self._latent_names) or (width and width != self._size(self._ffn_names)):
            return 0
        return self._size(_SHARED_COUNT) or (1 if width else 0)

    @property
    def _ffn_names(self) -> tuple[str, ...]:
        others = (name for name in self.fields if "share" not in name and "dense" not in name)
        return (*_FFN, *filter(_OTHER_FFN.fullmatch, others), *_DENSE_FFN)

    @property
    def _latent_names(self) -> tuple[str, ...]:
        return (*_LATENT, *filter(_OTHER_LATENT.fullmatch, self._unlisted_sizes))

    @property
    def _unlisted_sizes(self) -> list[str]:
        known = (*_HIDDEN, *self._ffn_names)
        numbers = {name: _as_number(value) for name, value in self.fields.items()}
        sizes = (name for name, value in numbers.items() if type(value) is int and value > 0)
        return [name for name in sizes if name not in known and "share" not in name]

    def _hidden_guesses(self) -> Iterator[str]:
        used = self._first(self._latent_names)
        if used is None:
            for name in filter(_POSSIBLE_LATENT.fullmatch, self._unlisted_sizes):
                if self.size(name) != self.hidden:
                    yield (
                        f"H is taken to be the model's width; if the unknown field {name} is the"
                        f" experts' input width, give --hidden {self.size(name)}"
                    )
        elif used not in _LATENT:
            yield f"the unknown field {used} is taken for H; --hidden changes that"

    @property
    def _dtype_fields(self) -> Mapping[str, Any]:
        is_fp4 = self.is_family(families.FP4_BY_DEFAULT) and self.quant_method == "fp8"
        return {"expert_dtype": "fp4", **self.fields} if is_fp4 else self.fields

    def quant_field(self, name: str) -> object:
        config = quantization_config(self.fields)
        return config.get(name) if isinstance(config, dict) else None

    @property
    def _activation_name(self) -> str | None:
        value = next((self.fields[name] for name in _ACTIVATION if self.fields.get(name)), None)
        value = value.get("name") if isinstance(value, dict) else value
        stated = str(value).strip().lower() if value else None
        fixed, default = families.FIXED_ACTIVATIONS, families.DEFAULT_ACTIVATIONS
        return self._of_family(fixed) or stated or self._of_family(default)

    @property
    def _activation_variant(self) -> str | None:
        """A gated function that has no name in a key, but whose GEMMs are those of gated SiLU."""
        name = self._activation_name or "silu"
        if name not in _ACTIVATIONS:
            return name[:50] if "glu" in name.lower() or name == "situ" else None
        return "clamped SwiGLU" if self.fields.get("swiglu_limit") else None

    @property
    def _activation_guess(self) -> str | None:
        if variant := self._activation_variant:
            return (
                f"the model's activation is {variant}; it is tuned as gated SiLU, which has the"
                " same GEMMs"
            )
        if self._activation_name is None:
            return (
                "the config names no activation, so gated SiLU is assumed; --activation changes"
                " that (relu2_no_mul for experts without a gate)"
            )
        if self.activation.endswith("_no_mul") and not self.is_family(families.UNGATED):
            return "squared ReLU is taken to have no gate; give --activation relu2 if it has one"
        return None

    def _of_family(self, values: Mapping[str, str]) -> str | None:
        return next((value for family, value in values.items() if self.is_family(family)), None)

    def _first(self, names: tuple[str, ...]) -> str | None:
        """The field that `_size` reads."""
        return next((name for name in names if self.size(name)), None)

    def _required(self, names: tuple[str, ...], flag: str) -> int:
        size = self._size(names, flag)
        if size is None:
            raise InputError(f"{self.location} has no field that gives {flag[2:]}: give {flag}")
        return size

    def _size(self, names: tuple[str, ...], flag: str = "its flag") -> int | None:
        for name in names:
            value = _as_number(self.fields.get(name))
            if value is None or value == 0:
                continue
            if isinstance(value, bool) or not isinstance(value, int) or value < 0:
                raise InputError(
                    f"{self.location}: {name} must be a positive whole number, not"
                    f" {str(value)[:50]!r}; correct it or give {flag}"
                )
            return value
        return None


def read_model(location: str, prefix: str | None = None) -> Model:
    """The model at a path or hub id. `prefix` names a nested config, as in `talker_config`."""
    return model_of(load_model_document(location), location, prefix)


def model_of(document: Mapping[str, Any], location: str, prefix: str | None = None) -> Model:
    """The model of a config's contents. Errors call it `location`."""
    chain = [_lower_keys(document)]
    for name in prefix.lower().split(".") if prefix else ():
        if not isinstance(chain[-1].get(name), dict):
            raise InputError(f"{location} has no nested config {prefix!r} (--model-prefix)")
        chain.append(_lower_keys(chain[-1][name]))
    chain = _find_layer(chain)
    inherited = [{name: outer.get(name) for name in _INHERITED} for outer in reversed(chain[:-1])]
    scopes = [*_blocks(chain[-1]), chain[-1], *inherited]
    present = ({name: value for name, value in s.items() if value is not None} for s in scopes)
    return Model(location, ChainMap(*present))


def _find_layer(start: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The configs from the outermost to the one with experts, trying language models first."""
    queue, best, best_rank = deque([start]), start, 0
    while queue:
        chain = queue.popleft()
        fields = ChainMap(*_blocks(chain[-1]), chain[-1])
        has_experts = any(fields.get(name) for name in _EXPERTS)
        has_width = any(fields.get(name) for name in _HIDDEN)
        if has_experts and has_width:
            return chain
        if (rank := 2 * has_experts + has_width) > best_rank:
            best, best_rank = chain, rank
        for name, value in chain[-1].items():
            if not isinstance(value, dict):
                continue
            if any(word in name for word in _LANGUAGE_WORDS):
                queue.appendleft([*chain, _lower_keys(value)])
            elif "quant" not in name:
                queue.append([*chain, _lower_keys(value)])
    return best


def _blocks(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Groups of the layer's own fields, such as `ffn_config`."""
    return [
        _lower_keys(value)
        for name, value in config.items()
        if isinstance(value, dict) and name.split("_")[0] in _BLOCK_WORDS
    ]


def _as_number(value: object) -> object:
    """A whole number as an int, however it is written. Anything else stays as it is."""
    # A list has a value for each layer (0 for dense ones) or modality (text first).
    if isinstance(value, list):
        value = next((item for item in value if item), None)
    number = re.fullmatch(r"\s*([0-9]{1,12})(\.0)?\s*", str(value))
    return int(number[1]) if number else value


def _lower_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in config.items()}
