"""Class names: normalizing their spelling, and splitting cells that contain several."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import pairwise

from aedfast.exceptions import LabelError

_PYTHON_LIST = re.compile(r"""\[\s*(?:(?:'[^']*'|"[^"]*")\s*(?:,\s*)?)*\]""")
_PYTHON_STRING = re.compile(r"""'([^']*)'|"([^"]*)\"""")


def normalize_name(name: str) -> str:
    """Collapse whitespace in ``name``, and compose its accents, which macOS decomposes."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def get_name_key(name: str) -> str:
    """Return a key that is equal for all spellings of ``name``."""
    key = unicodedata.normalize("NFKC", normalize_name(name)).casefold()
    return key.removesuffix(".") or key


def map_to_canonical_names(names: Iterable[str]) -> dict[str, str]:
    """Map each spelling to the canonical spelling of its class, independent of their order.

    Spellings that differ only in case, whitespace, Unicode form or a final period are one class.
    The most frequent spelling is canonical, and lower case wins a tie.

    >>> map_to_canonical_names(["Dog", "dog ", "cat"])
    {'Dog': 'dog', 'dog ': 'dog', 'cat': 'cat'}
    """
    counts = Counter(names)
    votes: Counter[str] = Counter()
    for name, count in counts.items():
        votes[normalize_name(name)] += count
    # The most frequent spelling is sorted last, so it overwrites the others.
    canonical = {get_name_key(name): name for name in sorted(votes, key=lambda n: (votes[n], n))}
    return {name: canonical[get_name_key(name)] for name in counts}


def split_cells(
    cells: Collection[str], *, separator: str | None, is_plural: bool, has_row_per_tag: bool
) -> dict[str, list[str]]:
    """Map each distinct cell of a label column to its tags.

    Without ``separator``, a semicolon or a bar always separates tags. So does a line break, or a
    comma with no space after it, unless ``has_row_per_tag``. Other commas depend on the whole
    column: ``dog, cat`` is two tags if each also occurs alone, and ``Baby cry, infant cry`` is one
    if its parts never occur apart. ``is_plural`` says that the heading implies lists.
    """
    if separator is not None:
        return {cell: _strip_all(cell.split(separator) if separator else [cell]) for cell in cells}
    # pandas writes lists as Python literals, such as "['dog', 'cat']".
    literals = {
        cell: _strip_all([single or double for single, double in _PYTHON_STRING.findall(cell)])
        for cell in cells
        if _PYTHON_LIST.fullmatch(cell)
    }
    is_scalar_column = has_row_per_tag and not is_plural
    is_list_column = is_plural and not has_row_per_tag
    delimiter = re.compile("[;|]" if is_scalar_column else r"[;|\n]|,(?!\s)")
    items = {cell: _strip_all(delimiter.split(cell)) for cell in cells if cell not in literals}
    comma_parts = {item: _strip_all(item.split(",")) for row in items.values() for item in row}
    standalone = {get_name_key(parts[0]) for parts in comma_parts.values() if len(parts) == 1}
    fixed_pairs = _find_fixed_pairs(comma_parts.values())

    def split_item(item: str) -> list[str]:
        parts = comma_parts[item]
        is_standalone = [get_name_key(part) in standalone for part in parts]
        if all(is_standalone):
            return parts
        if is_scalar_column or not (any(is_standalone) or is_list_column):
            return [item]
        if not is_list_column:
            raise LabelError(
                f"{item!r} could be one tag or {len(parts)}; pass --separator ',' to split "
                "such cells, or --separator '' to keep them whole"
            )
        tags = parts[:1]
        for left, right in pairwise(parts):
            if (get_name_key(left), get_name_key(right)) in fixed_pairs:
                tags[-1] += f", {right}"
            else:
                tags.append(right)
        return tags

    return literals | {
        cell: [tag for item in row for tag in split_item(item)] for cell, row in items.items()
    }


def _strip_all(texts: list[str]) -> list[str]:
    return [text.strip() for text in texts if text.strip()]


def _find_fixed_pairs(part_lists: Collection[list[str]]) -> set[tuple[str, str]]:
    """Return the pairs of parts that only occur next to each other, in that order."""
    successors, predecessors = defaultdict(set), defaultdict(set)
    for parts in part_lists:
        for left, right in pairwise(["", *map(get_name_key, parts), ""]):
            successors[left].add(right)
            predecessors[right].add(left)
    return {
        (left, right)
        for left, rights in successors.items()
        for right in rights
        if len(rights) == 1 and len(predecessors[right]) == 1
    }
