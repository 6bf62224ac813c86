"""Run a tuned layer in fresh processes, through HTTP and from an exported file, and check it.

    python benchmarks/stored_configs.py --db tuned.db --shape 128,8,2048,1024

Exits with 1 unless, at every stored token count, the op takes the stored config and its output
matches the reference.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import moetune
from moetune.tuner.request import parse_shape

MOETUNE = (sys.executable, "-m", "moetune")


def check(source: str, db: str, shape_text: str) -> bool:
    import torch

    from moetune.db.store import Store
    from moetune.kernels import checks
    from moetune.ops import reference
    from moetune.spec import Key
    from moetune.targets import NATIVE, get_target
    from moetune.tuner.routing import Routing
    from moetune.tuner.workers.workload import Workloads

    shape, device = parse_shape(shape_text), checks.current_device()
    moetune.configure(source)
    with Store(db, create=False) as store:
        entries = store.table(device.name).entries
    layer = Key.of(device.name, shape, 1).layer
    stored = {e.key.tokens: e.config for e in entries if e.key.layer == layer}
    if not stored:
        print(f"{db} holds no native rows of this layer for {device.name}")
    place = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    workloads = Workloads(shape, Routing(), 1, device, place)
    passed, native = bool(stored), get_target(NATIVE)
    for tokens, config in stored.items():
        x = workloads[tokens].calls[-1]
        options = {"activation": shape.activation, "w_down_scale": x.w_down_scale}
        found = moetune.explain(x.w_down, shape.top_k, tokens, **options)
        operands = (x.hidden, x.w_up, x.w_down, x.topk_weights, x.topk_ids)
        out = moetune.fused_experts(*operands, w_gate_up_scale=x.w_up_scale, **options)
        error = reference.output_error(out, workloads[tokens].expected)
        right = (found.match, found.source) == ("exact", source)
        right = right and native.brief(shape, found.config) == native.brief(shape, config)
        right = right and error <= shape.weights.tolerance
        verdict = "ok" if right else "FAILED"
        print(f"{verdict} T={tokens} {found.match} from {found.source}, error {error:.2g}")
        passed = passed and right
    return passed


def check_both(db: str, shape_text: str) -> bool:
    serve = [*MOETUNE, "serve", "--db", db, "--port", "0", "--json"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serve, stdout=subprocess.PIPE) as service,
    ):
        try:
            table = str(Path(folder, "table.json"))
            export = [*MOETUNE, "export", "--db", db, "--format", "json", "--out", table]
            subprocess.run(export, check=True, stdout=sys.stderr)
            url = json.loads(service.stdout.readline())["url"]
            # With no snapshot and no local database, a config can come only from the source.
            env = os.environ | {"MOETUNE_CACHE_DIR": folder, "MOETUNE_DB": f"{folder}/none.db"}
            command = [sys.executable, __file__, "--db", db, "--shape", shape_text, "--source"]
            children = [subprocess.Popen([*command, source], env=env) for source in (url, table)]
            return [child.wait() for child in children] == [0, 0]
        finally:
            service.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", required=True)
    parser.add_argument("--shape", default="128,8,2048,1024", metavar="E,TOP_K,H,F[,DTYPE[,ACT]]")
    parser.add_argument("--source", help="check only this source, in this process")
    args = parser.parse_args()
    if args.source:
        sys.exit(not check(args.source, args.db, args.shape))
    sys.exit(not check_both(args.db, args.shape))


if __name__ == "__main__":
    main()
