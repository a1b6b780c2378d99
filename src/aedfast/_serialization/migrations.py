"""Converts the JSON tree of an older model file to the current class and field names.

To add, drop or rename a stored field, or to rename a stored class, append a step to the newest
format. If that format has been released, start the next one. Steps run in order, so each uses the
names that the steps before it produce. A field of a base class needs a step for each subclass.
"""

from typing import Any, NamedTuple


class AddField(NamedTuple):
    """``default`` is a JSON value that preserves the results of older files."""

    class_name: str
    field: str
    default: Any


class DropField(NamedTuple):
    class_name: str
    field: str


class RenameField(NamedTuple):
    class_name: str
    field: str
    new_field: str


class RenameClass(NamedTuple):
    class_name: str
    new_class_name: str


# The steps that lead to each format from the previous one.
MIGRATIONS: dict[int, list[AddField | DropField | RenameField | RenameClass]] = {
    2: [
        AddField("Model", "notes", []),
        AddField("Model", "trained_on", None),
        AddField("Model", "fine_stage", None),
        AddField("Leveller", "near", 0),
        AddField("Leveller", "cap", 0.0),
        AddField("FilterEnergies", "texture", None),
        AddField("FilterEnergies", "damping", None),
        AddField("FilterEnergies", "in_bytes", False),
        AddField("SmoothScorer", "competition", 0.0),
        AddField("CustomFeatures", "fingerprint", None),
    ],
    3: [
        RenameClass("EventRule", "PostprocessingConfig"),
        RenameClass("FineStage", "EventLocalizer"),
        RenameField("EventLocalizer", "outlines", "parameters"),
        RenameClass("Outline", "LocalizerParameters"),
        RenameField("LocalizerParameters", "seed", "trigger_logit"),
        RenameField("LocalizerParameters", "hold", "sustain_logit"),
        RenameField("LocalizerParameters", "profile", "band_weights"),
        RenameField("LocalizerParameters", "rule", "level_rule"),
        RenameField("LocalizerParameters", "gap", "max_gap_frames"),
        RenameField("LocalizerParameters", "least", "min_frames"),
        RenameField("LocalizerParameters", "weights", "evidence_weights"),
        RenameField("LocalizerParameters", "cost", "event_penalty"),
        RenameField("LocalizerParameters", "scoring", "score_weights"),
        RenameField("LocalizerParameters", "output", "network_output"),
        RenameField("LocalizerParameters", "faintest", "skip_logit"),
        RenameField("Model", "window", "window_length"),
        RenameField("Model", "rule", "postprocessing"),
        RenameField("Model", "trained_on", "training_fingerprints"),
        RenameField("Model", "fine_stage", "localizer"),
        RenameField("ContextFeatures", "front", "frame_extractor"),
        RenameField("ContextFeatures", "grid", "layout"),
        RenameField("ContextFeatures", "reach", "surround_radius"),
        RenameField("CustomFeatures", "front", "frame_extractor"),
        RenameField("CustomFeatures", "grid", "layout"),
        RenameField("FineFrames", "fine", "narrowband"),
        RenameField("Leveller", "tilt", "pre_emphasis"),
        RenameField("Leveller", "before", "past_blocks"),
        RenameField("Leveller", "after", "future_blocks"),
        RenameField("Leveller", "power", "exponent"),
        RenameField("Leveller", "near", "cap_radius"),
        RenameField("Leveller", "cap", "cap_ratio"),
        RenameField("Bank", "span", "cell_frames"),
        RenameField("Bank", "merge", "cell_bands"),
        RenameField("Pooling", "sizes", "group_sizes"),
        RenameField("Pooling", "share", "mean_weight"),
        RenameField("Damping", "usual", "principal_projection"),
        RenameField("FineScale", "leveller", "normalizer"),
        RenameField("FilterEnergies", "front", "frame_extractor"),
        RenameField("FilterEnergies", "grid", "layout"),
        RenameField("FilterEnergies", "leveller", "normalizer"),
        RenameField("FilterEnergies", "rivalry", "lateral_inhibition"),
        RenameField("FilterEnergies", "fine", "narrowband"),
        RenameField("FilterEnergies", "damping", "norm_compressor"),
        RenameField("FilterEnergies", "in_bytes", "is_quantized"),
        RenameField("ProjectedFeatures", "front", "frame_extractor"),
        RenameField("ProjectedFeatures", "grid", "layout"),
        RenameField("ProjectedFeatures", "anchors", "centroids"),
        RenameField("SoftCounts", "front", "frame_extractor"),
        RenameField("SoftCounts", "grid", "layout"),
        RenameField("FrameScorer", "kept", "stored_frames"),
        RenameField("JoinedScorer", "bounds", "column_offsets"),
        RenameField("JoinedScorer", "order", "class_order"),
        RenameClass("Codebook", "EncoderModel"),
        RenameClass("FineFrames", "DualResolutionFrames"),
        RenameClass("Leveller", "GainNormalizer"),
        RenameClass("Bank", "FilterBankShape"),
        RenameClass("Pooling", "EnergyPooling"),
        RenameClass("Texture", "TextureStatistics"),
        RenameClass("Damping", "NormCompressor"),
        RenameClass("FineScale", "NarrowbandBranch"),
        RenameClass("FilterEnergies", "FilterBankExtractor"),
        RenameClass("Grid", "SegmentLayout"),
        RenameClass("JoinedScorer", "MergedScorer"),
        AddField("Model", "frequency_bands", None),
        AddField("Model", "background_rates", None),
        AddField("Model", "label_fingerprints", None),
        AddField("Model", "adaptation", None),
    ],
}
FORMAT_VERSION = max(MIGRATIONS)


def migrate_tree(node: Any, version: int) -> None:
    """Convert ``node`` and its descendants from format ``version`` to the current one, in place."""
    if isinstance(node, list):
        for child in node:
            migrate_tree(child, version)
    elif isinstance(node, dict) and "kind" in node:
        for target_version in range(version + 1, FORMAT_VERSION + 1):
            _migrate_node(node, target_version)
        migrate_tree(list(node["fields"].values()), version)


def _migrate_node(node: dict[str, Any], target_version: int) -> None:
    fields = node["fields"]
    for step in MIGRATIONS[target_version]:
        if step.class_name != node["kind"]:
            continue
        match step:
            case AddField():
                fields[step.field] = step.default
            case DropField():
                fields.pop(step.field, None)
            case RenameField() if step.field in fields:  # a field with a default may be absent
                fields[step.new_field] = fields.pop(step.field)
            case RenameClass():
                node["kind"] = step.new_class_name
