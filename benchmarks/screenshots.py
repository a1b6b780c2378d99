"""``python -m benchmarks.screenshots`` regenerates the images in docs/ from ESC-10."""

import io
import tempfile
from pathlib import Path

from PIL import Image

import aedfast
from aedfast.review.history import ClassExamples
from aedfast.search.queries import QueryInterval
from benchmarks import data
from benchmarks.accuracy import datasets, scoring
from tests.report.browser import Browser
from tests.review.serving import serve_review

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
PLOTTED_CLASSES = ("rooster", "dog", "chainsaw", "crying_baby", "sea_waves")


def save_timeline_plot(path):
    """Train on folds 1 to 4, and plot the first fold-5 clip of each of ``PLOTTED_CLASSES``."""
    examples = datasets.load_esc("esc10")
    train, test = (datasets.select_folds(examples, folds) for folds in ([1, 2, 3, 4], [5]))
    detector = scoring.fit_detector(aedfast.Detector(sample_rate=16_000), train)
    clips = [next(clip for clip in test if name in clip.tags) for name in PLOTTED_CLASSES]
    recording = datasets.concatenate_examples(clips).audio
    events = detector.detect(recording)
    classes = sorted({*PLOTTED_CLASSES, *(event.label for event in events)})
    axes = detector.timeline(recording).plot(recording, events=events, classes=classes)
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, dpi=90)
    Image.open(buffer).convert("RGB").quantize(128).save(path, optimize=True)


def save_review_screenshot(path, directory):
    """Review the matches for a rooster, and capture the page during the third batch."""
    index = aedfast.Index.build(data.get_dataset_directory("esc10"), directory / "esc10.idx")
    example = next(entry.path for entry in index.recordings() if entry.name.startswith("rooster"))
    examples = {"rooster": ClassExamples([QueryInterval(example)])}
    browser = Browser("chromium", directory)
    with (
        browser.driver,
        serve_review(index, directory / "archive.verdicts.csv", examples) as client,
    ):
        browser.driver.get(client.address)
        browser.resize_viewport(1280, 790)
        for n_verdicts in (8, 8, 3):
            browser.wait_until_idle()
            names = browser.map_elements(".clips:not([hidden]) bdi")[:n_verdicts]
            browser.press_keys(*("r" if name.startswith("rooster") else "w" for name in names))
        browser.wait_until_idle()
        browser.wait_until(lambda: all(browser.map_elements("img", "e.complete")))
        Image.open(io.BytesIO(browser.driver.get_screenshot_as_png())).save(path, quality=70)


if __name__ == "__main__":
    save_timeline_plot(DOCS_DIRECTORY / "timeline.png")
    with tempfile.TemporaryDirectory() as temporary_directory:
        save_review_screenshot(DOCS_DIRECTORY / "review.webp", Path(temporary_directory))
