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


@pytest.mark.parametrize(
    "text",
    [
        "0,1\n0,5\n3,-1\n",
        ",0,1\n0,0,5\n1,3,-1\n",
        "\t0\t1\n7\t0\t5\n9\t3\t-1\n",
        "Unnamed: 0,0,1\n0,0,5\n1,3,-1\n",
        ",first,second\n4,0,5\n6,3,-1\n",
        "token,first,second\n0,0,5\n1,3,-1\n",
        "0,0,5\n1,3,-1\n",
    ],
)
def test_the_header_and_the_index_that_pandas_writes_are_not_ids(tmp_path, text):
    assert read(tmp_path, text) == [[0, 5], [3, -1]]


def test_a_row_that_counts_from_zero_is_a_token_if_the_columns_have_titles(tmp_path):
    assert read(tmp_path, "first,second\n0,1\n3,2\n") == [[0, 1], [3, 2]]


@pytest.mark.parametrize("header", [",0,1", "token,0,1"])
def test_a_title_with_as_many_words_as_columns_hides_no_pandas_header(tmp_path, header):
    assert read(tmp_path, f"Routing, recorded\n{header}\n0,0,5\n1,3,2\n") == [[0, 5], [3, 2]]


def test_a_lone_row_is_no_header_and_another_top_k_is_no_index(tmp_path):
    assert read(tmp_path, "0,1\n") == [[0, 1]]
    with pytest.raises(InputError, match="3 ids in a row"):
        read(tmp_path, "4,0,5\n6,3,-1\n")
