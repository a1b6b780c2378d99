"""``aedfast encode``."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from aedfast.cli import terminal
from aedfast.cli.declarations import declare_argument, declare_option
from aedfast.cli.options import (
    ExecutionFlags,
    FeatureFlags,
    Fmax,
    Fmin,
    Overwrite,
    Resume,
    SampleRate,
    SourceFlags,
    prepare_outputs,
)
from aedfast.exceptions import AudioError, InputError
lazy from aedfast._serialization.arrays import write_npy
lazy from aedfast.audio.discovery import AudioFile, find_audio
lazy from aedfast.cli.jobs import ResumableRun
lazy from aedfast.encoder import Encoder
lazy from aedfast.features.encoding import EncodingResult
lazy from aedfast.labels.tables import encode_rows, quote_cell
lazy from aedfast.output.run_state import ENCODING_CODEC, get_state_path, open_run_state
lazy from aedfast.output.writers import FAILED, get_status_path, open_status_log
lazy from aedfast.types import Float32, Recording


@dataclass(frozen=True)
class EncoderFlags:
    """The settings of a new encoder."""

    encoding: Annotated[
        str | None, declare_option("NAME", "fisher, supervector or segments.  [default: fisher]")
    ] = None
    n_words: Annotated[int | None, declare_option("M", "Components of the frame GMM.")] = None
    n_components: Annotated[int | None, declare_option("K", "Components of the segment GMM.")] = (
        None
    )
    sample_rate: SampleRate = None
    fmin: Fmin = None
    fmax: Fmax = None
    random_state: Annotated[
        int | None, declare_option("N", "Random seed.  [default: 0]", "--seed")
    ] = None


def encode(
    audio: Annotated[
        list[Path],
        declare_argument(
            "[ENCODER.aed] AUDIO", "Audio or video files, or directories.", readable=False
        ),
    ],
    output: Annotated[Path, declare_option("FILE", "The .npy matrix to write.", "--output", "-o")],
    settings: EncoderFlags,
    feature_flags: FeatureFlags,
    source: SourceFlags,
    work: ExecutionFlags,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Turn each recording into a feature vector, without labels.

    An encoder is learned from the recordings and saved beside the output. Name it first in a later
    run to get vectors that can be compared with these.
    """
    keywords: dict[str, Any] = {
        name: value for name, value in vars(settings).items() if value is not None
    }
    given_encoder = audio[0] if audio[0].suffix.lower() == ".aed" else None
    if given_encoder and keywords:
        raise InputError(
            f"{given_encoder} has its settings already, so {min(keywords)} cannot be set"
        )
    if output.suffix.lower() != ".npy":
        raise InputError(f"the output {output} must end in .npy")
    function = feature_flags.import_function()
    files = find_audio(audio[1:] if given_encoder else audio)
    run = ResumableRun(files, output, resume=resume)
    paths = [file.path for file in files]
    index_path, saved_encoder = output.with_suffix(".index.csv"), output.with_suffix(".encoder.aed")
    outputs = [output, index_path, get_status_path(output)]
    if not given_encoder:
        outputs.append(saved_encoder)
    prepare_outputs(outputs, [*audio, *paths])
    recordings = source.make_recordings(paths)

    with (
        open_run_state(output, "encode", outputs, overwrite=overwrite) as state,
        run.use_journal(state, keep_results=False),
    ):
        # A new encoder has a hidden path until the matrix is written, so the two always match.
        encoder_path = given_encoder or get_state_path(output).with_suffix(".encoder")
        new_encoder = Encoder(**keywords, features=function)
        requested_params = new_encoder.get_params()
        if not given_encoder and not (resume and encoder_path.exists()):
            _fit_encoder(work.configure_estimator(new_encoder), recordings).save(encoder_path)
        encoder = Encoder.load(encoder_path, features=function)
        encoder_bytes = encoder_path.read_bytes()
        if not given_encoder and encoder.get_params() != requested_params:
            raise InputError(
                f"{output} cannot be resumed: it was begun with other settings; "
                "omit --resume to start again"
            )
        work.configure_estimator(encoder)
        outcomes = run.iter_outcomes(
            encoder_path,
            source,
            lambda indices: encoder.scan([recordings[index] for index in indices]),
            ENCODING_CODEC,
        )
        with open_status_log(output, state) as log, ExitStack() as stack:
            if not given_encoder:  # written before the matrix, and renamed right after it
                file = stack.enter_context(state.write_file(saved_encoder))
                file.write(encoder_bytes)
                file.flush()
            results = log.iter_successes(run.report_outcomes(outcomes))
            with state.write_file(index_path) as index_file, state.write_file(output) as npy_file:
                width = encoder.n_features_out_
                write_npy(npy_file, _iter_indexed_blocks(results, width, index_file), width)
        if not (given_encoder or log.counts[FAILED]):
            encoder_path.unlink()
    if given_encoder and saved_encoder.is_file() and saved_encoder.read_bytes() != encoder_bytes:
        terminal.print_message(
            f"warning: {saved_encoder} is from an earlier run; these rows are from {given_encoder}"
        )
    terminal.print_message(
        f"Rows are listed in {index_path}"
        + ("" if given_encoder else f"; the encoder is {saved_encoder}")
    )
    run.finish_run(log)


def _fit_encoder(encoder: Encoder, recordings: list[Recording]) -> Encoder:
    failures: list[AudioError] = []  # if any file opens, the encoding pass reports the others
    try:
        with terminal.show_progress() as progress:
            return encoder.fit(
                recordings, progress=progress, on_error=lambda _, error: failures.append(error)
            )
    except InputError:
        for error in failures:
            terminal.print_message(f"failed: {error}")
        raise


def _iter_indexed_blocks(
    results: Iterable[tuple[AudioFile, EncodingResult]], width: int, index_file: BinaryIO
) -> Iterator[Float32]:
    """Yield each recording's rows, and write their position in the matrix to ``index_file``."""
    row = 0
    index_file.write(encode_rows([["filename", "row", "n_rows"]], ","))
    for file, result in results:
        n_rows = result.values.size // width
        index_file.write(encode_rows([[quote_cell(file.name, ","), str(row), str(n_rows)]], ","))
        row += n_rows
        yield result.values
