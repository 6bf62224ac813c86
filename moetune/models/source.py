"""Finds a model's config.json: a file, a checkpoint folder, or a Hugging Face hub id."""

import re
from pathlib import Path
from typing import Any

from moetune.errors import InputError
from moetune.files.text import parse_json, read_json

MAX_CONFIG_BYTES = 8 * 2**20
HUB_TIMEOUT_S = 10.0

_CONFIG = "config.json"
# NVIDIA's quantised checkpoints may say so only in this file, beside a config.json that says bf16.
_QUANT_CONFIG = "hf_quant_config.json"
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/[A-Za-z0-9][\w.-]{0,95}", re.ASCII)


def load_model_document(location: str) -> dict[str, Any]:
    """The model's config, with its separate quantisation file folded in if it has one."""
    path = Path(location)
    try:
        path = path.expanduser()
        is_local = bool(location) and path.exists()
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot read the model {location!r}: {error}") from None
    if is_local:
        config, quant = _from_disk(path)
    elif _HUB_ID.fullmatch(location) and path.suffix != ".json":
        config, quant = _from_hub(location)
    else:
        raise InputError(
            f"the model {location!r} is not a file, a folder or a hub id like Qwen/Qwen3-30B-A3B"
        )
    if not isinstance(config, dict):
        raise InputError(f"{location} is not a model config: it does not hold a JSON object")
    if isinstance(quant, dict) and not config.get("quantization_config"):
        config["quantization_config"] = quant.get("quantization", quant)
    return config


def _from_disk(path: Path) -> tuple[object, object]:
    if path.is_dir():
        path /= _CONFIG
        if not path.exists():
            raise InputError(f"the folder {path.parent} holds no {_CONFIG}")
    config = read_json(path, MAX_CONFIG_BYTES)
    quant = path.with_name(path.name.removesuffix(_CONFIG) + _QUANT_CONFIG)
    has_quant = path.name.endswith(_CONFIG) and quant.is_file()
    return config, read_json(quant, MAX_CONFIG_BYTES) if has_quant else None


def _from_hub(model_id: str) -> tuple[object, object]:
    from huggingface_hub import constants, try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        cached = try_to_load_from_cache(model_id, _CONFIG)
    except HFValidationError as error:
        raise InputError(f"{model_id} is neither a local path nor a hub id: {error}") from None
    if isinstance(cached, str):
        return _from_disk(Path(cached))
    if constants.HF_HUB_OFFLINE:
        raise InputError(
            f"{model_id} is neither a local path nor in the hub's cache, and HF_HUB_OFFLINE is set"
        )
    config = _download(model_id, _CONFIG)
    if config is None:
        raise InputError(f"{model_id} is neither a local path nor a hub model with a {_CONFIG}")
    return config, _download(model_id, _QUANT_CONFIG)


def _download(model_id: str, name: str) -> object:
    """One JSON file of a hub model, or None. The hub's own downloader has no size limit."""
    import httpx
    from huggingface_hub import get_token, hf_hub_url

    token = get_token()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    url, body = hf_hub_url(model_id, name), bytearray()
    try:
        with httpx.stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=HUB_TIMEOUT_S
        ) as response:
            if response.status_code == httpx.codes.NOT_FOUND:
                return None
            if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
                raise InputError(
                    f"{model_id} is not a local path, and the hub refuses it: check the name, or"
                    " set HF_TOKEN if the model is gated or private"
                )
            response.raise_for_status()
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > MAX_CONFIG_BYTES:
                    raise InputError(f"{url} is over the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{model_id} is not a local path, and fetching it from the hub failed ({reason}):"
            f" give the path of its {_CONFIG} instead"
        ) from None
    return parse_json(bytes(body), url)
