"""Heads in process, as scikit-learn estimators."""

from eigenstream.estimators.classifier import MemoryClassifier as MemoryClassifier
from eigenstream.estimators.regressor import MemoryRegressor as MemoryRegressor
