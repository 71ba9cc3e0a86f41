"""One training loop, cross-validation, the model file and prediction: the commands, as functions."""

from typing import TYPE_CHECKING

from fsconv.lazy import lazy_exports

if TYPE_CHECKING:
    from fsconv.training.crossval import evaluate as evaluate
    from fsconv.training.designing import design as design
    from fsconv.training.fitting import train as train
    from fsconv.training.model import Model as Model
    from fsconv.training.model import load_model as load_model
    from fsconv.training.prediction import predict as predict
else:
    __getattr__, __dir__, __all__ = lazy_exports(
        __name__,
        {
            "crossval": ["evaluate"],
            "designing": ["design"],
            "fitting": ["train"],
            "model": ["Model", "load_model"],
            "prediction": ["predict"],
        },
    )
