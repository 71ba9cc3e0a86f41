"""Convolutions whose filter is any list of offsets."""

from typing import TYPE_CHECKING

from fsconv.integration import register_with_libraries
from fsconv.lazy import lazy_exports

__version__ = "0.3.0"

register_with_libraries()

if TYPE_CHECKING:
    from fsconv import backends as backends
    from fsconv import data as data
    from fsconv import freezing as freezing
    from fsconv import functional as functional
    from fsconv import loading as loading
    from fsconv import models as models
    from fsconv import modules as modules
    from fsconv import ops as ops
    from fsconv import shape as shape
    from fsconv import shapes as shapes
    from fsconv import shaping as shaping
    from fsconv import stepping as stepping
    from fsconv import surgery as surgery
    from fsconv import training as training
    from fsconv.freezing import freeze as freeze
    from fsconv.freezing import unfreeze as unfreeze
    from fsconv.functional import conv1d as conv1d
    from fsconv.functional import conv2d as conv2d
    from fsconv.functional import conv3d as conv3d
    from fsconv.functional import conv_relu_pool as conv_relu_pool
    from fsconv.functional import conv_transpose1d as conv_transpose1d
    from fsconv.functional import conv_transpose2d as conv_transpose2d
    from fsconv.functional import conv_transpose3d as conv_transpose3d
    from fsconv.loading import load as load
    from fsconv.modules import Conv1d as Conv1d
    from fsconv.modules import Conv2d as Conv2d
    from fsconv.modules import Conv3d as Conv3d
    from fsconv.modules import ConvReluPool1d as ConvReluPool1d
    from fsconv.modules import ConvReluPool2d as ConvReluPool2d
    from fsconv.modules import ConvReluPool3d as ConvReluPool3d
    from fsconv.modules import ConvTranspose1d as ConvTranspose1d
    from fsconv.modules import ConvTranspose2d as ConvTranspose2d
    from fsconv.modules import ConvTranspose3d as ConvTranspose3d
    from fsconv.shape import Shape as Shape
    from fsconv.shaping import categorical_correlation as categorical_correlation
    from fsconv.shaping import correlation as correlation
    from fsconv.shaping import design_shapes as design_shapes
    from fsconv.shaping import lasso as lasso
    from fsconv.stepping import Stepper as Stepper
    from fsconv.surgery import convert as convert
    from fsconv.surgery import converted_layers as converted_layers
    from fsconv.surgery import plan_conversion as plan_conversion
    from fsconv.surgery import refine_shapes as refine_shapes
    from fsconv.surgery import shape_filters as shape_filters
    from fsconv.surgery import to_dense as to_dense
else:
    __getattr__, __dir__, __all__ = lazy_exports(
        __name__,
        {
            "backends": [],
            "data": [],
            "freezing": ["freeze", "unfreeze"],
            "functional": [
                "conv1d",
                "conv2d",
                "conv3d",
                "conv_transpose1d",
                "conv_transpose2d",
                "conv_transpose3d",
                "conv_relu_pool",
            ],
            "loading": ["load"],
            "models": [],
            "modules": [
                "Conv1d",
                "Conv2d",
                "Conv3d",
                "ConvTranspose1d",
                "ConvTranspose2d",
                "ConvTranspose3d",
                "ConvReluPool1d",
                "ConvReluPool2d",
                "ConvReluPool3d",
            ],
            "ops": [],
            "shape": ["Shape"],
            "shapes": [],
            "shaping": ["correlation", "categorical_correlation", "lasso", "design_shapes"],
            "stepping": ["Stepper"],
            "surgery": [
                "convert",
                "converted_layers",
                "plan_conversion",
                "to_dense",
                "shape_filters",
                "refine_shapes",
            ],
            "training": [],
        },
    )
