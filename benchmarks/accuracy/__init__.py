"""The accuracy suite. It uses only the public API, so it also runs on earlier releases.

A protocol is a function ``(make_detector, quick) -> {metric: value}``. ``make_detector(**options)``
returns an unfitted ``Detector`` with an integer ``random_state``. The quick form uses less data and
a split that rotates with that seed, so compare quick results only at equal seeds.
"""

from functools import partial

from benchmarks.accuracy import (
    classic,
    curated,
    field,
    papers,
    pretrained,
    review,
    search,
    verdicts,
)

# These measure the training of one detector, so they apply to any method and to ablations.
PROTOCOLS = {
    "forest": field.evaluate_forest,
    "forest_backgrounds": partial(field.evaluate_forest, use_backgrounds=True),
    "gunshots": field.evaluate_gunshots,
    "gunshots_backgrounds": partial(field.evaluate_gunshots, use_backgrounds=True),
    "argus": field.evaluate_argus,
    "owl": field.evaluate_owl,
    "neotropical": field.evaluate_neotropical,
    "few_marks": curated.evaluate_few_marks,
    "long_files": curated.evaluate_long_files,
    "unheard": curated.evaluate_unheard,
    "unheard_backgrounds": partial(curated.evaluate_unheard, use_backgrounds=True),
    "soundscapes": curated.evaluate_soundscapes,
    "nips4b_tags": curated.evaluate_nips4b,
    "nips4b_times": partial(curated.evaluate_nips4b, use_events=True),
    "esc25": partial(curated.evaluate_esc, name="esc25"),
    "finch": curated.evaluate_finch,
    "piha": curated.evaluate_piha,
}
# These run only when they are named: they are slow, or need a package that is no dependency.
OPTIONAL_PROTOCOLS = {
    "soundscapes_swapped": partial(curated.evaluate_soundscapes, mix="scapes-swapped"),
    "esc10": partial(curated.evaluate_esc, name="esc10"),
    "report_verdicts_nips4b": partial(search.evaluate_report_verdicts, name="nips4b"),
    "report_verdicts_soundscapes": partial(search.evaluate_report_verdicts, name="soundscapes"),
    "review_nips4b": partial(search.evaluate_search, name="nips4b", use_review_page=True),
    "review_soundscapes": partial(search.evaluate_search, name="soundscapes", use_review_page=True),
    "frame_svm": papers.evaluate_frame_svm,
    "clean_clips": papers.evaluate_clean_clips,
    "clean_clips_backgrounds": partial(papers.evaluate_clean_clips, use_backgrounds=True),
    "birdnet": pretrained.evaluate_birdnet,
}
ALL_PROTOCOLS = {
    **PROTOCOLS,
    "search_nips4b": partial(search.evaluate_search, name="nips4b"),
    "search_soundscapes": partial(search.evaluate_search, name="soundscapes"),
    "verdicts_forest": verdicts.evaluate_forest,
    "verdicts_gunshots": verdicts.evaluate_gunshots,
    "verdicts_soundscapes": verdicts.evaluate_soundscapes,
    "verdicts_nips4b": verdicts.evaluate_nips4b,
    "review_esc10": review.evaluate_review,
    "paper_methods": papers.evaluate_paper_methods,
    "musk1": partial(classic.evaluate_bag_estimators, name="musk1"),
    "elephant": partial(classic.evaluate_bag_estimators, name="elephant"),
    **OPTIONAL_PROTOCOLS,
}
LOWER_IS_BETTER = {
    "count_error",
    "cut_count_change",
    "false_alarms",
    "false_alarms_before",
    "false_alarms_one_round",
    "false_tag_rate",
    "max_false_alarms",
}
