from hypothesis import given
from hypothesis import strategies as st

from aedfast.labels.class_names import map_to_canonical_names


@given(st.permutations(["Dog", "dog", "dog ", "Möwe", "Mo\u0308we", "möwe", "sea  gull", "WOTH"]))
def test_most_frequent_spelling_is_canonical_in_any_order(names):
    assert map_to_canonical_names(names) == {
        **dict.fromkeys(["Dog", "dog", "dog "], "dog"),
        **dict.fromkeys(["Möwe", "Mo\u0308we", "möwe"], "Möwe"),
        "sea  gull": "sea gull",
        "WOTH": "WOTH",
    }
