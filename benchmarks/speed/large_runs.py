"""Throughput, memory and scaling on many or long files."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import batched
from pathlib import Path

from joblib import cpu_count
lazy from distributed import Client

import aedfast
from benchmarks import corpora, data, peer_pipelines
from benchmarks.harness import (
    format_duration,
    format_number,
    format_table,
    measure_command,
    measure_interleaved,
)
from tests.cluster import start_cluster


def get_directory():
    directory = data.get_generated_directory() / "throughput"
    directory.mkdir(exist_ok=True)
    return directory


def list_recordings(mix_name="scapes"):
    return corpora.list_recordings(data.make_soundscapes(mix_name))


def convert_recordings(suffix, sample_rate, count):
    directory = get_directory() / "formats"
    return corpora.convert_recordings(
        data.make_soundscapes(), directory, suffix, sample_rate, count
    )


def make_clips(count):
    return corpora.make_clips(data.make_soundscapes(), get_directory() / "clips", count)


def make_long_file(hours):
    return corpora.make_long_file(data.make_soundscapes(), get_directory(), 3600 * hours)


@cache
def train_encoder():
    """Return the path of an encoder. Each run retrains, since the code may have changed."""
    path = get_directory() / "encoder.aed"
    aedfast.Encoder().fit(list_recordings()).save(path)
    return path


@cache
def train_detector():
    path = get_directory() / "detector.aed"
    aedfast.Detector().fit(corpora.read_tags(data.make_soundscapes())).save(path)
    return path


def load_estimators():
    return {
        "`Encoder`": aedfast.Encoder.load(train_encoder()),
        "`Detector`": aedfast.load(train_detector()),
    }


def scan_files(estimator, paths, n_threads=None):
    """Scan the files, and return their total duration in seconds."""
    return sum(result.seconds for result in estimator.set_params(n_threads=n_threads).scan(paths))


def compare_encoder(encoder, inputs, peers, ratio_format):
    """Tabulate the encoder's throughput, and the relative time of each ``peer(paths)``."""
    rows = []
    for name, paths in inputs.items():
        audio_seconds = scan_files(encoder, paths)
        functions = [partial(function, paths) for function in (encoder.transform, *peers.values())]
        seconds, *peer_times = measure_interleaved(*functions, rounds=3)
        ratios = [format(peer_seconds / seconds, ratio_format) for peer_seconds in peer_times]
        rows.append([name, f"{format_number(audio_seconds / seconds)}x", *ratios])
    return format_table(["Input", "Times real time", *peers], rows)


def measure_encoding():
    inputs = {
        "16 kHz WAV, 30 s each": list_recordings()[:240],
        "16 kHz WAV, 3 min each": list_recordings("scapes-22h")[:40],
        "44.1 kHz WAV, 30 s each": convert_recordings("wav", 44_100, 120),
        "16 kHz WAV, 1 s each": make_clips(1500),
    }
    encoder = aedfast.Encoder.load(train_encoder())
    mixtures = peer_pipelines.fit_mixtures(encoder, list_recordings())
    with peer_pipelines.open_process_pool() as map_paths:
        peer = partial(map_paths, partial(peer_pipelines.compute_fisher_vector, mixtures))
        peers = {"Speed-up over librosa + scikit-learn + scikit-image": peer}
        return compare_encoder(encoder, inputs, peers, ".1f")


def measure_compressed_files():
    inputs = {
        f"{suffix.upper()}, {rate / 1000:g} kHz": convert_recordings(suffix, rate, 24) * 3
        for rate in (16_000, 44_100)
        for suffix in ("flac", "mp3", "mp4")
    }
    decode_file = peer_pipelines.decode_file
    with peer_pipelines.open_process_pool() as map_paths, ThreadPoolExecutor(cpu_count()) as pool:
        peers = {
            "Of the speed of decoding alone, in processes": partial(map_paths, decode_file),
            "The same, on threads": lambda paths: list(pool.map(decode_file, paths)),
        }
        return compare_encoder(aedfast.Encoder.load(train_encoder()), inputs, peers, ".0%")


def measure_threads():
    inputs = {"one file of an hour": [make_long_file(1)], "one-second clips": make_clips(4000)}
    rows = []
    for estimator_name, estimator in load_estimators().items():
        for input_name, paths in inputs.items():
            scan = partial(scan_files, estimator, paths)
            audio_seconds = scan()
            times = measure_interleaved(partial(scan, n_threads=1), scan, rounds=3)
            cells = [f"{format_number(audio_seconds / seconds)}x" for seconds in times]
            rows.append([f"{estimator_name}, {input_name}", *cells])
    return format_table(["Times real time", "One thread", "Every core"], rows)


def measure_memory():
    rows = []
    for hours in (1, 10):
        usage = measure_command("detect", train_detector(), make_long_file(hours))
        peak = f"{usage.peak_megabytes:.0f} MB"
        rows.append([f"{hours} h", format_duration(usage.seconds), peak])
    return format_table(["`aedfast detect` on one file", "Time", "Peak memory"], rows)


def measure_file_count_scaling():
    """Ten small runs cover the same files as the large run, and their times are averaged."""
    paths, rows = make_clips(100_000), []
    batches = list(batched(paths, 10_000, strict=True))
    for path in paths * 2:  # the page cache makes a file's first two reads slower
        path.read_bytes()
    for name, estimator in load_estimators().items():
        scan_files(estimator, batches[0])
        inputs = *batches[:5], paths, *batches[5:]
        times = measure_interleaved(
            *(partial(scan_files, estimator, batch) for batch in inputs), rounds=1
        )
        large, small = times.pop(5), sum(times) / len(batches)
        rows.append([name, format_duration(small), format_duration(large), f"{large / small:.1f}x"])
    return format_table(["One-second clips", "10,000", "100,000", "Ratio"], rows)


def measure_dask():
    paths, rows = list_recordings("scapes-22h"), []

    def scan_on_cluster(estimator):
        with aedfast.cluster(client):
            scan_files(estimator, paths)

    with (
        tempfile.TemporaryDirectory() as directory,
        start_cluster(Path(directory)) as (address, _),
        Client(address) as client,
    ):
        client.wait_for_workers(2)
        for name, estimator in load_estimators().items():
            local, remote = measure_interleaved(
                partial(scan_files, estimator, paths), partial(scan_on_cluster, estimator), rounds=2
            )
            overhead = f"{remote / local - 1:+.0%}"
            rows.append([name, format_duration(local), format_duration(remote), overhead])
    return format_table(["22 hours in 457 files", "Threads", "Two Dask workers", "Overhead"], rows)


def measure_resources():
    """CPU time and output size are extrapolated from 22 hours."""
    audio, scale, rows = data.make_soundscapes("scapes-22h") / "audio", 1000 / 22, []
    models = {"encode": train_encoder(), "tag": train_detector(), "detect": train_detector()}
    for command, model in models.items():
        usage = measure_command(command, model, audio)
        rows.append(
            [
                f"`aedfast {command}`",
                f"{format_number(usage.cpu_seconds * scale / 60)} min",
                f"{usage.peak_megabytes:.0f} MB",
                f"{format_number(usage.output_megabytes * scale)} MB",
            ]
        )
    return format_table(["1,000 hours of 16 kHz WAV", "CPU time", "Peak memory", "Output"], rows)


TABLES = {
    "encoding": measure_encoding,
    "compressed": measure_compressed_files,
    "threads": measure_threads,
    "memory": measure_memory,
    "file_count": measure_file_count_scaling,
    "dask": measure_dask,
    "resources": measure_resources,
}
