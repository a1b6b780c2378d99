import csv
import errno
import html
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from werkzeug.serving import BaseWSGIServer

import aedfast
from aedfast.cli import main
from aedfast.labels.class_names import normalize_name
from aedfast.review.server import bind_loopback
from aedfast.review.verdict_table import COLUMNS, VerdictTable
from tests.review.conftest import LABEL
from tests.review.serving import Client, serve_review
from tests.search.helpers import write_recording
from tests.sounds import make_scene, make_tagged_set


def fetch_batch(site, label=LABEL, passed=()):
    return site.post("batch", label=label, passed=passed)["clips"]


def read_table_rows(table):
    header, *rows = csv.reader(table.read_text("utf-8").splitlines())
    assert header[:5] == COLUMNS
    return rows


def get_clip_key(clip):
    return clip["file"], clip["onset"], clip["offset"]


def fetch_excerpt(site, kind, file, onset=0, offset=1):
    clip = json.dumps({"file": file, "onset": onset, "offset": offset, "fmin": 0, "fmax": 4000})
    return site.request(f"{kind}?{urlencode({'token': site.token, 'clip': clip})}")


def test_batch_has_the_top_matches_and_then_lower_scores(survey, site, table):
    index, like, unlike = survey.index, [*survey.start.like], []
    for verdict_count, best_count in ((0, 8), (8, 5)):
        clips = fetch_batch(site)
        labeled_paths = {match[0] for match in like + unlike}
        unlabeled = [m for m in index.search(like, unlike, 32, 1) if m.path not in labeled_paths]
        assert [(index.find(c["file"]).path, c["batch"]) for c in clips[:best_count]] == [
            (match.path, verdict_count) for match in unlabeled[:best_count]
        ]
        assert len(clips) == 8
        state = survey.label_clips(site, clips)
        for clip in clips:
            group = like if survey.get_true_label(clip) == "chirp" else unlike
            group.append((index.find(clip["file"]).path, *get_clip_key(clip)[1:]))
    assert "<b>7</b> right, <b>9</b> wrong" in state["progress"]  # every chirp but the example
    labels = aedfast.read_labels(table, index.root)
    events_by_path = zip(labels.paths, labels.events, strict=True)
    assert {(str(p), *e[:3]) for p, group in events_by_path for e in group} == {
        (*m, LABEL) for m in like[1:]
    }


def test_batches_exhaust_an_archive_without_repeats(survey, site):
    seen = []
    while clips := fetch_batch(site, passed=seen[1:]):
        if not seen:
            site.post_verdict(clips[0], "?")
        seen += clips
    for position, (name, onset, offset) in enumerate(map(get_clip_key, seen)):
        assert not any(
            n == name and a < offset and onset < b for n, a, b in map(get_clip_key, seen[:position])
        )
    assert {clip["file"] for clip in seen} >= {*[*survey.events][1:]}  # the first is the example's


def test_verdict_can_be_changed_removed_or_given_another_class(survey, site, table):
    clip = fetch_batch(site)[0]
    cells = [f"'{clip['file']}", f"{clip['onset']:.3f}", f"{clip['offset']:.3f}"]
    for present in "1?0":
        site.post_verdict(clip, present)
        assert read_table_rows(table) == [[*cells, f"'{LABEL}", present]]
    for spelling in ("Owl", " owl "):
        state = site.post("verdict", clip=clip, marks=[{"label": spelling, "present": "1"}])
    assert (state["classes"], read_table_rows(table)[1:]) == (
        [LABEL, "Owl"],
        [[*cells, "Owl", "1"]],
    )
    assert survey.get_true_label(fetch_batch(site, "owl")[0]) == "chirp"
    site.post("verdict", clip=clip, marks=[{"label": n, "present": None} for n in (LABEL, "Owl")])
    assert (read_table_rows(table), fetch_batch(site)[0]) == ([], clip)


def test_concurrent_requests_and_spreadsheet_edits_are_all_kept(site, table):
    first, *others = fetch_batch(site)
    name, onset, offset = (
        str(cell).replace(".", ",", i) for i, cell in enumerate(get_clip_key(first))
    )
    rows = [[*COLUMNS, "note"], [name, onset, offset, LABEL, "1", "faint"]]
    with table.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([*rows, ["gone.wav", "", "", LABEL, "0"]])
    with ThreadPoolExecutor(8) as tabs:
        [*tabs.map(lambda clip: site.post_verdict(clip, "0"), [first, *others])]
    saved = read_table_rows(table)
    assert (len(saved), {row[4] for row in saved}) == (9, {"0"})
    assert [row[0] for row in saved if row[5] == "faint"] == [f"'{name}"]
    assert "'gone.wav'" in site.post("batch", label=LABEL, passed=[])["notes"][0]


