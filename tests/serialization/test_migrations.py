import pytest

from aedfast._serialization import migrations
from aedfast._serialization.migrations import (
    AddField,
    DropField,
    RenameClass,
    RenameField,
    migrate_tree,
)

STEPS = {
    2: [AddField("Leaf", "gain", 1.5), RenameField("Leaf", "size", "length")],
    3: [
        DropField("Root", "unused"),
        RenameClass("Leaf", "Filter"),
        RenameField("Filter", "gain", "size"),
        RenameField("Root", "leaves", "filters"),
    ],
}


def make_node(class_name, **fields):
    return {"kind": class_name, "fields": fields}


@pytest.mark.parametrize(
    ("version", "leaf_fields"), [(1, {"size": 7}), (2, {"length": 7, "gain": 1.5})]
)
def test_later_steps_apply_in_order_to_nested_nodes(version, leaf_fields, monkeypatch):
    monkeypatch.setattr(migrations, "MIGRATIONS", STEPS)
    monkeypatch.setattr(migrations, "FORMAT_VERSION", 3)
    unchanged = {"size": 2, "settings": {"parents": {"kind": ["Leaf"]}}}
    leaves = [make_node("Leaf", **leaf_fields), None]
    root = make_node("Root", leaves=leaves, unused=make_node("Deleted"), **unchanged)
    filters = [make_node("Filter", length=7, size=1.5), None]
    expected = make_node("Root", filters=filters, **unchanged)

    migrate_tree(root, version)
    assert root == expected
    migrate_tree(root, 3)
    assert root == expected
