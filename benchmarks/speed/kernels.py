"""The kernels against their peers and the hardware limits. AEDFAST_SIMD selects the tier."""

import numpy as np
from joblib import cpu_count

from aedfast._core import _runtime
from benchmarks import data, workloads
from benchmarks.harness import (
    format_duration,
    format_number,
    format_table,
    measure_best_time,
    measure_interleaved,
)

SPEEDUP_HEADER = ["Against the fastest peer", "Against the fastest library"]


def measure_hardware_limits():
    """Return floating-point operations per second and bytes read per second, on every core."""
    n_threads, values = cpu_count(), np.ones(50_000_000, np.float32)
    n_flops = _runtime.run_multiply_adds(10**6, n_threads)
    fma_seconds = measure_best_time(
        lambda: _runtime.run_multiply_adds(10**6, n_threads), min_seconds=0.1
    )
    read_seconds = measure_best_time(
        lambda: _runtime.sum_values(values, n_threads), min_seconds=0.05
    )
    return n_flops / fma_seconds, values.nbytes / read_seconds


def time_workload(workload):
    """Return aedfast's seconds, and the cells under ``SPEEDUP_HEADER``."""
    all_peers = workload.peers | (workload.blocked_peers or {})
    # BLAS threads spin after a peer returns, so each measurement must outlast them.
    seconds, *peer_times = measure_interleaved(
        workload.function, *all_peers.values(), rounds=3, min_seconds=0.25
    )
    peer_seconds = dict(zip(all_peers, peer_times, strict=True))
    fastest = (min(names, key=peer_seconds.get) for names in (all_peers, workload.peers))
    return seconds, [f"{format_number(peer_seconds[name] / seconds)}x {name}" for name in fastest]


def measure_targets():
    mixes = {"real": data.make_soundscapes("scapes-dev"), "random": None}
    results, limits = [], []
    for name, (make_workload, _, _) in workloads.TARGETS.items():
        for input_name, mix in mixes.items():
            workload = make_workload(workloads.InputSource(mix))
            limits.append(measure_hardware_limits())  # repeated: a low limit inflates efficiency
            sizes = workload.n_items, workload.n_flops, workload.n_bytes
            results.append((name, input_name, *sizes, *time_workload(workload)))
    peak_flops, peak_bandwidth = np.max(limits, axis=0)
    rows = []
    for name, input_name, n_items, n_flops, n_bytes, seconds, speedups in results:
        bound, limit = max((n_flops / peak_flops, "FMA"), (n_bytes / peak_bandwidth, "memory"))
        throughput = f"{float(f'{n_items / seconds:.3g}'):,.0f}"
        rows.append([name, input_name, throughput, f"{bound / seconds:.0%} of {limit}", *speedups])
    caption = (
        f"{_runtime.TIERS[_runtime.TIER]}: {format_number(peak_flops / 1e9)} GFLOP/s, "
        f"{format_number(peak_bandwidth / 1e9)} GB/s"
    )
    header = ["Workload", "Input", "Per second", "Fraction of limit", *SPEEDUP_HEADER]
    return f"{caption}\n\n{format_table(header, rows)}"


def measure_other_shapes():
    rows = []
    for name, make_workload in workloads.OTHER_SHAPES.items():
        seconds, speedups = time_workload(make_workload(workloads.InputSource(None)))
        rows.append([name, format_duration(seconds), *speedups])
    return format_table(["Workload", "Time", *SPEEDUP_HEADER], rows)


TABLES = {"targets": measure_targets, "other_shapes": measure_other_shapes}
