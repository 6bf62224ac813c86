"""One description of a GEMM's tile, to which a target can map its configs."""


class TileFeatures:
    """Says how a target's configs cut its GEMMs into tiles."""
