import base64
import io
import re
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from PIL import Image

import aedfast
from aedfast import AedfastWarning, InputError
from aedfast.exceptions import require_extra
from aedfast.features.spectrum import create_mel_extractor
from aedfast.report import cards, highlights, page
from aedfast.report.cards import Excerpt, Player
from aedfast.report.page import write_report
from tests.report.conftest import NAMES


def render_report(detector, recordings, directory, **options):
    """Return a report's text, with single spaces."""
    write_report(detector, recordings, directory / "r.html", n_clips=1, **options)
    return " ".join((directory / "r.html").read_text("utf-8").split())


def test_report_without_labels_shows_held_out_metrics(scene, tmp_path):
    table = render_report(scene.detector, scene.paths[:1], tmp_path).partition("<tbody>")[2]
    shown = re.findall(r'<td>(\d+)</td> <td class="meter"[^>]*>([\d.]+)<', table)
    classes = scene.detector.describe()["classes"]
    assert shown == [(str(c["positives"]), f"{c['average_precision']:.2f}") for c in classes]


def test_report_counts_training_files(scene, tmp_path):
    scene.detector.save(tmp_path / "m.aed")
    detector = aedfast.load(tmp_path / "m.aed")
    soundfile.write(new := tmp_path / "new.wav", soundfile.read(scene.paths[0])[0][::-1], 16_000)
    renamed = shutil.copy(scene.paths[0], tmp_path / "renamed.wav")
    assert "trained on 1 of these 2 files" in render_report(detector, [new, renamed], tmp_path)
    assert "trained on none of these" in render_report(detector, [new], tmp_path)
    detector.model_ = replace(detector.model_, training_fingerprints=None)
    assert "does not say which files" in render_report(detector, [new], tmp_path)


