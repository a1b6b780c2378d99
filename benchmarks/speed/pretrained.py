"""The default method against BirdNET 2.4. benchmarks/birdnet.py says what to install."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from joblib import cpu_count

import aedfast
from benchmarks.accuracy import datasets, scoring
from benchmarks.harness import format_number, format_table, measure_interleaved
lazy from benchmarks import birdnet

N_FILES, FILE_SECONDS = 8, 60


def measure_throughput():
    """Both use every core. BirdNET's time excludes decoding, window overlap and a classifier."""
    embed_windows = partial(birdnet.embed, sample_rate=birdnet.SAMPLE_RATE)
    examples = datasets.load_nips4b()
    detector = scoring.fit_detector(aedfast.Detector(), examples)
    samples, sample_rate = datasets.concatenate_examples(examples).audio
    signals = np.resize(samples, (N_FILES, FILE_SECONDS * sample_rate))
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(cpu_count()) as pool:
        paths = [Path(directory, f"{index}.wav") for index in range(N_FILES)]
        for path, signal in zip(paths, signals, strict=True):
            soundfile.write(path, signal, sample_rate)
        windows = [birdnet.read_windows(path, hop_seconds=3) for path in paths]
        functions = {
            "aedfast, from files to events": lambda: list(detector.scan(paths)),
            "BirdNET 2.4, embeddings alone": lambda: list(pool.map(embed_windows, windows)),
        }
        times = measure_interleaved(*functions.values(), rounds=2, min_seconds=0.5)
    rows = [
        [name, format_number(N_FILES * FILE_SECONDS / seconds)]
        for name, seconds in zip(functions, times, strict=True)
    ]
    return format_table(["44.1 kHz WAV", "Times real time"], rows)


TABLES = {"throughput": measure_throughput}
