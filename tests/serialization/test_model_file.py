import io
import json
import zipfile
from functools import partial

import numpy as np
import pytest

import aedfast
from aedfast._serialization.migrations import FORMAT_VERSION, migrate_tree
from aedfast.methods import METHODS
from tests.sounds import make_class_clips, make_scene
from tests.test_stored_models import MODELS_DIRECTORY, compute_bands, detect_events, load_stored


@pytest.fixture(scope="module", params=METHODS)
def model_path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.aed"
    clips, names = make_class_clips(3, seconds=1)
    names = [{"hum": "Baby cry, infant cry", "tick": "Möwe"}.get(name, name) for name in names]
    aedfast.Detector(request.param, n_synthetic=4, fmin=50).fit(clips, names).save(path)
    return path


def rewrite_tree(path, mutate, compression=zipfile.ZIP_STORED):
    """Return a copy of a model file after ``mutate(tree)``."""
    data = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(data, "w", compression) as new:
        tree = json.loads(old.read("model.json"))
        mutate(tree)
        for name in old.namelist():
            new.writestr(name, json.dumps(tree) if name == "model.json" else old.read(name))
    path.with_name("changed.aed").write_bytes(data.getvalue())
    return path.with_name("changed.aed")


def iter_slots(node):
    for key, value in enumerate(node) if isinstance(node, list) else node.items():
        yield node, key
        if isinstance(value, list | dict):
            yield from iter_slots(value)


def test_class_names_and_settings_round_trip(model_path):
    detector = aedfast.load(model_path)
    assert list(detector.classes_) == ["Baby cry, infant cry", "Möwe", "chirp"]
    assert (detector.fmin, detector.get_params()["n_synthetic"]) == (50, 4)


def test_newer_format_error_suggests_an_upgrade(model_path):
    with pytest.raises(aedfast.ModelFileError, match="upgrade aedfast"):
        aedfast.load(rewrite_tree(model_path, lambda tree: tree.update(version=99)))


def test_oversized_and_compressed_members_are_rejected(model_path):
    def inflate_shape(tree):
        next(node for node, key in iter_slots(tree) if key == "shape")["shape"] = [10**6, 10**6]

    with pytest.raises(aedfast.ModelFileError, match="over the limit"):
        aedfast.load(rewrite_tree(model_path, inflate_shape))
    with pytest.raises(aedfast.ModelFileError, match="compressed"):
        aedfast.load(rewrite_tree(model_path, lambda tree: None, zipfile.ZIP_DEFLATED))


def test_foreign_file_error_includes_path(tmp_path):
    np.savez(tmp_path / "arrays.npz", a=np.array([print], object))
    (tmp_path / "empty.aed").touch()
    for name in ("arrays.npz", "empty.aed"):
        with pytest.raises(aedfast.ModelFileError, match=f"{name} is not an aedfast model"):
            aedfast.load(tmp_path / name)


def test_corrupt_bytes_raise_model_file_error_or_give_the_same_model(model_path):
    data, corrupt_path = model_path.read_bytes(), model_path.with_name("corrupt.aed")
    expected, rng = aedfast.load(model_path).describe(), np.random.default_rng(0)
    # The checksums cover the members, so only a change to ZIP metadata can be accepted.
    directory_start = data.index(b"PK\x01\x02", data.rindex(b"PK\x03\x04"))
    n_accepted, n_trials = 0, 200
    for trial in range(n_trials):
        offset = rng.integers(directory_start if trial % 2 else 0, len(data))
        noise = rng.bytes(rng.integers(1, 5))
        rest = b"" if trial % 3 == 0 else data[offset + len(noise) :]
        corrupt_path.write_bytes(data[:offset] + noise + rest)
        try:
            detector = aedfast.load(corrupt_path)
        except aedfast.ModelFileError:
            continue
        assert detector.describe() == expected
        n_accepted += 1
    assert 3 <= n_accepted < n_trials / 2


REPLACEMENTS = [None, True, -1, 0, 1, 3, 2**31 - 1, 10**30, 0.5, np.nan, "", "Linear", [], [0], {}]


@pytest.mark.filterwarnings("ignore")
def test_mutated_tree_raises_model_file_error_or_gives_a_working_model(model_path):
    rng = np.random.default_rng(0)

    def replace_random_value(tree):
        slots = list(iter_slots(tree))
        node, key = slots[rng.integers(len(slots))]
        node[key] = REPLACEMENTS[rng.integers(len(REPLACEMENTS))]

    n_accepted, n_trials = 0, 200
    for _ in range(n_trials):
        try:
            detector = aedfast.load(rewrite_tree(model_path, replace_random_value))
        except aedfast.ModelFileError:
            continue
        assert detector.timeline(make_scene(1.5, [])).offsets[-1] == 1.5
        n_accepted += 1
    assert 10 <= n_accepted < n_trials


def test_failed_save_preserves_the_existing_file(model_path, monkeypatch):
    before = model_path.read_bytes()

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "writestr", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        aedfast.load(model_path).save(model_path)
    assert model_path.read_bytes() == before
    assert not list(model_path.parent.glob(".*"))


