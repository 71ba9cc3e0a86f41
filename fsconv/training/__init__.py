"""One training loop, cross-validation, the model file and prediction: the commands, as functions."""

from typing import TYPE_CHECKING, Any

from fsconv.extras import require
from fsconv.lazy import lazy_exports

if TYPE_CHECKING:
    from fsconv.training.crossval import evaluate as evaluate
    from fsconv.training.designing import design as design
    from fsconv.training.fitting import train as train
    from fsconv.training.model import Model as Model
    from fsconv.training.model import load_model as load_model
    from fsconv.training.prediction import predict as predict
else:
    _import_name, __dir__, __all__ = lazy_exports(
        __name__,
        {
            "crossval": ["evaluate"],
            "designing": ["design"],
            "fitting": ["train"],
            "model": ["Model", "load_model"],
            "prediction": ["predict"],
        },
    )

    def __getattr__(name: str) -> Any:
        if name in __all__:
            require("commands")
        return _import_name(name)
