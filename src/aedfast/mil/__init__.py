"""Multiple-instance learning: bags to scores.

Estimators follow scikit-learn. What they learn is a ``Scorer``, which does not need it.
"""
