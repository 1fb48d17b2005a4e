"""Models and their weights."""

from fedlane._src.learning.functional_model import FunctionalModel
from fedlane._src.learning.model import BatchOutput, ModelWeights

__all__ = ["BatchOutput", "FunctionalModel", "ModelWeights"]
