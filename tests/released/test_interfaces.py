"""A program written against the first release finds its commands, routes and imports."""

import json
import pkgutil
from pathlib import Path

import pytest
import typer

from moetune.cli.app import build_app

FILES = Path(__file__).with_name("files")
IMPORTS = {
    "moetune.db.store": "Store Store.revision Store.changes_since",
    "moetune.devices": "CATALOGUE cautious_device find_device local_device",
    "moetune.errors": "AmbiguousKeyError IllegalConfigError InputError MoetuneError NoGpuError "
    "UnknownDeviceError",
    "moetune.formats.sweep": "read_sweep write_sweep",
    "moetune.runtime.client": "Client",
    "moetune.runtime.resolver": "Resolution Resolver Resolver.read_once",
    "moetune.spec": "ACTIVATIONS DEFAULT_TOKENS DTYPES OPS TARGETS Config Device Entry GemmShape "
    "Key Key.shape Origin Run Shape Status Toolchain Trial UnorderedShape device_id",
    "moetune.table": "MAX_TOKEN_RATIO Answer Query Table misfit unknown_device",
    "moetune.tuner.tune": "TuneRequest tune",
}
OPS = "configure explain fused_experts fused_moe fused_topk grouped_mm permute schedule_tiles "
OPS += "silu_and_mul unpermute warmup"


def test_every_command_keeps_its_flags():
    root = typer.main.get_command(build_app())
    for name, flags in json.loads((FILES / "commands.json").read_text()).items():
        command = root
        for word in name.split()[1:]:
            command = command.commands[word]
        today = {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
        assert set(flags) <= today, name


def test_every_route_keeps_its_parameters_and_fields(http):
    paths = http.get("/openapi.json").json()["paths"]
    for name, parameters in json.loads((FILES / "routes.json").read_text()).items():
        method, path = name.split()
        route = paths[path][method.lower()]
        today = {parameter["name"] for parameter in route.get("parameters", ())}
        if body := route.get("requestBody"):
            today.update(body["content"]["application/json"]["schema"]["properties"])
        assert set(parameters) <= today, name


@pytest.mark.parametrize("module", IMPORTS)
def test_documented_imports_resolve(module):
    for name in IMPORTS[module].split():
        assert pkgutil.resolve_name(f"{module}:{name}") is not None


def test_the_package_names_its_ops():
    import moetune

    assert set(OPS.split()) <= set(moetune.__all__)
