"""A program that builds packed kernels into Triton's cache, several at a time, with no GPU.

It reads a pickle from standard input: the kernels, the shared memory, and how many processes.
"""

import fcntl
import hashlib
import multiprocessing
import pickle
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from moetune.kernels import triton_api
from moetune.kernels.packing import build
from moetune.spec import settings


def _build_once(smem_bytes: int, locks: Path, source: bytes) -> None:
    """The ranks on a host all want the same kernels. One builds each, and the rest then find it."""
    # The caller builds whatever fails here once more, and reports the error.
    with suppress(Exception), (locks / hashlib.sha256(source).hexdigest()[:24]).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        build(source, smem_bytes)


def main() -> None:
    sources, smem_bytes, processes = pickle.load(sys.stdin.buffer)
    # Each forked process would otherwise spend a second on these.
    triton_api.hash_installation()
    for source in sources:
        pickle.loads(source)
    with tempfile.TemporaryDirectory() as private:
        locks = Path(private)
        with suppress(OSError):  # on a read-only home, ranks do not wait for each other
            (shared := settings.cache_dir() / "compiling").mkdir(parents=True, exist_ok=True)
            locks = shared
        context = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(min(processes, len(sources)), context) as pool:
            list(pool.map(partial(_build_once, smem_bytes, locks), sources))


if __name__ == "__main__":
    main()
