"""A compile worker: it builds kernels into Triton's shared cache, and never touches a GPU."""

import os
from multiprocessing.connection import Connection

from moetune.kernels.packing import build
from moetune.spec import Status
from moetune.tuner.workers.messages import Built, fault_of

_NICENESS = 10  # the measurer and the parent go first


def _cpu_s() -> float:
    return sum(os.times()[:4])


def serve(connection: Connection) -> None:
    os.nice(_NICENESS)
    while True:
        source, smem_bytes = connection.recv()
        start_s, fault, cached = _cpu_s(), None, False
        try:
            cached = build(source, smem_bytes)
        except Exception as error:
            fault = fault_of(error, None, Status.COMPILE_ERROR)
        connection.send(Built(fault, _cpu_s() - start_s, cached))
