"""``pytest benchmarks`` times aedfast and its peers, and prints the speed-ups.

    def test_sorting(compare_speed, select_size):
        values = np.random.default_rng(0).random(select_size(10_000_000, 100))
        peers = {"NumPy": lambda: np.sort(values)}
        compare_speed(lambda: sort(values), peers, min_speedup=2, target_speedup=5)

With ``--benchmark-disable`` everything runs once, on small inputs. No time is ever asserted.
"""

import pytest

from benchmarks import data
from benchmarks.harness import format_duration, format_number, format_table, measure_interleaved

HEADER = ["Benchmark", "aedfast", "Fastest peer", "Speed-up", "Minimum", "Target", ""]
ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--no-peers", action="store_true", help="time only aedfast")


@pytest.fixture(scope="session")
def select_size(pytestconfig):
    """``select_size(full, small)`` returns ``small`` under ``--benchmark-disable``."""
    return lambda full, small: small if pytestconfig.getoption("benchmark_disable") else full


@pytest.fixture(scope="session")
def make_mix(select_size):
    """``make_mix(name)`` returns a mix's directory: the tiny mix under ``--benchmark-disable``."""
    try:
        data.get_shared_directory()
    except data.MissingDataError as error:
        pytest.skip(str(error))
    return lambda name="scapes": data.make_soundscapes(select_size(name, "scapes-tiny"))


def _format_comparison(seconds, peer_seconds, min_speedup, target_speedup):
    fastest_peer = min(peer_seconds, key=peer_seconds.get)
    speedup, status = peer_seconds[fastest_peer] / seconds, ""
    if speedup < (min_speedup or 0):
        status = "BELOW MINIMUM"
    elif speedup < (target_speedup or 0):
        status = "below target"
    return [
        format_duration(seconds),
        f"{fastest_peer}, {format_duration(peer_seconds[fastest_peer])}",
        f"{format_number(speedup)}x",
        *(f"{bound:g}x" if bound else "" for bound in (min_speedup, target_speedup)),
        status,
    ]


@pytest.fixture
def compare_speed(benchmark, request):
    """``compare_speed(function, {name: peer})`` times each callable, and returns ``function()``.

    ``rounds`` fixes the number of calls, for a function that takes seconds.
    """

    def run_comparison(function, peers=None, *, min_speedup=None, target_speedup=None, rounds=None):
        result = benchmark.pedantic(function, rounds=rounds) if rounds else benchmark(function)
        if not peers or request.config.getoption("no_peers", False):
            return result
        if benchmark.disabled:
            for peer in peers.values():
                peer()
            return result
        min_seconds = 0 if rounds else float(request.config.getoption("benchmark_max_time")) / 4
        seconds, *peer_times = measure_interleaved(
            function, *peers.values(), rounds=rounds or 4, min_seconds=min_seconds
        )
        peer_seconds = dict(zip(peers, peer_times, strict=True))
        benchmark.extra_info["peer_seconds"] = peer_seconds
        cells = _format_comparison(
            min(seconds, benchmark.stats.stats.min), peer_seconds, min_speedup, target_speedup
        )
        name = request.node.name.removeprefix("test_")
        request.config.stash.setdefault(ROWS, []).append([name, *cells])
        return result

    return run_comparison


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash.get(ROWS, None):
        terminalreporter.section("comparison with peers, shortest times")
        terminalreporter.write_line(format_table(HEADER, rows))
