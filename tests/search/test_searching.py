import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import aedfast
from aedfast.labels.annotations import Annotation, convert_verdicts_to_labels
from aedfast.search.queries import extract_examples
from tests.search.helpers import find_overlapping_label, write_recording
from tests.sounds import CLASSES, RATE, make_scene


def get_true_labels(matches, collection):
    """Return the class of the event that each match overlaps, or None."""
    events = dict(zip(collection.paths, collection.events, strict=True))
    return [
        find_overlapping_label(events[path], onset, offset) for path, onset, offset, _ in matches
    ]


@pytest.mark.parametrize("number", range(3))
def test_one_example_finds_each_event_of_its_class_once(collection, number):
    example = (collection.paths[number], *collection.events[number][0][:2])
    matches = collection.index.search([example], n=10)
    assert get_true_labels(matches[:6], collection) == [CLASSES[number]] * 6
    assert CLASSES[number] not in get_true_labels(matches[6:], collection)
    assert matches[0].path == example[0]
    assert matches[0][1:3] == pytest.approx(example[1:], abs=0.8)
    assert 1 >= matches[0].score > matches[5].score > matches[6].score >= 0


@pytest.mark.parametrize("times", [(), (30, 31)])
def test_external_example_may_have_another_sample_rate(collection, tmp_path, times):
    samples, _ = make_scene(40, [(30, 31, "hum")], seed=7)
    path = write_recording(tmp_path / "hum.flac", (samples.repeat(2), 2 * RATE))
    matches = collection.index.search([(path, *times) if times else path], n=6)
    assert get_true_labels(matches, collection) == ["hum"] * 6


def test_external_copy_has_the_indexed_vectors(collection, tmp_path):
    copy = shutil.copy(collection.paths[0], tmp_path)
    inside, outside = collection.index.vectors([(collection.paths[0], 1, 5), (copy, 1, 5)])
    np.testing.assert_array_equal(inside, outside)
    assert inside.shape == (8, 256)


def test_negative_examples_exclude_a_class(collection, tmp_path):
    (chirp, _), (hum, _) = (make_scene(6, [(2, 4, name)], seed=9) for name in ("chirp", "hum"))
    both = (write_recording(tmp_path / "both.wav", (chirp + hum, RATE)), 2, 4)
    hums = [(collection.paths[i], *collection.events[i][0][:2]) for i in (1, 5, 9)]
    assert get_true_labels(collection.index.search([both], n=3), collection) == ["hum"] * 3
    matches = collection.index.search([both], hums, 6)
    assert get_true_labels(matches[:1], collection) == ["chirp"]
    assert not {match.path for match in matches} & {hum[0] for hum in hums}


def test_matches_as_examples_need_no_audio(copied):
    first = copied.search(("audio/a/00.wav", 0, 8), n=8)
    expected = copied.search(first[:3], first[-1:], per_recording=1)
    shutil.rmtree("audio")
    assert aedfast.Index("a.idx").search(first[:3], first[-1:], per_recording=1) == expected
    assert len({match.path for match in expected}) == 20


def test_changed_example_is_decoded_again(copied, collection):
    write_recording("audio/a/00.wav", make_scene(8, [(3, 5, "tick")]))
    names = [Path(match.path).name for match in copied.search([("a/00.wav", 3, 5)], n=6)]
    assert sorted(names) == [f"{i:02}.wav" for i in range(2, 24, 4)]


def test_digital_silence_is_never_a_match(copied):
    samples, _ = make_scene(20, [(1, 3, "hum")])
    samples[5 * RATE :] = 0
    copied.add(
        [
            write_recording("audio/gap.wav", (samples, RATE)),
            write_recording("audio/0.wav", (0 * samples, RATE)),
        ]
    )
    matches = copied.search([("gap.wav", 1, 3)], n=10_000)
    assert max(m.offset for m in matches if m.path.endswith("gap.wav")) < 5.6
    assert not any(m.path.endswith("/0.wav") for m in matches)
    with pytest.raises(aedfast.InputError, match="from 10 to 12 s holds only digital silence"):
        copied.search([("gap.wav", 10, 12)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"like": []}, "at least one example"),
        ({"like": [("a/00.wav", 9, 10)]}, "past the recording's end, at 8.00 s"),
        ({"like": [("a/00.wav", 3, 2)]}, "0 <= onset <= offset"),
        ({"like": [("a/00.wav", float("nan"), 2)]}, "0 <= onset <= offset"),
        ({"like": [(np.ones(9), 8000)]}, "an example must be a path"),
        ({"like": ["a/00.wav"], "n": 0}, "n must be"),
        ({"like": ["a/00.wav"], "per_recording": 1.5}, "per_recording must be"),
        ({"like": ["nothing.wav"]}, "nothing.wav: No such file"),
    ],
)
def test_invalid_search_raises_error_with_cause(collection, arguments, message):
    with pytest.raises(aedfast.AedfastError, match=message):
        collection.index.search(**arguments)


def test_example_near_the_end_of_an_mp3_without_a_xing_header_is_accepted(collection, tmp_path):
    samples, _ = make_scene(20, [(18, 19, "hum")], seed=7)
    samples[5 * RATE : 16 * RATE] = 0  # so that the initial bit rate is above the mean
    path = tmp_path / "vbr.mp3"
    soundfile.write(path, samples, RATE, bitrate_mode="VARIABLE", compression_level=0)
    data = path.read_bytes()
    path.write_bytes(data[data.index(data[:2], data.index(b"Xing")) :])  # from the second frame
    matches = collection.index.search([(path, 18.2, 19)], n=6)
    assert get_true_labels(matches, collection) == ["hum"] * 6


def test_extract_examples_ignores_unchecked_intervals():
    owl, no_owl = Annotation("owl", True, 1, 2), Annotation("owl", False, 5, 6)
    verdicts = {"a": [owl, no_owl], "b": [Annotation("dog", True, 1, 2)], "c": [Annotation("owl")]}
    like, unlike = extract_examples(convert_verdicts_to_labels(verdicts), "owl")
    assert [str(example) for example in like] == ["a from 1 to 2 s", "c"]
    assert [str(example) for example in unlike] == ["a from 5 to 6 s"]
