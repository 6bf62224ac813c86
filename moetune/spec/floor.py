"""The physical floor of a computation: the time that its FLOPs or its bytes alone would take."""

# A time below this share of the floor is not believed. The margin is for bytes that stay in cache.
FLOOR_MARGIN = 0.8


def floor_us(flops: float, moved_bytes: float, tflops: float, bandwidth_gbs: float) -> float:
    return max(flops / (tflops * 1e6), moved_bytes / (bandwidth_gbs * 1e3))
