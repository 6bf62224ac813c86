"""What every command gets: help, errors as JSON, the scripts' spellings, and a terminal's width."""

import json

import pytest
import typer

from moetune.cli.app import build_app
from moetune.cli.layout import table_lines
from moetune.cli.script_flags import as_the_scripts_parse

LAYER = ["--experts", 128, "--hidden", 2048, "--ffn", 768, "--device", "NVIDIA H200"]
REPLAY = ["tune", "--replay", "h200-e128-h2048-f1024", "--trials", 2]


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_help_has_groups_and_whole_summaries_and_no_maintainers_commands(cli):
    text = cli("--help").out
    assert max(map(len, text.splitlines())) <= 80
    assert "\nUse the results:\n" in text
    for name, command in typer.main.get_command(build_app()).commands.items():
        summary = " ".join(command.help.partition("\n\n")[0].split())
        assert (summary in " ".join(text.split())) == (name not in ("priors", "ship-tables"))
    assert cli("priors", "--help").code == 0


def test_the_log_line_is_shown_only_where_one_starts_from_it(cli):
    assert "[LOG_LINE]" in cli("tune", "--help").out
    assert "LOG_LINE" not in cli("rollback", "--help").out


def test_the_shell_completes_commands(cli, monkeypatch):
    monkeypatch.setenv("_MOETUNE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "moetune p")
    monkeypatch.setenv("COMP_CWORD", "1")
    assert cli().out.split() == ["plan"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["plan", "--experts", 0], "experts"),
        (["plan", "--experts", "many"], "--experts"),
        (["list", "--nothing"], "--nothing"),
        (["tune", "--replay", "absent"], "h200-e128-h2048-f1024"),
    ],
)
def test_a_failure_is_a_json_document_too(cli, words, cause):
    done = cli(*words, "--json")
    document = json.loads(done.out)
    assert done.code == document["exit_code"] == 2
    assert cause in document["error"]
    assert cause in done.err


def test_strict_doctor_fails_on_a_problem_and_prints_one_document(cli):
    untuned = ["doctor", "--device", "NVIDIA L40S", "--json"]
    lenient, strict = cli(*untuned), cli(*untuned, "--strict")
    assert (lenient.code, strict.code) == (0, 1)
    assert json.loads(strict.out)["problems"]


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("--tp_size=2 --save_dir a_b", "--tp-size=2 --save-dir a_b"),
        ("--batch 1 2 4 --mod m", "--batch-size 1,2,4 --model m"),
        ("--s 1 -- --tp_size", "--s 1 -- --tp_size"),
    ],
)
def test_flags_are_read_as_the_scripts_read_them(typed, read):
    flags = ["--tp-size", "--save-dir", "--seed", "--batch-size", "--model", "--model-prefix"]
    assert as_the_scripts_parse(typed.split(), flags) == read.split()


def test_a_scripts_command_line_replays_a_shipped_sweep_within_the_terminal(cli):
    done = cli(*REPLAY, "--batch_size", 16, 128, "--tune", "--search-space-file", "space.json")
    assert done.code == 0, done.err
    assert "--search-space-file is ignored" in done.err
    assert done.out.count("BLOCK_SIZE_M=") in (1, 2)
    assert max(map(len, (done.out + cli("list", "--configs").out).splitlines())) <= 80


def test_a_native_config_is_brief_unless_asked_for(cli):
    lookup = ["lookup", *LAYER, "--tokens", 2048]
    config = cli.json(*lookup)["config"]
    whole = cli(*lookup, "--full").out
    assert all(f"{name}={value}" in whole for name, value in config.items())
    brief = next(line for line in cli(*lookup).out.splitlines() if line.startswith("config"))
    assert len(brief) <= 80
    assert "up {up_block_m}x{up_block_n}x{up_block_k}".format(**config) in brief


def test_a_wide_table_loses_no_cell():
    rows = [["same", "1", "a long remark"], ["same", "22", "another remark"]]

    def lines(width):
        return list(table_lines(["gpu", "T", "remark"], rows, [False, True, False], width))

    assert lines(None)[1] == "same   1  a long remark"
    assert lines(20) == ["gpu: same", " T  remark", " 1  a long remark", "22  another remark"]
    assert lines(15)[1:5] == [" T", " 1", "    remark: a", "    long remark"]
