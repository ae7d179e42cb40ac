"""scikit-learn estimators that call `solve`. They need the `sklearn` extra."""

from jaxent.sklearn.classifier import MaxEntClassifier
from jaxent.sklearn.crf import CRF

__all__ = ["CRF", "MaxEntClassifier"]
