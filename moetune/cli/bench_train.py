"""`moetune bench train`."""

from moetune.cli.bench import (
    _OUT,
    Out,
    Peers,
    Shapes,
    Tokens,
    _layers,
    _measuring,
    _names,
    _publish,
)
from moetune.cli.options import Db, Json
from moetune.cli.shape import ShapeFlags, with_shape
from moetune.spec import Shape

LAYERS = (Shape(128, 8, 2048, 768), Shape(8, 2, 4096, 3584))
TOKENS = "8192"


@with_shape
def train(
    shape: ShapeFlags,
    shapes: Shapes = None,
    tokens: Tokens = None,
    peers: Peers = None,
    db: Db = None,
    out: Out = _OUT,
    as_json: Json = False,
) -> None:
    """The layer's forward and backward passes, and the memory kept between them.

    Peers: torch, sonicmoe, liger. The last two tune themselves first, for minutes.
    """
    chosen, counts = _layers(shape, shapes, tokens or TOKENS)
    layers = chosen if shapes or shape.given else LAYERS
    with _measuring("train", out) as plain:
        import moetune
        from moetune.bench.train import TrainReport, check_layers, memory_table, run

        check_layers(layers)
        if db is not None:
            moetune.configure(db)
        report = TrainReport(plain.benchmark, plain.card, plain.on_row)
        run(report, layers, counts, _names(peers))
    _publish(report, out, as_json, memory_table(report))
