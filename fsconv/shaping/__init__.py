"""Filter shapes designed from data: correlation, lasso, design. Needs numpy and scipy, and no torch."""

from fsconv.shaping.correlations import Correlation, categorical_correlation, correlation
from fsconv.shaping.design import Design, LayerDesign
from fsconv.shaping.layers import design_shapes
from fsconv.shaping.regression import LassoFit, lasso

__all__ = [
    "Correlation",
    "Design",
    "LassoFit",
    "LayerDesign",
    "categorical_correlation",
    "correlation",
    "design_shapes",
    "lasso",
]