@given(
    st.lists(
        st.tuples(
            st.text("=-'\",;| ö\n", max_size=4).map(lambda text: f"{text}x".strip()),
            st.sampled_from([(0.0, 1.0), (1.0, 2.25)]),
            st.sampled_from(["1", "0", "?", None]),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_table_holds_the_last_verdict_of_each_interval(tmp_path_factory, marks):
    path = tmp_path_factory.mktemp("table") / "v.csv"
    for text, interval, mark in marks:
        VerdictTable(path).set_cells(f"{text}.wav", interval, {normalize_name(text): mark})
    last = {
        (f"{text}.wav", normalize_name(text), *interval): mark for text, interval, mark in marks
    }
    read = VerdictTable(path).get_annotations().items()
    assert {
        (name, a.label, a.onset, a.offset): a.present for name, group in read for a in group
    } == {key: {"1": True, "0": False, "?": None}[mark] for key, mark in last.items() if mark}


def test_full_disk_returns_507_and_stores_no_verdict(site, table, monkeypatch):
    def fail_with_full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    first, second, *_ = fetch_batch(site)
    site.post_verdict(first, "1")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_with_full_disk)
        values = {"clip": second, "marks": [{"label": LABEL, "present": "1"}]}
        response = site.request(f"verdict?token={site.token}", values)
    assert (response.status, response.body) == (507, f"{table}: No space left on device".encode())
    assert (len(read_table_rows(table)), fetch_batch(site)[0]["batch"]) == (1, 1)


def test_wrong_token_host_or_origin_returns_403(site, table):
    marks = {"clip": fetch_batch(site)[0], "marks": [{"label": LABEL, "present": "1"}]}
    for path, values in {"": None, "audio": None, "verdict": marks, "model": {}}.items():
        for query in ("", "?token=", "?ticket=", f"?token={site.token[:-1]}", "?token=%C3%BC"):
            assert site.request(path + query, values).status == 403
        for header in (
            {"Host": f"example.invalid:{site.port}"},
            {"Host": "127.0.0.1.example.invalid"},
            {"Origin": "http://example.invalid"},
            {"Origin": f"http://127.0.0.1:{site.port + 1}"},
            {"Origin": "null"},
        ):
            assert site.request(f"{path}?token={site.token}", values, **header).status == 403
    assert read_table_rows(table) == []
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert site.request(f"verdict?token={site.token}", marks, **tunnel).status == 200
    opened, again = (site.request(f"?ticket={site.ticket}") for _ in range(2))
    assert (opened.headers["Location"], again.status) == (f"/?token={site.token}", 403)


def test_invalid_requests_change_nothing(site, table):
    clip, right = fetch_batch(site)[0], {"label": LABEL, "present": "1"}
    for changed, mark in (
        ({"file": "../a.idx/features.aed"}, right),
        ({"onset": -1}, right),
        ({"offset": 7}, right),
        ({"offset": float("nan")}, right),
        ({"onset": "1"}, right),
        ({}, right | {"present": "yes"}),
        ({}, right | {"label": " "}),
        ({}, right | {"label": "?"}),
        ({}, None),
    ):
        values = {"clip": clip | changed, "marks": [mark]}
        assert site.request(f"verdict?token={site.token}", values).status in (400, 404, 422)
    assert read_table_rows(table) == []


def test_only_excerpts_of_indexed_files_are_served(survey, table, tmp_path):
    root = shutil.copytree(survey.index.root, tmp_path / "audio")
    index, names = aedfast.Index(survey.index.path, audio=root), [*survey.events]
    with serve_review(index, table, {LABEL: survey.start}) as site:
        cards = site.post("batch", label=LABEL, passed=[])["cards"].split("</template>")[1]
        cards = html.unescape(cards)
        picture, audio = (site.request(s).body for s in re.findall(r'src="(.*?)"', cards)[:2])
        assert Image.open(io.BytesIO(picture)).width == 320
        samples, rate = soundfile.read(io.BytesIO(audio))
        pitch = np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)
        assert (len(samples) / rate, 1800 < pitch < 3400) == (pytest.approx(5, abs=0.1), True)

        shutil.copy(root / names[0], root / "private.wav")
        for name in ("private.wav", str(root / "private.wav"), f"../audio/{names[0]}", ""):
            assert fetch_excerpt(site, "audio", name).status == 404
        assert fetch_excerpt(site, "audio", names[0], 0, 7).status == 400
        shutil.copy(root / names[0], root / names[1])
        assert b"has changed" in fetch_excerpt(site, "audio", names[1]).body
        (root / names[2]).unlink()
        assert fetch_excerpt(site, "picture", names[2]).status == 422


def test_panel_shows_each_batch_and_says_when_to_stop(survey, site):
    def judge_batch(cells):
        for clip, present in zip(fetch_batch(site), cells, strict=True):
            panel = site.post_verdict(clip, present)["progress"]
        return re.findall(r'title="(\d) of 8 right"', panel), re.search("<b>([A-Z].*?)</b>", panel)[
            1
        ]

    assert judge_batch("00000000") == (["0"], "Go on")
    assert judge_batch("00000000") == (["0", "0"], "Try another example")
    assert judge_batch("11?00001") == (["0", "0", "3"], "Go on")
    assert judge_batch("00000000") == (["0", "0", "3", "0"], "Go on")
    assert judge_batch("00000000") == (["0", "0", "3", "0", "0"], "You can stop")
    judge_batch("11111111")
    assert judge_batch("11111111")[1] == "Go on"
    assert judge_batch("10000000")[1] == "You can stop"  # the twentieth right clip


def test_later_batches_span_the_range_of_scores(survey, site):
    for clip in fetch_batch(site)[:2]:
        site.post_verdict(clip, "1")
    scores = [clip.score for clip in site.review.select_batch(LABEL).clips]
    assert scores[:5] == sorted(scores, reverse=True)[:5]
    assert scores[-1] < 0.5 * scores[4]


def test_saved_model_finds_the_reviewed_sound(survey, site, table):
    for _ in range(2):
        survey.label_clips(site, fetch_batch(site))
    assert site.post("model")["lines"] == [f"Wrote {table.with_suffix('.aed')}."]
    detector = aedfast.load(table.with_suffix(".aed"))
    recordings, tags, events = make_tagged_set(8, seed=1)
    for recording, tag_list, true in zip(recordings, tags, events, strict=True):
        middles = [(event.onset + event.offset) / 2 for event in detector.detect(recording)]
        assert bool(middles) == (tag_list == ["chirp"]) == detector.predict([recording]).item()
        assert all(true[0][0] < middle < true[0][1] for middle in middles)


# The command.


@pytest.fixture
def command(survey, tmp_path, monkeypatch):
    """Run ``aedfast review a.idx ...``, and call ``visit(client)`` in place of the user."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(survey.index.path, "a.idx")
    serve = BaseWSGIServer.serve_forever

    def run_command(*arguments, source="a.idx", visit=lambda _: None):
        results = []

        def serve_one_visit(server):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(serve, server, 0.01)
                try:
                    assert server.socket.getsockname()[0] == "127.0.0.1"
                    results.append(visit(Client(server.port, out.getvalue().split("=")[1].strip())))
                finally:
                    server.shutdown()

        monkeypatch.setattr(BaseWSGIServer, "serve_forever", serve_one_visit)
        with (
            redirect_stdout(out := io.StringIO()),
            redirect_stderr(err := io.StringIO()),
            pytest.raises(SystemExit) as stopped,
        ):
            main(["review", str(source), "--no-browser", *map(str, arguments)])
        return results[0] if stopped.value.code == 0 else err.getvalue()

    return run_command


def test_a_review_starts_from_a_clip_a_label_file_or_a_model(survey, command, model_path):
    def make_top_label_reader(label):
        return lambda site: [survey.get_true_label(clip) for clip in fetch_batch(site, label)[:4]]

    write_recording("clip.wav", make_scene(2, [(0.3, 1.7, "hum")], 99))
    assert (
        command("clip.wav", "--class-name", "drone", visit=make_top_label_reader("drone"))
        == ["hum"] * 4
    )
    name = [*survey.events][2]
    with Path("marks.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([COLUMNS[:4], [name, *survey.events[name][0]]])
    assert command("marks.csv", visit=make_top_label_reader("tick")) == ["tick"] * 4
    assert command(model_path, visit=make_top_label_reader("chirp")) == ["chirp"] * 4
    assert command(visit=make_top_label_reader("drone")) == ["hum"] * 4  # from the stored examples
    Path("clip.wav").unlink()
    response = command(
        visit=lambda s: s.request(f"batch?token={s.token}", {"label": "drone", "passed": []})
    )
    assert b"no example of 'drone'" in response.body


def test_saving_adapts_the_initial_model_also_after_a_restart(survey, command, model_path):
    def judge_and_save(site):
        clips = fetch_batch(site, "chirp")
        survey.label_clips(site, clips)
        mark = {"label": "whistle", "present": whistle_cells.pop(0)}
        site.post("verdict", clip=clips[0], marks=[mark])
        messages.append(site.post("model")["lines"][1:])
        return {row["name"]: row for row in aedfast.load("a.model.aed").describe()["classes"]}

    initial, whistle_cells, messages = aedfast.load(model_path), ["1", "0"], []
    assert command(model_path, visit=judge_and_save)["chirp"]["verdicts"] == 8
    assert command(visit=judge_and_save)["chirp"]["verdicts"] == 16  # replaces the saved detector
    assert "without 'whistle'" in messages[0][0]
    assert messages[1] == []
    adapted, recordings = aedfast.load("a.model.aed"), make_tagged_set(4, seed=3)[0]
    assert [*adapted.classes_] == [*initial.classes_, "whistle"]
    before, after = (detector.predict_proba(recordings) for detector in (initial, adapted))
    np.testing.assert_allclose(after[:, 1:-1], before[:, 1:], atol=1e-5)
    assert not np.allclose(after[:, 0], before[:, 0])
    assert "also an input" in command("-o", model_path)
    assert "adapts one model" in command(model_path, model_path)


def test_overwrite_allows_replacing_a_file_that_is_no_detector(command):
    write_recording("clip.wav", make_scene(2, [(0.3, 1.7, "hum")], 99))
    shutil.copy("a.idx/features.aed", "a.model.aed")
    assert "--overwrite" in command("clip.wav")
    command("clip.wav", "--overwrite", visit=lambda site: site.post("model"))
    assert [*aedfast.load("a.model.aed").classes_] == ["clip"]


def test_a_sample_is_reviewed_without_an_index(survey, command, sample):
    def judge_and_save(site):
        survey.label_clips(site, fetch_batch(site, "chirp"))
        return site.post("model")["lines"]

    shutil.rmtree("a.idx")
    assert "takes no --verdicts" in command("--verdicts", "v.csv", source=sample)
    assert "neither an index" in command(source="missing.csv")
    assert "adapted from m.aed" in command(source=sample, visit=judge_and_save)[0]
    assert aedfast.load("sample.model.aed").describe()["classes"][0]["verdicts"] == 8


def test_invalid_arguments_fail_and_change_nothing(command):
    Path("tags.csv").write_text("filename,label\na.wav,owl\n")
    Path("empty.wav").touch()
    write_recording("clip.wav", make_scene(2, [(0.3, 1.7, "hum")]))
    assert "give a clip of the sound" in command()
    assert "empty.wav" in command("empty.wav")
    assert "must begin with the columns" in command("clip.wav", "--verdicts", "tags.csv")
    assert "also an input" in command("clip.wav", "-o", "a.idx/features.aed")
    Path("notes.aed").write_text("notes")
    assert "--overwrite" in command("clip.wav", "-o", "notes.aed")
    assert "must end in .aed" in command("clip.wav", "-o", "tags.csv")
    assert Path("tags.csv").read_text() == "filename,label\na.wav,owl\n"
    assert not Path("a.verdicts.csv").exists()


def test_a_failed_start_keeps_the_examples_of_a_table_that_was_moved_away(survey, command):
    write_recording("clip.wav", make_scene(2, [(0.3, 1.7, "hum")], 99))
    expected = command("clip.wav", visit=lambda site: fetch_batch(site, "clip"))
    Path("a.verdicts.csv").rename("away.csv")
    assert "a.verdicts.csv does not exist" in command()
    assert "cannot be the name" in command("clip.wav", "--class-name", "?")
    with bind_loopback(0) as listener:
        assert "cannot be used" in command("clip.wav", "--port", listener.getsockname()[1])
    Path("away.csv").rename("a.verdicts.csv")
    assert command(visit=lambda site: fetch_batch(site, "clip")) == expected


def test_missing_extra_error_includes_install_command(command, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("aedfast.review")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "flask", None)
    assert 'pip install ".[review]"' in command()


def test_killed_review_resumes(survey, command):
    write_recording("chirp.wav", make_scene(2, [(0.3, 1.7, "chirp")], 99))
    command_line = [sys.executable, "-m", "aedfast", "review", "a.idx", "chirp.wav", "--no-browser"]
    with subprocess.Popen(command_line, stdout=subprocess.PIPE, text=True) as process:
        try:
            port, token = re.search(r":(\d+)/\?token=(\S+)", process.stdout.readline()).groups()
            site = Client(int(port), token)
            for _ in range(2):
                survey.label_clips(site, fetch_batch(site, "chirp"))
            before = site.post("batch", label="chirp", passed=[])
            assert "another run" in command()
        finally:
            process.send_signal(signal.SIGKILL)
    after = command(visit=lambda site: site.post("batch", label="chirp", passed=[]))
    assert before["progress"].count("of 8 right") == 2
    assert (after["clips"], after["progress"]) == (before["clips"], before["progress"])
    assert len(read_table_rows(Path("a.verdicts.csv"))) == 16
