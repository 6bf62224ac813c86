import pytest

from moetune.errors import InputError
from moetune.formats.expert_ids import read_expert_ids
from moetune.spec import Shape


def read(tmp_path, text):
    (tmp_path / "ids.csv").write_text(text)
    return read_expert_ids(tmp_path / "ids.csv", Shape(8, 2, 64, 64)).tolist()


@pytest.mark.parametrize("title", ["first,second", "Layer 5", "Layer 5\ne0;e1"])
def test_titles_are_skipped(tmp_path, title):
    assert read(tmp_path, f"{title}\n0,5\n3,-1\n") == [[0, 5], [3, -1]]


@pytest.mark.parametrize("row", ["n/a,5", "0;#DIV/0!"])
def test_a_damaged_first_row_is_not_taken_for_a_title(tmp_path, row):
    with pytest.raises(InputError, match="line 2: expert ids must be whole numbers"):
        read(tmp_path, f"first,second\n{row}\n3,-1\n")
