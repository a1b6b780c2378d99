"""sed_eval, set up as the DCASE challenges use it. The benchmarks time this too."""


def compute_sed_eval_metrics(
    predicted, reference, segment_seconds=1.0, collar_seconds=0.2, collar_share=0.2
):
    """Return its segment and event metrics for a list of events per recording on each side."""
    from sed_eval.sound_event import EventBasedMetrics, SegmentBasedMetrics

    classes = sorted({event[2] for events in (*predicted, *reference) for event in events})
    zero = {"empty_system_output_handling": "zero_score"}
    segments = SegmentBasedMetrics(classes, segment_seconds)
    events = EventBasedMetrics(
        classes, t_collar=collar_seconds, percentage_of_length=collar_share, **zero
    )
    segments.empty_system_output_handling = "zero_score"
    for pair in zip(reference, predicted, strict=True):
        sides = [
            [{"onset": e[0], "offset": e[1], "event_label": e[2]} for e in side] for side in pair
        ]
        segments.evaluate(*sides)
        events.evaluate(*sides)
    return segments, events
