import io
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture
def audio_samples(working_directory):
    parts = [soundfile.read(path, dtype="int16")[0] for path in sorted(Path("unseen").iterdir())]
    return np.concatenate(parts[:3])


def parse_events(table):
    return sorted(line.split("\t")[1:] for line in table.splitlines()[1:])


def set_stdin(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 16000), ("a.wav", 16001), ("a.flac", 16000)])
def test_piped_file_gives_same_events_as_path(run, monkeypatch, audio_samples, name, rate):
    soundfile.write(name, audio_samples, rate)
    set_stdin(monkeypatch, Path(name).read_bytes())
    assert run("detect", "model.aed", "-", "-o", "e.tsv").status == 0
    piped, expected = (
        parse_events(Path("e.tsv").read_text()),
        parse_events(run("detect", "model.aed", name).out),
    )
    assert piped == expected != []
    assert "-\tdone\t" in Path("e.status.tsv").read_text()


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (44100, 1), (48000, 2)])
@pytest.mark.parametrize("max_read_bytes", [4001, 300_001])
def test_events_do_not_depend_on_read_sizes(
    run, monkeypatch, audio_samples, rate, channels, max_read_bytes
):
    class RandomSizeReader(io.BytesIO):
        def read1(self, size):
            return self.read(min(size, rng.integers(1, max_read_bytes)))

    rng = np.random.default_rng(0)
    samples = np.tile(audio_samples[np.arange(20 * rate) * 16000 // rate, None], channels)
    soundfile.write("a.wav", samples, rate)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(RandomSizeReader(samples.tobytes())))
    piped = run("detect", "model.aed", "-", "--raw-rate", rate, "--raw-channels", channels).out
    assert parse_events(piped) == parse_events(run("detect", "model.aed", "a.wav").out) != []


def test_raw_samples_require_raw_rate(run, monkeypatch, audio_samples):
    soundfile.write("a.wav", audio_samples, 16000)
    data = np.column_stack([0 * audio_samples, audio_samples]).tobytes()
    set_stdin(monkeypatch, data)
    raw = ["--raw-rate", 16000, "--raw-channels", 2, "--channel", 2]
    assert parse_events(run("detect", "model.aed", "-", *raw).out) == parse_events(
        run("detect", "model.aed", "a.wav").out
    )
    set_stdin(monkeypatch, bytes(100_000))
    status, _, err = run("detect", "model.aed", "-")
    assert (status, "--raw-rate" in err) == (2, True), err


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("rate", [16000, 32000])
def test_events_are_printed_before_eof_and_sigint_ends_input(run, audio_samples, rate):
    soundfile.write("a.wav", np.repeat(audio_samples, rate // 16000), rate)
    first = min(
        parse_events(run("detect", "model.aed", "a.wav").out), key=lambda row: float(row[1])
    )
    with subprocess.Popen(
        [sys.executable, "-m", "aedfast", "detect", "model.aed", "-"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdin.write(Path("a.wav").read_bytes()[: int(2 * rate * (float(first[1]) + 8))])
        process.stdin.flush()
        lines = process.stdout.readline() + process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0
    assert parse_events(lines.decode())[0][:3] == first[:3]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_signal_outside_read_ends_input(run, audio_samples):
    """A signal that is delivered to another thread never interrupts the read."""
    code = """
import signal, threading, time
from aedfast.cli import main
def interrupt():
    while signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        time.sleep(0.01)
    time.sleep(1)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt, daemon=True).start()
main(["detect", "model.aed", "-", "--raw-rate", "16000"])
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as process:
        process.stdin.write(audio_samples[:16000].tobytes())
        process.stdin.flush()
        assert process.wait(20) == 0
