import json

import numpy as np
import pytest

from moetune.errors import InputError
from moetune.spec import Shape
from moetune.tuner.routing import parse_routing

SHAPE = Shape(16, 3, 64, 64)
IDS = [[0, 5, 15], [3, 2, -1], [7, 8, 9]]


@pytest.mark.parametrize("profile", ["uniform", "zipf", "zipf:8"])
def test_draws_are_valid_and_repeatable(profile):
    routing = parse_routing(profile, SHAPE)
    ids = routing.draw(SHAPE, 500, 1, 0)
    assert (ids.shape, ids.dtype) == ((500, 3), np.int32)
    assert all(len(set(row)) == 3 and set(row) <= set(range(16)) for row in ids.tolist())
    assert np.array_equal(ids, routing.draw(SHAPE, 500, 1, 0))
    assert not np.array_equal(ids, routing.draw(SHAPE, 500, 1, 1))


@pytest.mark.parametrize("skew", [0, 1, 1.5])
def test_loads_follow_the_exponent(skew):
    shape = Shape(8, 1, 64, 64)
    ids = parse_routing(f"zipf:{skew}", shape).draw(shape, 40_000, 0, 0)
    expected = np.arange(1.0, 9) ** -skew
    shares = np.sort(np.bincount(ids.ravel()))[::-1] / 40_000
    assert shares == pytest.approx(expected / expected.sum(), abs=0.01)


def test_every_spelling_of_a_recording_has_one_name(tmp_path):
    files = {
        "plain.txt": b"# ids\n0 5 1.5e+01\n3 2 -1\n7 8 9\n-1 -1 -1\n",
        "excel.csv": '\ufeffLayer 3\r\ne0;e1;e2\r\n0;5;15\r\n;;\r\n"3";2;-1\r\n7.0;8;9'.encode(),
        "wide.tsv": "0\t5\t15\n3\t2\t-1\n7\t8\t9\n".encode("utf-16"),
        "rows.json": json.dumps(IDS).encode(),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    np.save(tmp_path / "layers.npy", np.array([IDS], dtype=np.int64))
    routings = [parse_routing(str(tmp_path / name), SHAPE) for name in [*files, "layers.npy"]]
    assert len({routing.name for routing in routings}) == 1
    assert routings[0].draw(SHAPE, 4, 0, 0).tolist() == [*IDS, IDS[0]]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "", "no expert ids"),
        ("a.csv", "0,1\n2,3\n", "top-k is 3"),
        ("a.csv", "0,1,2\n2,3\n", "different lengths"),
        ("a.csv", "0,1,16\n", "expert 16"),
        ("a.csv", "0,1,2\n0,1,x\n", "line 2"),
        ("a.csv", "n/a,1,2\n0,1,2\n", "line 1"),
        ("a.csv", "-1,-1,-1\n", "only padding"),
        ("a.json", "[[0.5, 1, 2]]", "whole numbers"),
        ("a.json", '{"ids": 1}', "whole numbers"),
        ("a.npy", "0,1,2", "NumPy"),
    ],
)
def test_a_bad_recording_is_refused_by_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        parse_routing(str(tmp_path / name), SHAPE)


@pytest.mark.parametrize("profile", ["zipf:-1", "zipf:nan", "zipf:x", "skewed", ""])
def test_a_bad_profile_is_refused(profile):
    with pytest.raises(InputError):
        parse_routing(profile, SHAPE)
