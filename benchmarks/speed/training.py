"""The CPU time and memory of ``aedfast train`` with the default method."""

from functools import partial

from benchmarks import data
from benchmarks.harness import format_duration, format_table, measure_command


def measure_training(mix_name, title):
    mix = data.make_soundscapes(mix_name)
    usage = measure_command("train", mix / "audio", "--labels", mix / "weak.tsv")
    sizes = f"{usage.peak_megabytes:.0f} MB", f"{usage.output_megabytes:.1f} MB"
    row = [title, format_duration(usage.cpu_seconds), *sizes]
    return format_table(["`aedfast train`", "CPU time", "Peak memory", "Model"], [row])


TABLES = {
    "soundscapes": partial(measure_training, "scapes", "500 recordings, 4 h"),
    "long_mix": partial(measure_training, "scapes-22h", "457 recordings, 22 h"),
}
