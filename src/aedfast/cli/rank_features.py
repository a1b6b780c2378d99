"""``aedfast rank-features``."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from aedfast.cli import terminal
from aedfast.cli.declarations import declare_option
from aedfast.cli.options import (
    Audio,
    FailureReporter,
    Fmax,
    Fmin,
    Jobs,
    LabelFlags,
    Overwrite,
    SampleRate,
    SourceFlags,
    write_output,
)
from aedfast.exceptions import InputError
lazy from aedfast._utils.threads import limit_threads
lazy from aedfast.features.fitting import FeatureTrainer
lazy from aedfast.labels.tables import encode_rows, quote_cell
lazy from aedfast.training.config import create_config
lazy from aedfast.training.dataset import make_examples
lazy from aedfast.training.descriptor_ranking import DescriptorRanking, rank_descriptors

DELIMITERS = {".csv": ",", ".tsv": "\t"}


def rank_features(
    audio: Audio,
    labels: LabelFlags,
    source: SourceFlags,
    output: Annotated[
        Path | None,
        declare_option("FILE", "A .csv or .tsv for every descriptor.", "--output", "-o"),
    ] = None,
    top: Annotated[
        int, declare_option("N", "Descriptors to list by information gain.", min=1)
    ] = 10,
    cepstrum: Annotated[str, declare_option("NAME", "mfcc or plp.")] = "mfcc",
    max_frames: Annotated[int, declare_option("N", "Frames to sample.", min=2)] = 20_000,
    sample_rate: SampleRate = None,
    fmin: Fmin = None,
    fmax: Fmax = None,
    seed: Annotated[int, declare_option("N", "Random seed.", min=0)] = 0,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Show which descriptors tell each class from the rest.

    CFS is correlation-based feature selection. It needs clean clips or timed labels.
    """
    if output and output.suffix.lower() not in DELIMITERS:
        raise InputError(f"the output {output} must end in .csv or .tsv")
    training_set = labels.read_training_set(audio, source)
    inputs = [*audio, *training_set.paths, *labels.list_files()]
    examples = make_examples(source.apply_to_labels(training_set))
    failures = FailureReporter()
    with ExitStack() as stack:
        if output:
            file = stack.enter_context(
                write_output(output, inputs, command="rank-features", overwrite=overwrite)
            )
        stack.enter_context(limit_threads(jobs))
        progress = stack.enter_context(terminal.show_progress())
        options = {"sample_rate": sample_rate, "fmin": fmin, "fmax": fmax, "cepstrum": cepstrum}
        config = create_config("frame-svm", options, seed)
        trainer = FeatureTrainer(None, None, progress, failures)
        ranks = rank_descriptors(config, examples, trainer, max_frames)
        if output:
            file.write(_encode_table(ranks, DELIMITERS[output.suffix.lower()]))
    rows = []
    for class_name, gains, selected in ranks:
        informative = [name for name, gain in gains.items() if gain > 0]
        families = map(_summarize_families, (selected, informative[:top]))
        rows.append([class_name, str(len(selected)), *families])
    terminal.print_table(
        ["Class", "# CFS", "CFS", f"Information gain (top {top})"], rows, text_columns=4
    )
    if output:
        terminal.print_message(f"Wrote {output}")
    failures.exit_if_any()


def _summarize_families(names: Sequence[str]) -> str:
    """Return ``mfcc (2), zcr`` for ``mfcc_3``, ``zcr`` and ``mfcc_1``."""
    counts = Counter(re.sub(r"_\d+$", "", name) for name in names)
    return ", ".join(name if count == 1 else f"{name} ({count})" for name, count in counts.items())


def _encode_table(ranks: Sequence[DescriptorRanking], delimiter: str) -> bytes:
    rows = [
        [quote_cell(class_name, delimiter), name, f"{gain:.6f}", str(int(name in selected))]
        for class_name, gains, selected in ranks
        for name, gain in gains.items()
    ]
    return encode_rows([["class", "descriptor", "information_gain", "cfs"], *rows], delimiter)
