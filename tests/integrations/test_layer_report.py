"""The plug-ins' log line."""

import logging

from moetune.integrations.layer_report import LayerReport


def logged(caplog, report):
    caplog.clear()
    with caplog.at_level(logging.INFO):
        report.write()
    return [(record.name, record.levelname, record.getMessage()) for record in caplog.records]


def test_layers_with_one_verdict_are_named_together(caplog):
    report = LayerReport("engine", "our kernels")
    report.left("layers.3.mlp", "it has\nbiases")
    for number in (10, 0, 1, 2, 4, 9):
        report.took(f"layers.{number}.mlp", "bf16")
    report.took("draft", "bf16")
    line = (
        "moetune: 7 of 8 MoE layers use our kernels; took layers.[0-2,4,9-10].mlp, draft (bf16); "
        "left to the engine layers.[3].mlp (it has biases)"
    )
    assert logged(caplog, report) == [("engine.moetune", "WARNING", line)]


def test_the_line_is_written_again_only_if_it_has_changed(caplog):
    report = LayerReport("engine", "our kernels")
    assert "no MoE layer" in logged(caplog, report)[0][2]
    report.took(0, "bf16")
    assert [level for _, level, _ in logged(caplog, report)] == ["INFO"]
    assert logged(caplog, report) == []
