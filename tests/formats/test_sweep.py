import gzip

import pytest

from moetune.errors import InputError
from moetune.formats.sweep import LIMIT_BYTES, Measurement, Sweep, read_sweep, write_sweep
from moetune.spec import Config, Shape, Status
from moetune.tuner.search.priors import SWEEPS_DIR

CLEAN = """\
device,target,triton,dtype,E,top_k,H,F,T,BLOCK_SIZE_M,num_warps,status,compile_s,latency_us
NVIDIA H200,vllm,3.6.0,bf16,8,2,4096,3584,16,16,4,ok,1.5,250.5
NVIDIA H200,vllm,3.6.0,bf16,8,2,4096,3584,16,256,4,compile_error,2,
NVIDIA H200,vllm,3.6.0,bf16,8,2,4096,3584,2048,16,4,shared_memory,,
"""
SMALL, LARGE = (Config({"BLOCK_SIZE_M": m, "num_warps": 4}) for m in (16, 256))
EXPECTED = Sweep(
    "NVIDIA H200", "vllm", Shape(8, 2, 4096, 3584), "3.6.0", ("BLOCK_SIZE_M", "num_warps"),
    {
        16: {
            SMALL: Measurement(Status.OK, 250.5, None, 1.5),
            LARGE: Measurement(Status.COMPILE_ERROR, compile_s=2.0),
        },
        2048: {SMALL: Measurement(Status.OUT_OF_RESOURCES)},
    },
)  # fmt: skip


def saved(tmp_path, data):
    (path := tmp_path / "sweep.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    return path


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        gzip.compress(CLEAN.encode()),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(",", ";").replace("250.5", "250,5"),
        "My sweep\n\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("BLOCK_SIZE_M,num_warps,status", "block size m,NUM_WARPS,Status"),
        CLEAN + CLEAN,
        CLEAN.replace("latency_us\n", "latency_us,notes\n").replace("250.5", "250.5,checked"),
    ],
    ids=["clean", "gzip", "windows", "utf-16", "semicolons", "title", "case", "twice", "notes"],
)
def test_files_as_people_save_them_read_alike(tmp_path, data):
    assert read_sweep(saved(tmp_path, data)) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",latency_us", ",time", "no header with the columns latency_us"),
        ("250.5", "", "line 2: status is ok, but latency_us is empty"),
        ("250.5", "nan", "line 2: latency_us must be a positive number"),
        ("250.5", "0", "line 2: latency_us must be a positive number"),
        ("compile_error", "broken", "line 3: status must be one of"),
        ("3584,2048", "1792,2048", "line 4: a sweep holds one device"),
        ("3584,2048", "3584,0", "line 4: T must be"),
        (",256,", ",16,", "line 3: an earlier line has another result"),
        (",256,", ",large,", "line 3: BLOCK_SIZE_M must be a whole number"),
        ("vllm", "cutlass", "line 2: target must be one of"),
        ("bf16,8,2", "bf16,8,9", "line 2: top-k"),
        ("NVIDIA H200", "", "line 2: device must be a name"),
        (CLEAN.partition("\n")[2], "", "has no rows"),
    ],
)
def test_a_bad_sweep_is_refused_by_line_and_cause(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_sweep(saved(tmp_path, CLEAN.replace(old, new)))


def test_a_sweep_that_unzips_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="larger than the limit"):
        read_sweep(saved(tmp_path, gzip.compress(b" " * (LIMIT_BYTES + 1), 1)))


def test_a_written_sweep_reads_back_and_holds_no_formula(tmp_path):
    config = Config({"BLOCK_SIZE_M": 16, "USE_TMA": True, "down_BLOCK_SIZE_N": 32})
    sweep = Sweep(
        "=GPU", "sglang", Shape(8, 2, 64, 32, "fp16", "gelu"), None, tuple(config),
        {1: {config: Measurement(Status.OK, 3.25, 3.125, 0.5)}},
    )  # fmt: skip
    write_sweep(sweep, path := tmp_path / "out.csv")
    assert read_sweep(path) == sweep
    assert path.read_text().splitlines()[1].startswith("'=GPU,")


def test_a_shipped_sweep_has_its_known_optimum():
    sweep = read_sweep(SWEEPS_DIR / "h100-e128-h2048-f1024.csv.gz")
    latencies_us = sweep.latencies_us(2048)
    assert sweep.tokens == (16, 128, 512, 2048, 4096)
    assert (len(sweep.measurements[2048]), len(latencies_us)) == (1920, 1276)
    best = min(latencies_us, key=latencies_us.get)
    assert (tuple(best.values()), latencies_us[best]) == ((128, 256, 64, 1, 8, 4), 780.0)
