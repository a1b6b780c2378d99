"""The options of soft counts for classifiers that are linear in one segment."""

import numpy as np

from aedfast.features.soft_counts import LinearCountConfig, SoftCountConfig

RNG = np.random.default_rng(0)
COMMON, RARE = RNG.normal(0, 1, (59_000, 3)), RNG.normal(20, 3, (1000, 3))
FRAMES = RNG.permutation(np.vstack([COMMON, RARE])).astype(np.float32)


def fit_features(config_class, **options):
    config = config_class(n_words=16, n_mfcc=3, **options)
    return config.fit(
        config.create_frame_extractor(8000, None, None), [FRAMES], np.random.default_rng(1)
    )


def test_roots_option_takes_square_root_of_baseline_counts():
    baseline = fit_features(SoftCountConfig).create_stream().push(FRAMES[:500], True)
    without_roots, roots = (
        fit_features(LinearCountConfig, roots=r, rare_words=False) for r in (False, True)
    )
    assert (without_roots.create_stream().push(FRAMES[:500], True) == baseline).all()
    assert (roots.create_stream().push(FRAMES[:500], True) == np.sqrt(baseline)).all()
    assert (roots.transform_batch([FRAMES[:500]])[0] == np.sqrt(baseline)).all()


def test_rare_words_increases_weight_of_rare_frames():
    baseline, oversampled = (
        fit_features(config_class).words for config_class in (SoftCountConfig, LinearCountConfig)
    )
    rare_weights = [
        words.weights[words.means.mean(1) > 10].sum() for words in (baseline, oversampled)
    ]
    # Rare frames are nearly all kept, and only 19,200 of the 60,000 are.
    np.testing.assert_allclose(rare_weights, [1000 / 60_000, 1000 / 19_200], rtol=0.1)
