"""Against a real scheduler and two workers, on loopback."""

import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import soundfile

import aedfast
from aedfast._parallel.mapping import TIMEOUT_SETTING, map_recordings
from aedfast.audio.discovery import AudioPath
from tests.cluster import TIMEOUT_SECONDS, start_cluster
from tests.search.helpers import read_index_contents
from tests.sounds import make_tagged_set

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster_processes(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("dask")) as cluster_processes:
        yield cluster_processes


@pytest.fixture(scope="module")
def client(cluster_processes):
    with distributed.Client(
        cluster_processes[0], set_as_default=False, timeout=TIMEOUT_SECONDS
    ) as client:
        client.wait_for_workers(2, TIMEOUT_SECONDS)
        yield client


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Relative paths, and their tags."""
    monkeypatch.chdir(tmp_path)
    recordings, tags, _ = make_tagged_set(12)
    for i, recording in enumerate(recordings):
        soundfile.write(f"{i}.wav", *recording)
    return [f"{i}.wav" for i in range(12)], tags


def count_finished_tasks(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


def convert_to_comparable(result):
    if isinstance(result, aedfast.AudioError):
        return str(result)
    return result.seconds, result.margins.tolist(), result.events, result.notes


def test_training_and_scanning_match_local_run(cluster_processes, client, files):
    local = aedfast.Detector(n_synthetic=2).fit(*files)
    before = count_finished_tasks(client)
    remote_estimator = aedfast.Detector(n_synthetic=2, scheduler=cluster_processes[0]).fit(*files)
    assert all(count > before[worker] for worker, count in count_finished_tasks(client).items())
    local.save("local.aed")
    remote_estimator.save("remote.aed")
    assert Path("local.aed").read_bytes() == Path("remote.aed").read_bytes()
    audio = [*files[0], "absent.wav", Path("absent.wav").absolute(), AudioPath("1.wav", channel=2)]
    audio += [AudioPath("2.wav", channel=1), *make_tagged_set(2)[0]]
    assert [*map(convert_to_comparable, remote_estimator.scan(audio))] == [
        *map(convert_to_comparable, local.scan(audio))
    ]


def test_index_build_and_scan_match_local_run(cluster_processes, client, files):
    local, before = aedfast.Index.build(files[0], "local.idx"), count_finished_tasks(client)
    remote_estimator = aedfast.Index.build(files[0], "remote.idx", scheduler=cluster_processes[0])
    assert count_finished_tasks(client) != before
    assert read_index_contents(remote_estimator) == read_index_contents(local)
    detector = aedfast.Detector(n_synthetic=2).fit(*files, index=local)
    expected = [*map(convert_to_comparable, detector.scan(local))]
    assert [
        *map(convert_to_comparable, detector.set_params(scheduler=client).scan(remote_estimator))
    ] == expected


def test_background_mixing_matches_local_run(client, files):
    def fit_and_score(**options):
        detector = aedfast.Detector("mifv", n_words=8, n_synthetic=0, **options)
        detector.fit(files[0][1:], files[1][1:], backgrounds=files[0][:1])
        return detector.decision_function(files[0])

    np.testing.assert_array_equal(fit_and_score(scheduler=client), fit_and_score())


def test_cluster_is_used_only_on_request(client, files):
    before = count_finished_tasks(client)
    with client.as_current():
        expected = aedfast.Encoder(n_words=8).fit_transform(files[0])
    assert count_finished_tasks(client) == before
    with aedfast.cluster(client):
        actual = aedfast.Encoder(n_words=8, cache="frames").fit_transform(files[0])
    assert count_finished_tasks(client) != before
    np.testing.assert_array_equal(actual, expected)
    assert len(list(Path("frames").iterdir())) == 12


@pytest.mark.parametrize("scheduler", ["", 8786, "nonsense://127.0.0.1:1"])
def test_invalid_scheduler_raises_input_error(scheduler):
    with pytest.raises(aedfast.InputError, match="scheduler"), aedfast.cluster(scheduler):
        pass


def test_killed_worker_loses_no_results(cluster_processes, client, files):
    encoder, audio = aedfast.Encoder(n_words=8).fit(files[0]), files[0] * 40
    expected = encoder.transform(audio)

    def iter_jobs():
        for i, path in enumerate(audio):
            if i == 60:  # the worker holds tasks and results
                cluster_processes[1][0].kill()
            yield path

    np.testing.assert_array_equal(
        encoder.set_params(scheduler=client).transform(iter_jobs()), expected
    )
    assert cluster_processes[1][0].wait(TIMEOUT_SECONDS)
    assert len(client.nthreads()) == 1


def test_missing_workers_and_lost_scheduler_raise_errors(tmp_path, files):
    import dask

    encoder = aedfast.Encoder(n_words=8).fit(files[0])
    with (
        start_cluster(tmp_path, n_workers=0) as (address, (scheduler,)),
        distributed.Client(address, set_as_default=False, timeout=5) as client,
        aedfast.cluster(client),
    ):
        with (
            dask.config.set({TIMEOUT_SETTING: "1s"}),
            pytest.warns(aedfast.AedfastWarning, match="no workers; waiting 1 s"),
            pytest.raises(aedfast.AedfastError, match="no workers; start some"),
        ):
            encoder.transform(files[0])

        def iter_jobs():
            yield from files[0][:2]
            scheduler.kill()

        with (
            pytest.warns(aedfast.AedfastWarning, match="no workers"),
            pytest.raises(aedfast.AedfastError, match=f"lost the Dask scheduler at {address}"),
        ):
            encoder.transform(iter_jobs())


def test_file_that_kills_worker_fails_alone(tmp_path):
    import dask

    def exit_on_fatal_path(path):
        return os._exit(1) if path == "/fatal.wav" else path

    paths = ["/a.wav", "/b.wav", "/fatal.wav", "/c.wav", "/d.wav"]
    settings = {"distributed.scheduler.allowed-failures": 0, "temporary-directory": str(tmp_path)}
    cluster_options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(settings | {TIMEOUT_SETTING: TIMEOUT_SECONDS}),
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **cluster_options) as local,
        distributed.Client(local, set_as_default=False) as client,
        warnings.catch_warnings(action="ignore"),  # of no workers, while this one starts again
    ):
        results = list(map_recordings(exit_on_fatal_path, paths, scheduler=client))
    assert str(results.pop(2)).startswith("/fatal.wav: every Dask worker that tried it died")
    assert results == paths[:2] + paths[3:]