def test_overview_lists_omitted_classes(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(highlights, "MAX_LANES", 2)
    samples = np.concatenate([soundfile.read(path)[0] for path in [*scene.paths, scene.paths[0]]])
    text = render_report(scene.detector, [(samples, 16_000)], tmp_path)
    assert re.search(
        r"An excerpt: \S+ of 1:10.00. 2 of the 3 classes are drawn. Also detected", text
    )


def test_short_fragments_are_excluded_from_misses(scene, tmp_path):
    events = [(1.0, 2.0), (3.0, 3.0), (4.0, 4.02), (5.0, 6.0), (7.0, 7.5)]
    reference = [[aedfast.Event(*times, NAMES["horn"]) for times in events]]
    text = render_report(
        scene.detector, [(np.zeros(160_000), 16_000)], tmp_path, reference=reference
    )
    onsets = re.findall(r"</bdi> <span>0:0(\d)", text.partition("Worst misses")[2])
    assert sorted(onsets) == ["1", "5", "7"]


def test_box_matches_event_frequency_bounds():
    player = Player.from_frame_extractor(
        create_mel_extractor(16_000, 0.02, 0.01, 40, 21, None, None)
    )
    tones = np.sin(2 * np.pi * np.outer(np.arange(16_000) / 16_000, [700, 3000]), dtype=np.float32)
    pictures = (
        np.asarray(Image.open(io.BytesIO(player.encode_webp(tone.copy())))) for tone in tones.T
    )
    heights = [1 - (pixels.sum((1, 2)).argmax() + 0.5) / len(pixels) for pixels in pictures]
    excerpt = Excerpt(0, 1, aedfast.Event(0.2, 0.4, "owl", 1, 700, 3000))
    template = "{% from 'report/cards.html' import viewer with context %}{{ viewer(excerpt, {}) }}"
    text = cards._get_environment().from_string(template).render(excerpt=excerpt, axis=player.axis)
    bottom, height = map(float, re.search(r"box primary.*bottom:(.*)%;height:(.*)%", text).groups())
    assert [bottom / 100, (bottom + height) / 100] == pytest.approx(heights, abs=0.015)


def test_verdict_interval_is_clipped_to_excerpt():
    assert Excerpt(10, 15, aedfast.Event(2, 12.3456, "rain")).stretch == (10, 12.346)
    assert Excerpt(10, 15, aedfast.Event(12, 12, "a tag")).stretch == (10, 15)


def test_missing_start_time_is_reported(scene, tmp_path):
    undated = {"tape.wav": (np.zeros(8000), 8000)}
    with pytest.raises(InputError, match=r"no start time.*'tape\.wav'"):
        render_report(scene.detector, undated, tmp_path, clock=True)
    with pytest.warns(AedfastWarning, match="'tape.wav', so they get no clock times"):
        text = render_report(scene.detector, undated | {"a": scene.paths[0]}, tmp_path, clock=True)
    assert "it has no start time" in text
    assert '<option value="site 0">=north<' in text


def test_report_lists_tag_mistakes_and_failed_files(scene, swapped, tmp_path):
    (tmp_path / "empty.wav").touch()
    recordings = {"<gone>": tmp_path / "empty.wav", "quiet": (np.zeros(100), 8000)}
    recordings |= {str(i): path for i, path in enumerate(scene.paths[:3])}
    tags, failed = [[], [NAMES["horn"]], *([e.label for e in events] for events in swapped[:3])], []
    with pytest.warns(AedfastWarning, match="could not be read"):
        write_report(
            scene.detector,
            recordings,
            tmp_path / "r.html",
            reference=tags,
            n_clips=1,
            on_error=lambda i, _: failed.append(i),
        )
    text = (tmp_path / "r.html").read_text("utf-8")
    assert failed == [0]
    assert "<th>&lt;gone&gt;</th>" in text
    assert "<bdi>quiet</bdi>" in text.partition("Worst misses")[2]


def test_page_size_is_bounded_for_long_surveys(scene, tmp_path, monkeypatch):
    """The scan is replayed: each of 1,000 recordings has an hour's timeline and 200 events."""
    (short,) = scene.detector.scan(scene.paths[:1], timeline=True)
    onsets = np.arange(7200) / 2
    scores = np.resize(short.timeline.scores, (7200, 3))
    timeline = replace(short.timeline, onsets=onsets, offsets=onsets + 0.5, scores=scores)
    events = [aedfast.Event(t, t + 2, NAMES["horn"], 1 - t / 1e4) for t in range(0, 3600, 18)]
    hour = replace(short, seconds=3600.0, timeline=timeline, events=events)
    monkeypatch.setattr(scene.detector, "scan", lambda audio, **_: [hour] * len(audio))
    write_report(
        scene.detector, {f"{i}.wav": scene.paths[0] for i in range(1000)}, tmp_path / "r.html"
    )
    assert "<b>1,000.0</b><span>hours" in (tmp_path / "r.html").read_text("utf-8")
    assert (tmp_path / "r.html").stat().st_size < 2e6


def test_lowest_ranked_clips_are_dropped_at_size_limit(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_BYTES", 300_000)
    write_report(scene.detector, scene.paths[:4], tmp_path / "r.html")
    text = (tmp_path / "r.html").read_text("utf-8")
    assert 150_000 < len(text.encode()) <= 300_000
    assert "clips are left out" in text
    assert len(set(re.findall(r'<h4><span class="chip">(.*?)<', text))) == 3


@pytest.mark.parametrize(
    ("rate", "pitch", "expected_pitch"), [(8000, 1000, 1000), (384_000, 48_000, 3000)]
)
def test_clip_has_expected_pitch_and_slows_ultrasound(rate, pitch, expected_pitch):
    time = np.arange(rate) / rate
    samples = 0.01 * np.sin(2 * np.pi * pitch * time) * (time > 0.5)
    player = Player.from_frame_extractor(create_mel_extractor(rate, 0.02, 0.01, 40, 21, None, None))
    (media,) = player.encode_data_urls((samples, rate), [(0.6, 0.8)])
    played, play_rate = soundfile.read(io.BytesIO(base64.b64decode(media.audio.partition(",")[2])))
    assert np.abs(np.fft.rfft(played)).argmax() * play_rate / len(played) == pytest.approx(
        expected_pitch, 0.01
    )
    assert np.abs(played).max() > 0.5


def test_failed_report_writes_no_file(scene, tmp_path):
    with pytest.raises(InputError, match="no recording could be read"):
        write_report(scene.detector, {"a": tmp_path / "missing.wav"}, tmp_path / "r.html")
    with pytest.raises(InputError, match=r"must end in \.html"):
        write_report(scene.detector, scene.paths, tmp_path / "model.aed")
    assert not list(tmp_path.iterdir())


def test_missing_extra_error_names_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(aedfast.AedfastError, match=r"jinja2.*\[report\]"), require_extra("report"):
        import jinja2  # noqa: F401
