"""The review page: a user's verdicts on an index's matches, or on a sample's windows."""

from aedfast.exceptions import require_extra

with require_extra("review"):  # before the report's modules can name their own, smaller extra
    import flask  # noqa: F401
