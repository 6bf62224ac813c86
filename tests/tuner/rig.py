"""Runs the tuner on the fake GPU; also as a script: `python -m tests.tuner.rig DB OPTIONS`."""

import json
import signal
import sys
import time
from contextlib import closing
from unittest import mock

from moetune.db.store import Store
from moetune.tuner.gpu_backend import GpuBackend
from moetune.tuner.request import TuneRequest
from moetune.tuner.session import run_session
from moetune.tuner.workers.messages import Limits
from moetune.tuner.workers.processes import Zygote
from tests.tuner.common import RULES, SHAPE, FakeTarget

FAKE = "tests.tuner.fake_gpu"


class Rig:
    """One zygote for many runs. `options` reach the workers that are forked from then on."""

    def __init__(self, target=FAKE, card=FAKE, rules=RULES):
        self.zygote, self.rules, self.options = Zygote(target, card), rules, {}
        fork = self.zygote.fork
        self.zygote.fork = lambda role, env: fork(
            role, env | {"FAKE_GPU": json.dumps(self.options)}
        )

    def patched_rules(self):
        target = FakeTarget(self.rules, lambda *_: self.options.get("revision", "one"))
        return mock.patch.dict("moetune.targets._loaded", native=target)

    def tune(self, store, limits=None, progress=None, **request):
        self.zygote.ready(300)
        with self.patched_rules():
            request = TuneRequest(**{"shape": SHAPE, "tokens": (4,), "trials": 100} | request)
            with closing(GpuBackend(request, self.zygote, limits or Limits())) as backend:
                return run_session(backend, request, store, time.monotonic(), progress)

    def close(self):
        self.zygote.close()


if __name__ == "__main__":
    # A test run that a shell started in the background inherits SIGINT as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with closing(Rig()) as rig, Store(sys.argv[1]) as store:
        rig.options = json.loads(sys.argv[2])
        rig.tune(store, tokens=(4, 8))
