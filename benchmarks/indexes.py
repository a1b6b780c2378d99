"""Large synthetic indexes, and the exact searches of FAISS and USearch on their vectors."""

import shutil

import numpy as np
from joblib import cpu_count
lazy import faiss
lazy from usearch.index import MetricKind, search

import aedfast
lazy from aedfast._serialization.signature import FileSignature, read_signature
lazy from aedfast.search import store
lazy from aedfast.search.queries import make_cosine_query


def make_query(index):
    """Return a ``(path, onset, offset)`` example in the first recording."""
    return index.recordings()[0].path, 6.0, 9.0


def get_codes(index: aedfast.Index):
    return index.archive.snapshot.codes


def tile_index(index: aedfast.Index, directory, hours, n_files, audio=None):
    """Return an index of ``hours`` in ``n_files`` recordings that repeats ``index``'s vectors.

    Its recordings are all symbolic links to the file ``audio``, or do not exist if that is None.
    """
    directory.mkdir()
    shutil.copy(index.path / store.FEATURES_FILE, directory)
    store.create_database(directory, directory / "audio", {}, 3600 * hours)
    writer = store.IndexWriter(directory, store.read_snapshot(directory))
    signature = read_signature(audio) if audio else FileSignature(0, 0, 0)
    codes, step_seconds = get_codes(index), index.describe()["step_seconds"]
    n_rows = round(3600 * hours / n_files / step_seconds)
    for file_index in range(n_files):
        name = f"{file_index // 1000:03}/{file_index:06}.wav"
        if audio:
            link = directory / "audio" / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(audio)
        rows = codes.take(file_index * n_rows + np.arange(n_rows), 0, mode="wrap")
        writer.append(name, n_rows * step_seconds, signature, (), rows)
        if file_index % (1 + 2**19 // n_rows) == 0:
            writer.commit()
    writer.commit()
    return aedfast.Index(directory)


def make_peer_searches(index: aedfast.Index, example):
    """Return each library's search for ``example``, on the index's values at one byte each."""
    codes, n_threads = get_codes(index), cpu_count()
    values = np.hstack([codes & 15, codes >> 4])
    values -= 8
    query = make_cosine_query(index.vectors([example])[0]).weights[np.newaxis]
    quantizer, metric = faiss.ScalarQuantizer.QT_8bit_direct_signed, faiss.METRIC_INNER_PRODUCT
    # FAISS parallelizes over queries and not over rows, so each thread gets a shard.
    shards = faiss.IndexShards(values.shape[1], True, True)
    for rows in np.array_split(values, n_threads):
        shard = faiss.IndexScalarQuantizer(values.shape[1], quantizer, metric)
        shard.add_sa_codes(rows + np.uint8(128))
        shards.add_shard(shard)
    signed = values.view(np.int8)
    return {
        "FAISS": lambda: shards.search(query.astype(np.float32), 20),
        "USearch": lambda: search(signed, query, 20, MetricKind.IP, exact=True, threads=n_threads),
    }
