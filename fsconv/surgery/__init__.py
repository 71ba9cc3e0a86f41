"""Changes to models that exist already: speed up their masked layers, go back, or design their shapes."""

from fsconv.surgery.conversion import convert, plan_conversion
from fsconv.surgery.dense import to_dense
from fsconv.surgery.filters import shape_filters
from fsconv.surgery.plan import LayerPlan, Plan

__all__ = ["LayerPlan", "Plan", "convert", "plan_conversion", "shape_filters", "to_dense"]
