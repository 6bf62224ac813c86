import gzip
import json

import pytest

from moetune.errors import InputError
from moetune.files.text import parse_json, read_text, write_atomic

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
HEADER = "device,target,triton,dtype,E,top_k,H,F,T,BLOCK_SIZE_M,status,latency_us\n"
ROW = "NVIDIA H200,vllm,3.6.0,bf16,8,2,4096,3584,16,16,ok,250.5\n"
TEXTS = {
    "plain": HEADER + ROW,
    "no-break space": HEADER + ROW.replace(" ", "\u00a0"),
    "one late sign": HEADER + ROW * 500 + ROW.replace("NVIDIA", "Intel\u00ae"),
    "title": "R\u00e9sultats \u2013 mai\n\n" + (HEADER + ROW).replace(",", ";"),
    "empty cells": (HEADER + ROW * 50).replace("\n", "," * 40 + "\n"),
    "json": json.dumps({"devices": [{"name": "Caf\u00e9 GPU"}]}, indent=4, ensure_ascii=False),
    "mostly punctuation": json.dumps([[-1, 3], [0, -1]] * 200, separators=(",", ":")),
    "short": "1,2\n",
}


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "file").write_bytes(data)
        return read_text(tmp_path / "file", **options)

    return read


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_text_reads_the_same_in_every_usual_encoding(read, text, encoding):
    # Only an even number of bytes could be mistaken for UTF-16, so both lengths are tried.
    for whole in (text, text + "\n"):
        assert read(whole.encode(encoding)) == whole


def test_utf8_outside_the_western_code_page_is_kept(read):
    text = HEADER + ROW.replace("NVIDIA", "\u6469\u5c14")
    assert read(text.encode()) == text


def test_line_ends_the_dos_end_mark_and_gzip_make_no_difference(read):
    for data in (b"a,b\r\n1,2\r\n\x1a", b"a,b\r1,2\r", gzip.compress(b"a,b\n1,2\n")):
        assert read(data) == "a,b\n1,2\n"
    assert read(b"") == ""


def test_a_binary_file_is_refused(read):
    with pytest.raises(InputError, match="not a text file"):
        read(b"PK\x03\x04\x14\x00\x00\x00\x00\x00\x08\x00\xff")


def test_the_limit_holds_for_the_unzipped_size(read):
    with pytest.raises(InputError, match="limit of 100 bytes"):
        read(gzip.compress(b" " * 101), limit=100)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_json_bytes(encoding):
    assert parse_json('{"a": "\u00e9"}'.encode(encoding), "body") == {"a": "\u00e9"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b" ", "empty"), (b'"\xff"', "not valid JSON"), (b"[" * 33 + b"]" * 33, "32")],
)
def test_bad_json_is_refused_by_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        parse_json(data, "body")


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path):
    def pieces():
        yield "new"
        raise KeyboardInterrupt

    write_atomic(path := tmp_path / "table", "old")
    with pytest.raises(KeyboardInterrupt):
        write_atomic(path, pieces())
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"table": "old"}


def test_a_name_that_ends_in_gz_is_gzipped(tmp_path):
    write_atomic(tmp_path / "a.csv.gz", ["é,", "1\n"])
    assert gzip.decompress((tmp_path / "a.csv.gz").read_bytes()) == "é,1\n".encode()
