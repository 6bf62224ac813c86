import math
import random
from dataclasses import replace

import pytest

from moetune.errors import AmbiguousKeyError, InputError, UnknownDeviceError
from moetune.spec import Origin, Toolchain
from moetune.table import Query, Table
from moetune.table.series import QUALIFIERS, Series, choose_tuned
from moetune.targets import get_target
from moetune.targets.native.revision import native_revision
from tests.samples import H100, SHAPE, TOOLS, entry, gemm, imported, tile


def ask(table, tokens=512, toolchain=TOOLS, limits=None, **changes):
    five = {"device": H100.name, "experts": 128, "tokens": tokens, "hidden": 2048, "ffn": 1024}
    return table.lookup(Query(**five | changes), toolchain, limits)


def test_the_five_values_alone_find_a_replayed_engine_row():
    document = ask(Table([entry(origin=Origin.REPLAYED)])).to_dict()
    assert (document["match"], document["config"], document["stale"]) == ("exact", tile(), False)
    assert (document["target"], document["top_k"], document["latency_us"]) == ("vllm", 8, 100.0)
    assert document["origin"] == "replayed"
    assert "replayed" in document["reason"]


@pytest.mark.parametrize("name", ["nvidia_h100_80gb_hbm3", " NVIDIA  H100 80GBHBM3 "])
def test_device_names_match_however_spelled(name):
    assert ask(Table([entry()]), device=name).match == "exact"


def test_the_nearest_row_agrees_with_brute_force():
    rng = random.Random(0)
    for _ in range(50):
        stored = rng.sample(range(1, 200), 4)
        table = Table(entry(tokens) for tokens in stored)
        for tokens in range(1, 450, 3):
            near = [t for t in stored if tokens <= 2 * t and t <= 2 * tokens]
            best = min(near, key=lambda t: (round(abs(math.log(t / tokens)), 9), -t), default=None)
            answer = ask(table, tokens)
            assert (answer.entry and answer.entry.key.tokens) == best
            assert answer.match == {None: "default", tokens: "exact"}.get(best, "nearest")


def test_no_measurement_is_invented():
    table = Table([entry()])
    nearest, default = ask(table, 600).to_dict(), ask(table, 1025).to_dict()
    assert (nearest["latency_us"], nearest["evidence"]["tokens"]) == (None, 512)
    assert (default["latency_us"], default["evidence"], default["origin"]) == (None, None, None)
    assert default["config"] == get_target("vllm").default_config(H100, SHAPE, 1025)


@pytest.mark.parametrize(
    "other",
    [
        {"top_k": 4}, {"dtype": "fp16"}, {"activation": "gelu"}, {"target": "native"},
        {"target": "sglang"}, {"routing": "zipf:1"}, {"hidden": 4096}, {"ffn": 512},
        {"experts": 64}, {"device": "NVIDIA H200"},
    ],
)  # fmt: skip
def test_a_row_never_answers_for_another_key(other):
    assert ask(Table([entry()]), **other).match == "default"


def test_omitted_qualifiers_prefer_the_default():
    rows = [entry(dtype="fp16"), entry(activation="gelu"), entry(routing="zipf:1"), entry(512, 32)]
    assert ask(Table(rows)).config == tile(32)
    native = entry(target="native", config=get_target("native").default_config(H100, SHAPE, 512))
    assert ask(Table([*rows, native])).entry == native


def test_an_ambiguous_key_lists_the_choices():
    table = Table([entry(), entry(top_k=4)])
    with pytest.raises(AmbiguousKeyError, match="top_k=4; top_k=8"):
        ask(table)
    assert ask(table, top_k=4).match == "exact"
    with pytest.raises(AmbiguousKeyError, match="target=sglang; target=vllm"):
        ask(Table([entry(), entry(target="sglang")]))


def test_staleness_follows_the_callers_toolchain():
    table = Table([entry()])
    assert not ask(table, toolchain=Toolchain()).stale
    assert not ask(table, toolchain=replace(TOOLS, torch="2.14.0")).stale
    assert ask(table, toolchain=replace(TOOLS, kernel_revision="other")).stale
    assert "3.6.0 is now 3.8.0" in ask(table, toolchain=Toolchain("3.8.0")).reason


def test_with_no_toolchain_native_rows_are_held_against_the_installed_kernels():
    config = get_target("native").default_config(H100, SHAPE, 512)
    for revision, stale in ((native_revision(), False), ("older", True)):
        row = entry(target="native", config=config, toolchain=Toolchain(kernel_revision=revision))
        assert ask(Table([row]), toolchain=None).stale == stale


