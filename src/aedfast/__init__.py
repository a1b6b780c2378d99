"""Find sounds in recordings, learning from tags on whole files.

The public names load on first use, so that importing the package costs nothing and the array tools
never import an audio library.
"""

# threadpoolctl can only limit an OpenMP library that is already loaded.
from aedfast._core import _runtime  # noqa: F401
lazy from aedfast._parallel.mapping import cluster
lazy from aedfast._utils.bags import Bags
lazy from aedfast.audio.discovery import AudioPath
lazy from aedfast.detector import Detector, load
lazy from aedfast.encoder import Encoder
lazy from aedfast.evaluation.cross_validation import crossval
lazy from aedfast.evaluation.prevalence import estimate_prevalence
lazy from aedfast.evaluation.scoring import evaluate
lazy from aedfast.exceptions import (
    AedfastError,
    AedfastWarning,
    AudioError,
    InputError,
    LabelError,
    ModelFileError,
)
lazy from aedfast.features.descriptors import descriptors
lazy from aedfast.features.selection import CorrelationSelector, InformationGain
lazy from aedfast.features.spectrum import mfcc
lazy from aedfast.gmm.estimator import DiagonalGMM, fisher_vectors, soft_counts, supervectors
lazy from aedfast.labels.annotations import Labels
lazy from aedfast.labels.reader import read_labels
lazy from aedfast.mil.estimators import PerInstance, SmoothMax
lazy from aedfast.mil.frame_svm import FrameSVM
lazy from aedfast.mil.svm import InstanceSVM, WitnessSVM
lazy from aedfast.mil.vectors import FisherVector, MiFV, MiSup, Supervector
lazy from aedfast.report.page import write_report
lazy from aedfast.search.index import Index
lazy from aedfast.search.ranking import Match
lazy from aedfast.types import Analysis, Event, Timeline

__version__ = "0.3.0.dev0"
__all__ = [
    "AedfastError",
    "AedfastWarning",
    "Analysis",
    "AudioError",
    "AudioPath",
    "Bags",
    "CorrelationSelector",
    "Detector",
    "DiagonalGMM",
    "Encoder",
    "Event",
    "FisherVector",
    "FrameSVM",
    "Index",
    "InformationGain",
    "InputError",
    "InstanceSVM",
    "LabelError",
    "Labels",
    "Match",
    "MiFV",
    "MiSup",
    "ModelFileError",
    "PerInstance",
    "SmoothMax",
    "Supervector",
    "Timeline",
    "WitnessSVM",
    "cluster",
    "crossval",
    "descriptors",
    "estimate_prevalence",
    "evaluate",
    "fisher_vectors",
    "load",
    "mfcc",
    "read_labels",
    "soft_counts",
    "supervectors",
    "write_report",
]
