"""Small synthetic data sets that every method can learn."""

import numpy as np

RATE = 8000
CLASSES = ("chirp", "hum", "tick")


def make_sound(name, seconds, rng):
    time = np.arange(round(seconds * RATE)) / RATE
    if name == "chirp":
        waveform = np.sin(
            2 * np.pi * np.cumsum(rng.uniform(1800, 2200) + 1200 * (time * 5 % 1)) / RATE
        )
    elif name == "hum":
        waveform = np.sin(2 * np.pi * rng.uniform(380, 460) * np.outer(time, [1, 2, 3])).sum(1)
    else:
        waveform = rng.standard_normal(len(time)) * np.exp(-8 * (time * rng.uniform(7, 9) % 1))
    return waveform / waveform.std() * rng.uniform(0.05, 0.1)


def make_scene(seconds, events, seed=0):
    """Return (samples, rate) for low-level noise with events given as (onset, offset, name)."""
    rng = np.random.default_rng(seed)
    samples = rng.standard_normal(round(seconds * RATE), np.float32) * rng.uniform(0.005, 0.006)
    for onset, offset, name in events:
        waveform = make_sound(name, offset - onset, rng)
        samples[round(onset * RATE) :][: len(waveform)] += waveform
    return samples, RATE


def make_tagged_set(n=36, seed=0, seconds=5, classes=CLASSES):
    """Return recordings, tags and events. Recordings cycle through the classes and no event."""
    rng = np.random.default_rng(seed)
    events = []
    for i in range(n):
        name, onset = (*classes, None)[i % (len(classes) + 1)], rng.uniform(0.2, seconds - 2.2)
        events.append([(onset, onset + 2, name)] if name else [])
    recordings = [
        make_scene(seconds, annotations, [seed, i]) for i, annotations in enumerate(events)
    ]
    return recordings, [[event[2] for event in annotations] for annotations in events], events


def make_class_clips(n=8, seed=0, seconds=2, classes=CLASSES):
    """Return clips that contain one sound throughout, and their class names."""
    names = [name for name in classes for _ in range(n)]
    return [make_scene(seconds, [(0, seconds, c)], [seed, i]) for i, c in enumerate(names)], names
