"""The names that a detector reports: its learned classes, and parents that stand for several."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aedfast.exceptions import InputError
from aedfast.labels.class_names import get_name_key


class ClassHierarchy:
    """Maps the columns of learned ``classes`` to the columns of ``names``.

    ``names`` holds the ``requested`` classes and parents: first any ``leading`` ones, then the rest
    in sorted order. A parent has the maximum score of its children, and may be a learned class too.
    """

    def __init__(
        self,
        classes: Sequence[str],
        parents: Mapping[str, Sequence[str]] | None = None,
        requested: Sequence[str] | None = None,
        leading: Sequence[str] = (),
    ) -> None:
        parents = parents or {}
        names_by_key = {get_name_key(name): name for name in (*parents, *classes)}

        def resolve_names(names: Sequence[str]) -> list[str]:
            names = [names] if isinstance(names, str) else list(names)
            for name in names:
                if get_name_key(name) not in names_by_key:
                    raise InputError(
                        f"the model has no class {name!r}; it has {', '.join(classes)}"
                    )
            return [names_by_key[get_name_key(name)] for name in names]

        children: dict[str, list[str]] = {}
        for parent, names in parents.items():
            children.setdefault(names_by_key[get_name_key(parent)], []).extend(resolve_names(names))
        columns = _find_member_columns(classes, children)
        selected = columns.keys() if requested is None else set(resolve_names(requested))
        ordered = dict.fromkeys([*resolve_names(leading), *sorted(selected)])
        self.names = tuple(name for name in ordered if name in selected)
        if not self.names:
            raise InputError("classes is empty; name at least one, or give None for all")
        self._is_identity = self.names == tuple(classes) and not parents
        self._columns = np.array([index for name in self.names for index in sorted(columns[name])])
        self._starts = np.cumsum([0, *(len(columns[name]) for name in self.names[:-1])])

    def max_over_children(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return each name's maximum over its classes, along the last axis."""
        if self._is_identity:
            return values
        return np.maximum.reduceat(values[..., self._columns], self._starts, axis=-1)


def _find_member_columns(
    classes: Sequence[str], children: Mapping[str, Sequence[str]]
) -> dict[str, set[int]]:
    """Return the columns of the learned classes that each class or parent stands for."""
    columns = {name: {column} for column, name in enumerate(classes)}
    try:
        for name in TopologicalSorter(children).static_order():
            inherited = (columns[child] for child in children.get(name, ()))
            columns.setdefault(name, set()).update(*inherited)
            if not columns[name]:
                raise InputError(f"the parent class {name!r} has no children")
    except CycleError as error:
        raise InputError(f"a class is its own parent: {' > '.join(error.args[1])}") from None
    return columns
