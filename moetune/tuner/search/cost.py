"""A physical model of a grouped GEMM's time: padding, waves, bytes, occupancy and registers.

Three limits compete: memory traffic, the busiest SM's work, and the chain of load latencies that
too few resident tiles cannot hide. The time is a soft maximum of the three.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moetune.ops import get_op
from moetune.spec import Device, Shape
from moetune.targets.tiles import Gemm
from moetune.tuner.search.columns import Floats, KernelColumns

# For a GPU whose datasheet we lack: one SM's rates, between an A100's and an H100's.
_TFLOPS_PER_SM = 5.0
_BANDWIDTH_GBS_PER_SM = 20.0
_REGISTERS_PER_LANE = 2048
_REGISTERS_PER_THREAD = 255
_THREADS_PER_SM = 2048
_ROUTES_PER_LAUNCH = 8192  # that a scheduler sorts in the time of a launch
# No sweep records these choices, so they are not fitted.
_SPLIT_LAUNCHES = 1.5  # a second kernel adds the parts, and starts while the first ends
_OVERLAPPED_STORE = 0.5
_SCATTERED_WRITE = 0.5  # with the combine that it saves
_COMPACT_WRITE = 0.7  # with what it saves the combine
_MERGED_DOWN = 0.95  # with what it saves the up GEMM
# To widen a 4-bit weight on one SM, from the H100's times at small T.
_WIDEN_NS_ON_HOPPER = 0.02
_WIDEN_NS = 0.05


@dataclass(frozen=True)
class Constants:
    """What a fit may adjust. All are positive; the defaults are estimates from the hardware."""

    dram_excess: float = 0.08  # share of time beyond that at the datasheet's bandwidth
    burst_bytes: float = 4.0  # lost for each contiguous run of weights that a tile reads
    write_scale: float = 1.0  # cost of a byte written over that of one read
    cache_share: float = 0.4  # of the L2 that holds what tiles share
    miss_scale: float = 0.7  # of the re-reads beyond that which cost memory time
    wide_mma_excess: float = 0.25  # likewise for its FLOPs, with warp-group instructions
    narrow_mma_excess: float = 1.2  # and with per-warp instructions
    load_ns_per_kib: float = 18.0  # from the L2 into one SM
    padding_load: float = 0.4  # cost of a masked row over that of a real one
    operand_ns_per_kib: float = 4.0  # from shared memory into registers
    step_ns_per_warp: float = 5.0  # barriers and addresses, in each step along K
    store_ns_per_kib: float = 25.0
    tile_ns_per_warp: float = 15.0
    latency_ns: float = 550.0  # of a load that nothing hides
    serial_step_ns: float = 40.0  # a step's barriers, which only other tiles can hide
    serial_mma_ns: float = 10.0  # likewise, each per-warp instruction in a chain along K
    wide_depth: float = 0.6  # loads in flight with two stages
    narrow_depth: float = 1.0
    start_ns: float = 1500.0  # from a program's start to its first operands
    serial_store: float = 1.0  # weight of the store in a tile's own chain
    spill_scale: float = 6.0
    tail_waves: float = 0.5  # how much of the last wave's idle time is lost
    launch_us: float = 3.0
    sm_sharpness: float = 3.0  # exponents of the soft maxima
    step_sharpness: float = 2.0
    sharpness: float = 4.0
    tma_issue: float = 0.6  # load and step costs with descriptors, over those with pointers
    persistent_start: float = 0.4  # start cost in a persistent loop, over that of a new program
    persistent_gather: float = 1.2  # step cost when that loop also gathers its rows
    specialized_step: float = 0.9  # step cost with producer and consumer warps
    specialized_gaps: float = 0.4  # and their start and store costs


class Cost(NamedTuple):
    """A prediction for each choice."""

    time_us: Floats
    shares: Floats  # [3, choices]: the parts of the time due to memory, SM work and latency
    resident: Floats  # tiles on an SM at once


def peak_rates(device: Device, shape: Shape) -> tuple[float, float]:
    """FLOPs and bytes per microsecond."""
    tflops = device.tflops or _TFLOPS_PER_SM * device.sm_count
    bandwidth_gbs = device.bandwidth_gbs or _BANDWIDTH_GBS_PER_SM * device.sm_count
    return tflops * 1e6 * shape.weights.flops_multiple, bandwidth_gbs * 1e3


def predict(tiles: KernelColumns, device: Device, shape: Shape, tokens: int, c: Constants) -> Cost:
    """The time of the GEMMs that these choices configure; the scheduler's if there are none."""
    costs = [_Gemm(name, tiles, device, shape, tokens, c).cost() for name in tiles.gemms]
    if not costs:
        ones = np.ones(tiles.size)
        sort_us = c.launch_us * (1 + tokens * shape.top_k / _ROUTES_PER_LAUNCH)
        return Cost(sort_us * ones, np.zeros((3, tiles.size)), ones)
    time_us = np.sum([cost.time_us for cost in costs], axis=0)
    shares = np.sum([cost.shares * cost.time_us for cost in costs], axis=0) / time_us
    return Cost(time_us, shares, costs[0].resident)


