from moetune.spec import Shape
from moetune.spec.devices import find_device
from moetune.targets.engine import launch
from moetune.targets.sglang import rules

H100 = find_device("NVIDIA H100 80GB HBM3")
BF16 = Shape(128, 8, 2048, 768)
ROW = launch.Tile(64, 128, 128, 1, 4, 3).config()


def test_sglangs_down_row_survives_in_one_config_with_the_up_rows_block_m():
    up = dict(ROW | {"USE_TMA": False})
    down = up | {"BLOCK_SIZE_N": 64, "USE_TMA": True}
    config = rules.from_rows(ROW, down | {"BLOCK_SIZE_M": 16}, H100)
    rules.check_config(config, H100, BF16)
    assert rules.to_rows(config) == (up, down)
    assert rules.from_rows(ROW, ROW, H100) == up
    assert rules.to_rows(up) == (up, up)
