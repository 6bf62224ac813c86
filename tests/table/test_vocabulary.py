"""Rows with values that this release does not know, and targets that it did not ship with."""

import pickle
from dataclasses import replace

import pytest

from moetune import targets
from moetune.errors import InputError
from moetune.spec import Config, Origin
from moetune.table import Query, Table, why_stale
from moetune.table.lookup import why_unusable
from moetune.table.promotion import supersedes
from tests.samples import H100, LATER_VALUES, entry, gemm, imported, later_rows, tile

FIVE = (H100.name, 128, 512, 2048, 1024)


class Outside(targets.Target):
    name = "outside"

    def default_config(self, device, shape, tokens):
        return Config({"width": 1})

    def check_config(self, config, device, shape):
        pass

    def search_space(self, device, shape, tokens):
        return {}

    def revision(self, shape=None, config=None):
        return "2"


@pytest.mark.parametrize("value", LATER_VALUES, ids=str)
def test_a_later_row_changes_no_answer(value):
    later = entry(block_m=64, **value)
    for others in ([], [entry(600)], [entry(top_k=4)], [imported()]):
        answer, without = (Table(rows).lookup(Query(*FIVE)) for rows in ([later, *others], others))
        assert (answer.config, answer.entry) == (without.config, without.entry)
    assert why_stale(later) == []


@pytest.mark.parametrize("name", ["op", "dtype"])
def test_asking_for_an_unknown_value_by_name_is_an_error(name):
    with pytest.raises(InputError, match="later"):
        Table(later_rows()).lookup(Query(*FIVE, **{name: "later"}))


def test_an_unknown_variant_is_neither_a_layout_nor_a_folder():
    table = Table([gemm(variant="later"), imported(variant="later"), *later_rows()])
    for more in ({}, {"op": "grouped_mm"}, {"variant": "later"}):
        assert table.lookup(Query(*FIVE, **more)).match == "default"


def test_no_rule_judges_a_later_key():
    for row in later_rows():
        assert (why_unusable(tile(17), H100, row.key) is None) == row.origin.is_known


def test_an_unknown_origin_never_displaces_a_known_one():
    later = entry(us=1.0, origin=Origin.named("later"))
    assert (supersedes(later, imported()), supersedes(imported(), later)) == (False, True)
    assert pickle.loads(pickle.dumps(later)) == later


def test_a_target_that_fails_to_load_breaks_no_other_row(monkeypatch):
    monkeypatch.setattr(targets, "_installed", lambda: {"broken": "no_such_module:TARGET"})
    table = Table([entry(target="broken"), entry()])
    assert table.lookup(Query(*FIVE)).entry == entry()
    with pytest.raises(InputError, match="cannot be loaded"):
        Query(*FIVE, target="broken")


def test_a_rows_target_is_never_taken_for_a_module(monkeypatch):
    monkeypatch.setattr(targets.pkgutil, "resolve_name", pytest.fail)
    assert why_unusable(tile(), H100, entry(target="some_module:TARGET").key) is None


def test_a_row_is_used_once_its_target_is_known_and_only_in_its_formats(monkeypatch):
    row = entry(target="outside", config=Config({"width": 2}))
    table = Table([row, replace(row, key=row.key._replace(dtype="fp8_block"))])
    assert table.lookup(Query(*FIVE)).match == "default"
    monkeypatch.setitem(targets._loaded, "outside", Outside())
    answer = table.lookup(Query(*FIVE))
    assert (answer.entry, answer.stale) == (row, True)
    with pytest.raises(InputError, match=r"not usable.*no default.*takes bf16, fp16"):
        table.lookup(Query(*FIVE, dtype="fp8_block"))


def test_a_query_that_the_first_release_answered_still_gets_its_default():
    answer = Table().lookup(Query(H100.name, 128, 512, 2048, 192, dtype="fp8_block"))
    assert (answer.match, "multiples of 128" in answer.reason) == ("default", True)
