"""Targets of other packages: finding them, and the commands that take them."""

import json
import sys

import pytest

from moetune import targets
from moetune.db.store import Store
from moetune.errors import InputError
from moetune.formats.sweep import Measurement, Sweep, read_sweep, write_sweep
from moetune.spec import Config, Shape, Status
from moetune.targets import find_target, get_target, load_target, target_names
from tests.samples import FLAGS, H100, entry

PLACE = "other_package:TARGET"
PACKAGE = """
import json
from types import SimpleNamespace

from moetune.spec import Config, Entry, Key, Origin
from moetune.targets import Target
from moetune.targets.sharding import Sharding
from moetune.targets.table_files import TableFiles


class Files(TableFiles):
    def file_name(self, device, shape):
        return f"{shape.experts}x{shape.ffn}.tiles"

    def is_table(self, path):
        return path.suffix == ".tiles"

    def read(self, path):
        rows = json.loads(path.read_text())
        return [Entry(Key(*key), Config(config), Origin.IMPORTED) for key, config in rows]

    def export(self, entries, out, *, devices=(), triton=None):
        out.mkdir()
        (out / "all.tiles").write_text(json.dumps([(e.key, dict(e.config)) for e in entries]))
        return SimpleNamespace(to_dict=lambda: {"done": True}, lines=lambda: ["done"])


class AlwaysFuses(Sharding):
    def fused_shared_experts(self, model, deployment):
        return model.shared_experts


class Other(Target):
    binding = "other_package"
    ops = {"experts": ("", "unordered")}
    table_files = Files()
    sharding = AlwaysFuses()

    def __init__(self, name):
        self.name = name

    def default_config(self, device, shape, tokens):
        return Config({"TileRows": 16})

    def check_config(self, config, device, shape):
        pass

    def search_space(self, device, shape, tokens):
        return {"tile": [Config({"TileRows": 16})]}

    def revision(self, shape=None, config=None):
        return None


TARGET, IMPOSTOR, SHOUTING = Other("other"), Other("vllm"), Other("OTHER")
"""


@pytest.fixture(autouse=True)
def entry_points(tmp_path, monkeypatch):
    """The package can be imported, but has no entry point until a test adds one here."""
    (tmp_path / "other_package.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(targets, "_loaded", {})
    points = {}
    monkeypatch.setattr(targets, "_installed", lambda: points)
    yield points
    sys.modules.pop("other_package", None)


def test_a_target_is_found_by_its_entry_point(entry_points):
    assert find_target("other") is None
    entry_points["other"] = PLACE
    assert target_names() == ("native", "vllm", "sglang", "other")
    assert get_target("other") is sys.modules["other_package"].TARGET


def test_only_load_target_takes_a_name_for_a_module():
    assert find_target(PLACE) is None
    with pytest.raises(InputError, match="one of native, vllm, sglang, not"):
        get_target(PLACE)
    assert "other_package" not in sys.modules
    assert load_target(PLACE) is get_target("other")


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("absent_package:TARGET", "ModuleNotFoundError"),
        ("other_package:ABSENT", "AttributeError"),
        ("other_package:Other", "not an instance"),
        ("other_package:IMPOSTOR", "another target has that name"),
        ("other_package:SHOUTING", "lower-case"),
    ],
)
def test_a_bad_target_is_refused_by_cause(cli, place, cause):
    assert cause in cli.refused("list", "--target", place)


def test_a_broken_entry_point_fails_only_the_commands_that_name_it(cli, entry_points):
    entry_points.update(broken="absent_package:TARGET", misnamed=PLACE)
    plan = ["plan", *FLAGS, "--top-k", 8]
    assert list(cli.json(*plan)["engines"]) == ["vllm", "sglang"]
    assert "cannot be loaded" in cli.refused(*plan, "--target", "broken")
    assert "gives a target named other" in cli.refused(*plan, "--target", "misnamed")


def test_plan_follows_its_sharding_and_names_its_file(cli, tmp_path):
    config = {"num_experts": 8, "n_shared_experts": 2, "num_experts_per_tok": 2}
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    plan = cli.json("plan", "--model", tmp_path, "--tp", 2, "--target", PLACE)
    assert (plan["target"], plan["experts"], plan["top_k"]) == ("other", 10, 4)
    assert plan["engines"]["other"]["file"] == "10x48.tiles"


def test_the_stores_commands_take_it(cli, tmp_path):
    load_target(PLACE)
    first, second = (Config({"TileRows": rows}) for rows in (32, 64))
    with Store() as store:
        store.offer([entry(), entry(target="other", config=first)])
        store.offer([entry(us=50.0, target="other", config=second)])
    targets._loaded.clear()
    target = ["--target", PLACE]
    assert [row["config"] for row in cli.json("list", *target)["entries"]] == [second]
    assert len(cli.json("diff", *target)["changed"]) == 1
    assert len(cli.json("rollback", *target)["rolled_back"]) == 1
    lookup = ["lookup", *FLAGS, "--tokens", 512, "--device", H100.name, *target]
    assert cli.json(*lookup)["config"] == first
    assert cli.json(*lookup, "--unordered")["variant"] == "unordered"
    assert "no kernel for grouped_mm" in cli.refused(*lookup, "--op", "grouped_mm")

    out, copy = tmp_path / "out", ["--db", tmp_path / "copy.db"]
    assert cli.json("export", "--format", PLACE, *target, "--out", out) == {"done": True}
    assert cli.json("import", out, "--engine", PLACE, *copy)["imported"] == 1
    found = cli.json(*lookup, *copy)
    assert (found["config"], found["origin"]) == (first, "imported")


def test_a_sweep_keeps_the_spelling_of_its_fields(tmp_path):
    load_target(PLACE)
    measured = {8: {Config({"TileRows": 32}): Measurement(Status.OK, 3.5)}}
    sweep = Sweep("GPU", "other", Shape(8, 2, 64, 32), None, ("TileRows",), measured)
    write_sweep(sweep, tmp_path / "sweep.csv")
    assert read_sweep(tmp_path / "sweep.csv") == sweep


def test_a_variant_that_a_target_lacks_is_refused(cli):
    message = cli.refused("lookup", *FLAGS, "--tokens", 1, "--target", "vllm", "--unordered")
    assert "vllm target has no unordered variant" in message
