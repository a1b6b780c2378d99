import aedfast
from tests.sounds import make_class_clips, make_scene, make_tagged_set


def test_target_sound_in_backgrounds_is_excluded_from_negatives():
    clips, names = make_class_clips(6, classes=("chirp", "hum"))
    ticks = [(t, t + 2, "tick") for t in range(3, 90, 9)]
    archive = make_scene(96, [*ticks, (42.5, 45, "hum")], 1)
    detector = aedfast.Detector(n_synthetic=4).fit(clips, names, backgrounds=[archive])
    (message,) = detector.describe()["notes"]
    assert "may hold a class" in message
    assert "hum (" in message
    assert "chirp" not in message
    assert [(event.label, round(event.offset)) for event in detector.detect(archive)] == [
        ("hum", 45)
    ]


def test_backgrounds_full_of_a_target_sound_leave_the_model_unchanged():
    clips, names, _ = make_tagged_set(60, classes=("chirp", "hum"))
    archive = make_scene(60, [(onset, onset + 2, "hum") for onset in range(1, 57, 4)], 1)
    reference = aedfast.Detector(n_synthetic=4).fit(clips, names)
    detector = aedfast.Detector(n_synthetic=4).fit(clips, names, backgrounds=[archive])
    assert len(detector.detect(archive)) == 14
    assert detector.detect(archive) == reference.detect(archive)
    rates = [row["background_detections_per_hour"] for row in detector.describe()["classes"]]
    assert rates == [0, 14 * 60]