def rewrite_array(path, member, dtype, mutate, copy):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name == member:
                mutate(data := np.frombuffer(data, dtype).copy())
            new.writestr(name, bytes(data))
    return copy


def list_float_arrays(path):
    tree = json.loads(zipfile.Path(path, "model.json").read_text("utf-8"))
    migrate_tree(tree["root"], tree["version"])  # errors use the current field names
    nodes = [(key, node[key]) for node, key in iter_slots(tree) if isinstance(node[key], dict)]
    return [(k, n["array"], n["dtype"]) for k, n in nodes if "f" in n.get("dtype", "")]


@pytest.mark.parametrize(
    "path", sorted(MODELS_DIRECTORY.glob("*/*.aed")), ids=lambda p: str(p)[-30:]
)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_non_finite_array_value_is_rejected(path, value, tmp_path):
    assert len(list_float_arrays(path)) > 3
    for field, *array in list_float_arrays(path):
        copy = rewrite_array(path, *array, lambda a: a.put(-1, value), tmp_path / path.name)
        # In these two fields, NaN means "not measured".
        if field not in ("average_precision", "background_rates") or not np.isnan(value):
            with pytest.raises(aedfast.ModelFileError, match=f"{field} (holds NaN|must be)"):
                load_stored(copy)


@pytest.mark.parametrize("name", ["smooth-max", "frame-svm", "mifv", "encoder"])
@pytest.mark.parametrize("value", [0, 3e38, -1])
@pytest.mark.filterwarnings("ignore")
def test_extreme_arrays_are_rejected_or_give_finite_results(name, value, tmp_path):
    path, probe = MODELS_DIRECTORY / "1" / f"{name}.aed", [make_scene(1, [(0, 1, "chirp")])]
    n_accepted = 0
    for field, *array in list_float_arrays(path):
        try:
            model = load_stored(
                rewrite_array(path, *array, lambda a: a.fill(value), tmp_path / path.name)
            )
        except aedfast.ModelFileError:
            continue
        result = model.transform(probe) if name == "encoder" else model.predict_proba(probe)
        assert np.isfinite(result).all(), field
        n_accepted += 1
    assert n_accepted >= 1


def test_format_1_is_saved_in_the_current_format(tmp_path):
    old = load_stored(MODELS_DIRECTORY / "1/own-features.aed")
    assert old.describe()["notes"] == []
    old.save(tmp_path / "own-features.aed")
    tree = json.loads(zipfile.Path(tmp_path / "own-features.aed", "model.json").read_text("utf-8"))
    assert tree["version"] == FORMAT_VERSION
    assert detect_events(load_stored(tmp_path / "own-features.aed")) == detect_events(old)
    with pytest.raises(aedfast.InputError, match="gives 5 features, in place of 6"):
        aedfast.load(
            MODELS_DIRECTORY / "1/own-features.aed",
            features=lambda *arguments: compute_bands(*arguments)[:, 1:],
        )


@pytest.mark.parametrize(
    "mutate",
    [
        lambda rows: rows[:, ::-1],
        lambda rows: rows / np.log(10),
        lambda rows: rows + 0.5,
        lambda rows: rows * [1, 1, 1, 1, 1, 0],
    ],
)
def test_different_function_of_equal_width_is_rejected(mutate):
    with pytest.raises(aedfast.InputError, match=r"test_stored_models:bands.*gives other values"):
        aedfast.load(
            MODELS_DIRECTORY / "2/own-features.aed",
            features=lambda *arguments: mutate(compute_bands(*arguments)),
        )


def test_equivalent_function_is_accepted():
    def compute_float16_bands(segments, sample_rate):
        return compute_bands(segments, sample_rate).astype(np.float16)

    path, probe = MODELS_DIRECTORY / "2/own-features.aed", [make_scene(3, [(1, 2, "tick")])]
    actual = aedfast.load(path, features=compute_float16_bands).predict_proba(probe)
    np.testing.assert_allclose(actual, load_stored(path).predict_proba(probe), atol=0.01)
    with pytest.raises(ZeroDivisionError):
        aedfast.load(path, features=lambda *_: 1 / 0)


def test_stochastic_function_loads_and_is_named_in_errors(tmp_path):
    def compute_noisy_bands(rng, segments, sample_rate):
        return compute_bands(segments, sample_rate) + rng.normal(0, 0.2, (len(segments), 6))

    function = partial(compute_noisy_bands, np.random.default_rng(0))
    detector = aedfast.Detector(features=function, n_synthetic=2, n_threads=1)
    detector.fit(*make_class_clips(2, seconds=1)).save(tmp_path / "m.aed")
    for _ in range(20):
        assert len(aedfast.load(tmp_path / "m.aed", features=function).classes_) == 3
    with pytest.raises(
        aedfast.ModelFileError, match=r"test_model_file:test_sto.*<locals>\.compute_noisy_bands"
    ):
        aedfast.load(tmp_path / "m.aed")
