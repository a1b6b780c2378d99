"""The review page's latency on 1,000 hours of 48 kHz WAV files."""

import html
import re
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
import soundfile

from aedfast.review.history import ClassExamples
from aedfast.search.queries import QueryInterval
from benchmarks import corpora, data
from benchmarks.harness import format_duration, format_table, time_call
from benchmarks.indexes import tile_index
from benchmarks.speed.search import build_temporary_index
from tests.review.serving import serve_review

N_BROWSER_CONNECTIONS = 6
N_TIMED_BATCHES = 5


def measure_batch_latency(hours=1000, verdict_counts=(48, 400)):
    """Time a batch's last verdict, the next batch, its images and its first sound, over HTTP."""
    rng, times, rows = np.random.default_rng(0), [], []

    def advance_batch(last_clip):
        client.post("cells", clip=last_clip, labels=["a"])
        client.post_verdict(last_clip, str(rng.integers(2)))
        client.post("cells", clip=last_clip, labels=["a"])
        batch = client.post("batch", label="a", passed=[])
        sources = re.findall(r'src="(.*?)"', html.unescape(batch["cards"]))
        # The example's image, the first card's image and sound, and the other images.
        responses = pool.map(client.request, sources[:1] + sources[2:4] + sources[4::2])
        assert {response.status for response in responses} == {200}
        return batch["clips"]

    mix = data.make_soundscapes()
    with build_temporary_index(mix) as source, ThreadPoolExecutor(N_BROWSER_CONNECTIONS) as pool:
        directory = source.path.parent
        paths = corpora.list_recordings(mix)[:9]
        samples = np.concatenate([soundfile.read(path, dtype="int16")[0] for path in paths])
        soundfile.write(directory / "hour.wav", np.resize(samples, 3600 * 48_000), 48_000)
        index = tile_index(source, directory / "large.idx", hours, hours, directory / "hour.wav")
        examples = {"a": ClassExamples([QueryInterval(index.recordings()[0].path, 3, 5)])}
        with serve_review(index, directory / "verdicts.csv", examples) as client:
            clips = client.post("batch", label="a", passed=[])["clips"]
            for n_verdicts in range(len(clips), max(verdict_counts) + 1, len(clips)):
                for clip in clips[:-1]:
                    client.post_verdict(clip, str(rng.integers(2)))
                clips, seconds = time_call(advance_batch, clips[-1])
                times.append(seconds)
                if n_verdicts in verdict_counts:
                    recent = times[-N_TIMED_BATCHES:]
                    rows.append([n_verdicts, *map(format_duration, (median(recent), max(recent)))])
    return format_table(["Verdicts", "Median of the last five batches", "Slowest"], rows)


TABLES = {"latency": measure_batch_latency}
