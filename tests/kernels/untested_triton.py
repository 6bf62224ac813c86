"""Compiles a large layer for an H100 under a Triton that has changed, and prints what happened.

A script, because a process that has the interpreter switched on cannot compile.
"""

import json
import warnings
from unittest import mock

from moetune.kernels import triton_api
from moetune.runtime import doctor
from moetune.spec import Shape
from moetune.spec.devices import find_device
from moetune.targets import get_target
from tests.kernels.offline import call_layer, compiling_for

H100 = find_device("NVIDIA H100 80GB HBM3")

if __name__ == "__main__":
    triton_api.IS_TESTED = False
    shape = Shape(128, 8, 2048, 768)
    config = get_target("native").default_config(H100, shape, 4096)
    assert config["up_specialized"]
    with warnings.catch_warnings(record=True) as caught, compiling_for(H100) as kernels:
        warnings.simplefilter("always")
        call_layer(shape, 4096, config)
        call_layer(shape, 4096, config)
    with mock.patch.object(doctor, "local_device", lambda: H100):
        problems = doctor.examine(None, None, None).problems
    found = {
        "kernels": sorted({kernel.name for kernel in kernels}),
        "warnings": [str(one.message) for one in caught if "Hopper" in str(one.message)],
        "problems": [problem.what for problem in problems if "Hopper" in problem.what],
    }
    print(json.dumps(found))