def _soft_max(sharpness: float, *terms: Floats) -> Floats:
    total: Floats = np.sum(np.array(terms) ** sharpness, axis=0) ** (1 / sharpness)
    return total


class _Gemm:
    """One of a layer's two GEMMs, or a bare one, under every choice at once."""

    def __init__(
        self,
        name: Gemm,
        tiles: KernelColumns,
        device: Device,
        shape: Shape,
        tokens: int,
        c: Constants,
    ) -> None:
        self.tiles, self.device, self.c = tiles, device, c
        self.flops_per_us, self.bytes_per_us = peak_rates(device, shape)
        self.itemsize, self.scaled = shape.weight_itemsize, shape.weights.fp8_activations
        self.operand_bytes = shape.weights.operand_bits / 8
        self.m, self.n, self.k = tiles["block_m"], tiles["block_n"], tiles["block_k"]
        self.rows = shape.local_routes(tokens)
        up, self.gathers = name != Gemm.DOWN, name == Gemm.UP
        self.width, self.depth = (shape.up_width, shape.hidden) if up else (shape.hidden, shape.ffn)
        self.input_rows = tokens if up else self.rows
        sizes, which = np.unique(self.m, return_inverse=True)
        counts = [get_op(shape.op).row_tiles(shape, tokens, size) for size in sizes.tolist()]
        self.row_tiles = np.array(counts)[which]
        self.experts = get_op(shape.op).row_tiles(shape, tokens, tokens)
        self.column_tiles = np.ceil(self.width / self.n)
        self.split = tiles["splits"]
        self.per_sm = self.row_tiles * self.column_tiles * self.split / device.sm_count
        # Warp-group instructions need 64 on their first side, and read shared memory directly.
        # A gated GEMM of our own multiplies by the gate and the up half of its tile in turn.
        self.halves = 2 if tiles.gemms == (Gemm.UP,) and shape.gated else 1
        first_side = np.where(tiles["swap"] > 0, self.n / self.halves, self.m)
        self.ragged = tiles["specialized"] > 0
        # The Hopper kernel for 4-bit weights has no producer warps.
        self.widens = bool(shape.weights.code)
        self.specialized = self.ragged & (not self.widens)
        self.looping = (tiles["persistent"] > 0) & ~self.specialized
        self.wide = (first_side >= 64) & (device.capability // 10 in (9, 10))

    def cost(self) -> Cost:
        c = self.c
        slots, spill = self._occupancy()
        resident = np.clip(self.per_sm, 1, slots)
        busy_us, chain_us = self._tile_us(1 + c.spill_scale * spill)
        terms = np.array([
            self._memory_us(resident * self.device.sm_count),
            self._waves(self.per_sm) * busy_us,
            self._waves(self.per_sm / slots) * chain_us,
        ])  # fmt: skip
        # A direct kernel does nothing but stream each route's weights.
        direct = self.m == 1
        route_bytes = self.width * self.depth * self.itemsize
        terms[0, direct] = (1 + c.dram_excess) * self.rows * route_bytes / self.bytes_per_us
        terms[1:, direct] = 0
        total_us = _soft_max(c.sharpness, *terms)
        launches = np.where(self.split > 1, _SPLIT_LAUNCHES, 1)
        time_us = total_us * np.where(self.tiles["merged"] > 0, _MERGED_DOWN, 1)
        return Cost(time_us + launches * c.launch_us, (terms / total_us) ** c.sharpness, resident)

    def _waves(self, exact: Floats) -> Floats:
        """Tiles drift apart over many waves, so that only the first few round up sharply."""
        idle = 0.5 + (np.ceil(exact) - exact - 0.5) / np.maximum(exact, 1)
        lost = self.c.tail_waves + (1 - self.c.tail_waves) / np.maximum(exact, 1) ** 2
        waves: Floats = np.maximum(exact + lost * idle, 1)
        return waves

    def _occupancy(self) -> tuple[Floats, Floats]:
        """How many programs fit on an SM, and the share of registers that spill."""
        tiles, m, n = self.tiles, self.m, self.n
        threads = self.device.warp_size * tiles["warps"]
        stage_bytes = (m * self.operand_bytes + n * self.itemsize) * self.k
        # FP8 adds each step's product on its own, so it waits for it, in a second accumulator.
        scaled = self.scaled
        accumulator = m * n / threads * (2 if scaled else 1)
        pointers = stage_bytes / 16 / threads * np.where(tiles["tma"] > 0, 0.5, 2)
        registers = 40 + accumulator + pointers + np.where(self.wide, 0, 16)
        file = _REGISTERS_PER_LANE * self.device.warp_size
        limit = np.minimum(_REGISTERS_PER_THREAD, file / threads)
        slots = np.minimum.reduce([
            (self.device.smem_bytes + 1024) // (tiles.smem_bytes + 1024),
            file // (np.minimum(registers, limit) * threads),
            _THREADS_PER_SM // threads,
        ])  # fmt: skip
        slots = np.where(self.specialized, np.minimum(slots, 8 // tiles["warps"]), slots)
        # Specialized FP8 holds the product of only half a tile.
        spill = np.maximum(registers / limit - 1, 0) * ~(self.specialized & scaled)
        return np.maximum(slots, 1), spill

    def _tile_us(self, slowdown: Floats) -> tuple[Floats, Floats]:
        """How long a tile keeps its SM busy, and how long it would take with the SM to itself."""
        tiles, c, n, k = self.tiles, self.c, self.n, self.k
        warps, specialized = tiles["warps"], self.specialized
        real_m = self.rows / self.row_tiles
        # The specialized kernel pads rows to the next multiple of 32, not to the whole tile.
        m = np.where(self.ragged, np.minimum(self.m, np.maximum(real_m + 16, 32)), self.m)
        kib_per_row = k * self.operand_bytes / 1024
        issue = np.where(tiles["tma"] > 0, c.tma_issue, 1)
        scale = 1 + np.where(self.wide, c.wide_mma_excess, c.narrow_mma_excess)
        mma_ns = 2e3 * m * n * k * scale * self.device.sm_count / self.flops_per_us
        loaded_rows = n * self.itemsize / self.operand_bytes + real_m
        load_ns = c.load_ns_per_kib * kib_per_row * (loaded_rows + c.padding_load * (m - real_m))
        # Without warp-group instructions, each warp reads its own operands from shared memory.
        operand_rows = np.where(self.wide, m + n, 2 * np.sqrt(m * n * warps))
        issue_ns = c.operand_ns_per_kib * kib_per_row * operand_rows
        issue_ns = issue_ns + c.step_ns_per_warp * warps * issue
        if self.widens:
            issue_ns = issue_ns + n * k * np.where(self.ragged, _WIDEN_NS_ON_HOPPER, _WIDEN_NS)
        step_ns = _soft_max(c.sm_sharpness, mma_ns, load_ns, issue_ns) * slowdown
        step_ns *= np.where(specialized, c.specialized_step, 1)
        step_ns *= np.where(self.looping & self.gathers, c.persistent_gather, 1)
        serial_ns = c.serial_step_ns + ~self.wide * c.serial_mma_ns * self.halves * k / 16
        in_flight = tiles["stages"] - 2 + np.where(self.wide, c.wide_depth, c.narrow_depth)
        wait_ns = c.latency_ns / np.maximum(in_flight, 0.5)
        steps = np.ceil(self.depth / k / self.split)
        store_ns = c.store_ns_per_kib * m * n / 512 + c.tile_ns_per_warp * warps
        store_ns *= np.where(tiles["overlap"] > 0, _OVERLAPPED_STORE, 1)
        gaps = np.where(specialized, c.specialized_gaps, 1)
        start_ns = c.start_ns * np.where(self.looping, c.persistent_start, 1)
        chain_ns = steps * _soft_max(c.step_sharpness, step_ns + ~specialized * serial_ns, wait_ns)
        chain_ns = chain_ns + gaps * (start_ns + c.serial_store * store_ns)
        return (steps * step_ns + gaps * store_ns) / 1e3, chain_ns / 1e3

    def _memory_us(self, running: Floats) -> Floats:
        """Each byte once, and again for as far as the tile order overflows the L2."""
        c, row_bytes = self.c, self.depth * self.itemsize
        cache_bytes = c.cache_share * self.device.l2_bytes
        per_expert = self.row_tiles / self.experts
        # The running tiles form a rectangle: a group's rows, or more if they span the width.
        tall = np.minimum(
            np.maximum(self.tiles["group"], running / self.column_tiles), self.row_tiles
        )
        broad = np.clip(running / tall, 1, self.column_tiles)
        expert_bytes = self.width * row_bytes
        input_row_bytes = self.depth * self.operand_bytes
        input_bytes = tall * self.rows / self.row_tiles * input_row_bytes
        running_bytes = input_bytes + broad * self.n * row_bytes * np.maximum(tall / per_expert, 1)
        weight_reads = (per_expert - 1) / tall * _missed(expert_bytes + input_bytes, cache_bytes)
        input_reads = (self.column_tiles / broad - 1) * _missed(running_bytes, cache_bytes)
        run_bytes = self.k * self.itemsize * (1 + self.tiles["prefetch"])
        bursts = 1 + c.burst_bytes / np.minimum(run_bytes, row_bytes)
        written = np.where(self.tiles["scatter"] > 0, _SCATTERED_WRITE, 1)
        written = np.where(self.tiles["compact"] > 0, _COMPACT_WRITE, written)
        moved = (
            self.experts * expert_bytes * bursts * (1 + c.miss_scale * weight_reads)
            + input_row_bytes * (self.input_rows + self.rows * c.miss_scale * input_reads)
            + self.rows * self.width * 2 * c.write_scale * written
        )
        memory_us: Floats = (1 + c.dram_excess) * moved / self.bytes_per_us
        return memory_us


def _missed(working_bytes: Floats, cache_bytes: float) -> Floats:
    """The share of re-reads that miss a cache."""
    return 1 - 1 / (1 + (working_bytes / cache_bytes) ** 2)
