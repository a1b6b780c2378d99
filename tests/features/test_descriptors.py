import librosa
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import solve_toeplitz
from scipy.signal import lfilter
from scipy.signal.windows import hann

from aedfast import InputError, descriptors
from aedfast.features.descriptors import create_descriptor_extractor

pytestmark = pytest.mark.kernel

INTERIOR = slice(3, -3)  # frames that are unaffected by padding


def generate_sweep(rate, seconds=0.73):
    """Return a sine sweep plus coloured noise with a rising envelope."""
    t = np.arange(round(seconds * rate)) / rate
    noise = lfilter([1], [1, -0.8], np.random.default_rng(0).standard_normal(len(t)))
    return (0.02 * noise * (0.2 + t) + 0.1 * np.sin(2 * np.pi * (300 + 900 * t) * t)).astype("f4")


def generate_tone(hertz, rate=44_100):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate + 0.3)


def create_column_getter(samples, rate, **options):
    values, names = descriptors(samples, rate, **options)

    def get_columns(name):
        if name in names:
            return values[:, names.index(name)]
        return values[
            :, [column.rpartition("_")[0] == name and column[-1].isdigit() for column in names]
        ]

    return get_columns


def compute_power_spectrum(samples, rate, frames=1):
    hop = rate // 50
    padded, window = np.pad(samples.astype(float), frames * hop // 2), hann(frames * hop, False)
    windows = np.lib.stride_tricks.sliding_window_view(padded, len(window))[::hop]
    return np.abs(np.fft.rfft(windows * window).T) ** 2


def test_names_match_paper_order():
    names = descriptors(np.zeros(10), 16_000).names
    expected = {1: "energy", 2: "mfcc_1", 19: "mfcc_18", 20: "delta_energy", 21: "delta_mfcc_1"}
    expected |= {39: "brightness", 40: "bandwidth", 41: "zcr", 42: "envelope_1", 52: "centroid"}
    expected |= {53: "spread", 54: "flatness_1", 78: "flatness_25", 79: "envelope_norm"}
    assert {number: names[number - 1] for number in expected} == expected
    assert len(set(names)) == 79


@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_descriptors_match_librosa(rate):
    samples, hop, feature = generate_sweep(rate), rate // 50, librosa.feature
    actual, spectrum = create_column_getter(samples, rate), compute_power_spectrum(samples, rate)
    mel = feature.melspectrogram(S=spectrum, sr=rate, n_fft=hop, n_mels=40)
    mfcc = feature.mfcc(S=librosa.power_to_db(mel, top_db=None), n_mfcc=19)[1:]
    energy = 20 * np.log10(feature.rms(y=samples, frame_length=hop, hop_length=hop)[0])
    hertz = librosa.fft_frequencies(sr=rate, n_fft=hop)
    # librosa requires an axis of positive values, so these are octaves from 1 Hz.
    octaves = np.log2(np.where(hertz < 62.5, 31.25, hertz))
    expected = {
        "energy": (energy, 1e-3),
        "mfcc": (mfcc.T, 5e-3),
        "delta_energy": (feature.delta(energy, width=3), 1e-3),
        "delta_mfcc": (feature.delta(mfcc, width=3).T, 5e-3),
        "brightness": (feature.spectral_centroid(S=spectrum, freq=hertz)[0], 0.02),
        "bandwidth": (feature.spectral_bandwidth(S=spectrum, freq=hertz)[0], 0.02),
        "zcr": (feature.zero_crossing_rate(samples, frame_length=hop, hop_length=hop)[0], 1e-7),
        "centroid": (feature.spectral_centroid(S=spectrum, freq=octaves)[0] - np.log2(1000), 1e-4),
        "spread": (feature.spectral_bandwidth(S=spectrum, freq=octaves)[0], 1e-4),
    }
    for name, (values, error) in expected.items():
        np.testing.assert_allclose(actual(name)[INTERIOR], values[INTERIOR], 0, error, err_msg=name)


def test_flatness_matches_librosa_in_every_band():
    samples, rate = generate_sweep(44_100), 44_100
    actual, spectra = (
        create_column_getter(samples, rate)("flatness"),
        {n: compute_power_spectrum(samples, rate, n) for n in (1, 4)},
    )
    for band in range(25):
        spectrum, low = spectra[4 if band < 8 else 1], 250 * 2 ** (band / 4)
        hertz = np.linspace(0, rate / 2, len(spectrum)).round(6)
        inside = (hertz >= 0.95 * low) & (hertz <= 1.05 * low * 2**0.25)
        expected = librosa.feature.spectral_flatness(S=spectrum[inside], power=1)[0]
        np.testing.assert_allclose(actual[:, band], expected, atol=1e-3)


def test_lowest_flatness_band_separates_tone_from_noise():
    noise = np.random.default_rng(0).standard_normal(22_050) * 1e-3
    assert create_column_getter(noise, 44_100)("flatness")[INTERIOR, 0].mean() > 0.55
    assert (
        create_column_getter(noise + generate_tone(275), 44_100)("flatness")[INTERIOR, 0].max()
        < 0.05
    )


@pytest.mark.parametrize(
    ("hertz", "band"), [(350, 3), (700, 4), (1400, 5), (11_000, 8), (18_000, 9)]
)
def test_tone_descriptors_match_analytic_values(hertz, band):
    actual, level = create_column_getter(generate_tone(hertz), 44_100), 10 * np.log10(0.5**2 / 2)
    envelope = actual("envelope")[INTERIOR]
    np.testing.assert_allclose(envelope[:, band], level, atol=0.01)
    assert np.delete(envelope, band, 1).max() < level - 40
    norm = np.linalg.norm(envelope, axis=1)
    np.testing.assert_allclose(actual("envelope_norm")[INTERIOR], norm, rtol=1e-5)
    np.testing.assert_allclose(actual("brightness")[INTERIOR], hertz, rtol=1e-4)
    np.testing.assert_allclose(actual("centroid")[INTERIOR], np.log2(hertz / 1000), atol=0.01)


def test_white_noise_envelope_is_proportional_to_bandwidth():
    noise = np.random.default_rng(0).standard_normal(44_100 * 30)
    mean = (10 ** (create_column_getter(noise, 44_100)("envelope") / 10)).mean(0)
    widths = np.diff([0, 62.5, 125, 250, 500, 1000, 2000, 4000, 8000, 16_000, 22_050])
    np.testing.assert_allclose(mean, widths / 22_050, rtol=0.08)


def test_bands_above_nyquist_are_constant():
    actual = create_column_getter(generate_sweep(8000), 8000)
    assert np.allclose(actual("envelope")[:, 8:], -120)
    assert (actual("flatness")[:, 17:] == 1).all()
    assert (actual("flatness")[:, :17].std(0) > 0.01).all()


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_plp_matches_reference(rate):
    """The reference solves the normal equations directly, and computes the cepstrum by FFT."""
    samples = generate_sweep(rate)
    spectrum = compute_power_spectrum(samples, rate)
    bark = 6 * np.arcsinh(np.linspace(0, rate / 2, len(spectrum)) / 600)
    loudness = []
    for center in np.linspace(0, bark[-1], max(20, int(np.ceil(bark[-1])) + 1))[1:-1]:
        decades = np.interp(center - bark, [-1.3, -0.5, 0.5, 2.5], [-2, 0, 0, -2], -99, -99)
        w = 2 * np.pi * 600 * np.sinh(center / 6)
        equal = (w**2 + 56.8e6) * w**4 / ((w**2 + 6.3e6) ** 2 * (w**2 + 0.38e9))
        loudness.append(np.cbrt(equal * 10**decades @ spectrum))
    lags = np.fft.irfft(np.pad(loudness, ((1, 1), (0, 0)), "edge"), axis=0)[:19].T
    filters = [np.r_[1, -solve_toeplitz(r[:-1], r[1:])] for r in lags]
    expected = np.fft.irfft(-2 * np.log(np.abs(np.fft.rfft(filters, 8192))))[:, 1:19]
    np.testing.assert_allclose(
        create_column_getter(samples, rate, cepstrum="plp")("plp"), expected, atol=2e-4
    )


@pytest.mark.parametrize("cepstrum", ["mfcc", "plp"])
def test_out_of_band_signal_is_ignored(cepstrum):
    samples, options = (
        generate_sweep(44_100, 0.5),
        {"fmin": 1000, "fmax": 8000, "cepstrum": cepstrum},
    )
    clean = descriptors(samples, 44_100, **options).values
    noisy = descriptors(
        samples + generate_tone(100) + generate_tone(15_000), 44_100, **options
    ).values
    np.testing.assert_allclose(noisy[INTERIOR], clean[INTERIOR], rtol=0.01, atol=0.02)
    crossings = create_column_getter(generate_tone(3000) + generate_tone(100), 44_100, **options)(
        "zcr"
    )
    np.testing.assert_allclose(crossings[INTERIOR], 2 * 3000 / 44_100, rtol=1e-3)


@pytest.mark.parametrize("cepstrum", ["mfcc", "plp"])
@pytest.mark.parametrize("rate", [100, 1000, 11_025, 192_000])
def test_extreme_signals_return_finite_values(rate, cepstrum):
    n, window = rate // 5, max(0.02, 8 / rate)
    parts = [
        np.zeros(n),
        np.ones(n),
        1e9 * generate_tone(rate / 8, rate),
        1e-30 * np.ones(n),
        np.eye(1, n)[0],
    ]
    options = {"cepstrum": cepstrum, "window_seconds": window}
    assert np.isfinite(descriptors(np.concatenate(parts), rate, **options).values).all()


def test_delta_is_zero_at_silence_boundary():
    samples = np.concatenate([np.zeros(1440), generate_tone(1000, 16_000), np.zeros(1600)])
    assert np.abs(create_column_getter(samples, 16_000)("delta_energy")).max() < 0.01


@given(st.lists(st.integers(0, 5000), max_size=5), st.booleans())
def test_frames_are_independent_of_block_size(split_indices, is_baseline):
    options = {"window_seconds": 0.5, "hop_seconds": 0.25, "mpeg7": False} if is_baseline else {}
    extractor, samples = create_descriptor_extractor(4000, **options), generate_sweep(4000, 1.3)
    stream, blocks = extractor.create_stream(), np.split(samples, sorted(split_indices))
    parts = [stream.push(block, i == len(split_indices)) for i, block in enumerate(blocks)]
    np.testing.assert_array_equal(
        np.concatenate(parts), extractor.create_stream().push(samples, True)
    )


def test_frames_are_independent_of_thread_count():
    serial, threaded = (
        descriptors(generate_sweep(16_000, 30), 16_000, n_threads=n).values for n in (1, 3)
    )
    np.testing.assert_array_equal(serial, threaded)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "empty"),
        ([0.1, np.nan], {}, "NaN"),
        ([0.1] * 500 + [np.nan] + [0.1] * 500, {"hop_seconds": 0.001}, "NaN"),
        ([0.1], {"cepstrum": "lpc"}, "cepstrum"),
        ([0.1], {"fmin": 1010, "fmax": 1040}, "apart"),
        ([0.1], {"fmax": 9000}, "half the sample rate"),
    ],
)
def test_invalid_input_raises_input_error(samples, options, message):
    with pytest.raises(InputError, match=message):
        descriptors(np.array(samples), 16_000, **options)
