"""Changes to models that exist already: speed up their masked layers, go back, or design their shapes."""

from typing import TYPE_CHECKING

from fsconv.lazy import lazy_exports

# Lazily, since only `shape_filters` and `refine_shapes` need scipy.
if TYPE_CHECKING:
    from fsconv.surgery.conversion import convert as convert
    from fsconv.surgery.conversion import plan_conversion as plan_conversion
    from fsconv.surgery.dense import to_dense as to_dense
    from fsconv.surgery.filters import shape_filters as shape_filters
    from fsconv.surgery.plan import LayerPlan as LayerPlan
    from fsconv.surgery.plan import Plan as Plan
    from fsconv.surgery.refining import refine_shapes as refine_shapes
    from fsconv.surgery.status import converted_layers as converted_layers
else:
    __getattr__, __dir__, __all__ = lazy_exports(
        __name__,
        {
            "conversion": ["convert", "plan_conversion"],
            "dense": ["to_dense"],
            "filters": ["shape_filters"],
            "plan": ["LayerPlan", "Plan"],
            "refining": ["refine_shapes"],
            "status": ["converted_layers"],
        },
    )
