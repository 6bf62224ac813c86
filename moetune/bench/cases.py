"""The cases that the benchmarks run by default."""

from moetune import spec
from moetune.spec import Shape

DTYPE = "bf16"
REFERENCE_LAYERS = (Shape(128, 8, 2048, 1024), Shape(256, 8, 2048, 1024))
REFERENCE_TOKENS = (512, 2048, 4096)
OTHER_TOKENS = (1, 64, 512, 4096)  # for a layer that the user names
GPT_OSS_120B = Shape(128, 4, 2880, 2880, "mxfp4")

# T, H, E and top-k, with the layers of Kimi K2, DeepSeek-V3 and two of 128 experts.
PERMUTES = tuple(
    (tokens, hidden, experts, 8)
    for hidden, experts in ((7168, 384), (7168, 256), (7168, 128), (3072, 128))
    for tokens in (1, 32, 512, 4096)
)

# The layer whose down GEMM is run, T, and how the sizes of the groups are distributed.
PADDED_GEMMS = tuple(
    (Shape(experts, 8, 2048, 2048), tokens, sizes)
    for experts, tokens, sizes in (
        (128, 512, "uniform"), (128, 2048, "uniform"), (256, 512, "uniform"),
        (256, 2048, "uniform"), (256, 4096, "uniform"), (256, 2048, "exponential"),
    )
)  # fmt: skip

LAYOUTS = tuple(layout.upper() for layout in spec.LAYOUTS)  # how B is stored
# G groups of M rows each, times [K, N]: G, M, N, K.
GROUPED_GEMMS = (
    (8, 512, 4096, 4096), (8, 1024, 4096, 4096), (16, 512, 2048, 2048), (16, 1024, 4096, 4096),
    (32, 256, 4096, 4096), (64, 128, 2048, 2048), (128, 64, 1024, 1024),
)  # fmt: skip