def test_a_config_that_does_not_fit_is_passed_over():
    large = entry(config=tile(128, BLOCK_SIZE_N=256, num_warps=8, num_stages=4))
    small_card = replace(H100, smem_bytes=64 * 1024)
    table = Table([large, entry(256)])
    assert ask(table).entry == large
    answer = ask(table, limits=small_card)
    assert (answer.match, answer.entry) == ("nearest", entry(256))
    assert "T=512 is not usable" in answer.reason
    assert ask(table, 1024, limits=small_card).match == "default"


def test_unknown_devices():
    with pytest.raises(UnknownDeviceError, match="did you mean NVIDIA H200"):
        ask(Table(), device="h200")
    assert ask(Table(), device="Next", limits=replace(H100, name="Next")).match == "default"
    table = Table([entry(device="Next")])
    assert ask(table, device="next").match == "exact"
    assert "limits are unknown" in ask(table, 1, device="next").reason


def test_imported_rows_are_labelled_and_yield_to_measured_ones():
    table = Table([imported(1, 32), imported(600, 64), imported(1, op="experts_down"), entry()])
    assert ask(table, 600).entry == entry()
    answer = ask(table, 1)
    assert (answer.config, answer.to_dict()["origin"]) == (tile(32), "imported")
    assert "neither H nor top-k" in answer.reason
    assert ask(table, 1, hidden=4096, top_k=2, dtype="fp16", activation="gelu").config == tile(32)
    assert ask(table, 1, target="native").match == "default"
    assert ask(table, 1, dtype="fp8_block").match == "default"


def test_sglang_rows_come_from_the_callers_triton_else_the_newest():
    versions = {"triton_3_6_0": 16, "triton_3_10_0": 32, "triton_3_8_0": 64}
    table = Table(imported(512, m, target="sglang", variant=v) for v, m in versions.items())
    assert ask(table).config == tile(16)
    assert ask(table, toolchain=Toolchain("3.7.0")).config == tile(32)


def test_updating_leaves_the_old_table_as_it_was():
    old = Table([entry(1), entry(2)])
    new = old.updated([entry(2, 32, device=H100.name.lower()), entry(4, top_k=2)])
    assert [(e.key.tokens, e.config) for e in new.entries] == [
        (4, tile()), (1, tile()), (2, tile(32)),
    ]  # fmt: skip
    assert old.entries == (entry(1), entry(2))


@pytest.mark.parametrize(
    "bad",
    [
        {"tokens": 0}, {"hidden": -1}, {"top_k": 129}, {"experts": True}, {"dtype": "int3"},
        {"target": "x"}, {"op": "x"}, {"device": ""}, {"device": "a\0"}, {"routing": "x" * 201},
    ],
)  # fmt: skip
def test_bad_queries_are_refused(bad):
    with pytest.raises(InputError):
        ask(Table([entry()]), **bad)


@pytest.mark.parametrize("others", [[], [entry()], [imported()]])
def test_a_lookup_that_names_no_op_never_sees_a_gemm(others):
    five = (H100.name, 128, 512, 2048, 1024)
    for query in (Query(*five), Query(*five, top_k=1), Query(*five, op="experts")):
        assert Table([*others, gemm(), gemm(layout="GKN")]).lookup(query) == Table(others).lookup(
            query
        )


@pytest.mark.parametrize("name", QUALIFIERS)
def test_every_qualifier_that_is_given_must_match(name):
    other = {"target": "sglang", "dtype": "fp16", "activation": "gelu", "routing": "zipf:1",
             "variant": "ep2", "top_k": 4}[name]  # fmt: skip
    table = Table([entry()])
    assert ask(table, **{name: getattr(entry().key, name)}).match == "exact"
    assert choose_tuned([Series([entry()])], Query(*entry().key[:5], **{name: other})) is None


def test_rows_of_one_layer_share_its_verdict_but_not_their_configs():
    table = Table([entry(512), entry(4096, config=tile(17))])
    assert [ask(table, tokens).match for tokens in (512, 4096) * 2] == ["exact", "default"] * 2
    config = get_target("native").default_config(H100, SHAPE, 512)
    layer = {"target": "native", "dtype": "fp8_block", "hidden": 2000}
    series = Series(entry(tokens, config=config, **layer) for tokens in (512, 4096))
    for index in (0, 1, 0):
        assert "multiples of 128" in series.why_unusable(index, H100, series.key)
