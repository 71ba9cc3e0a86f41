"""What scores mean: which classes they predict, and how those of windows and of networks are combined."""

from collections.abc import Sequence
from itertools import compress
from typing import Literal

import numpy as np

# softmax: one class of many. logit: one score, for the second of two classes. multilabel: a score a class.
# value: no probability, but a number in the unit of the training data. The one class is its name.
Output = Literal["softmax", "logit", "multilabel", "value"]


def predicted(scores: np.ndarray, output: Output, threshold: float | np.ndarray = 0.5) -> np.ndarray:
    """Boolean, like `scores` (..., classes): the best class, or if multilabel all that reach `threshold`."""
    if output == "multilabel":
        return scores >= threshold
    return scores.argmax(-1)[..., None] == np.arange(scores.shape[-1])


def predicted_label(
    scores: np.ndarray, classes: Sequence[str], output: Output, threshold: float | np.ndarray = 0.5
) -> str:
    """The names of the classes that `scores` (classes,) predict, joined by `;`."""
    return ";".join(compress(classes, predicted(scores, output, threshold)))


def pool(scores: np.ndarray, output: Output) -> np.ndarray:
    """A segment's scores (classes,) from those of its windows (windows, classes)."""
    return scores.max(0) if output == "multilabel" else scores.mean(0)


def combine(scores: np.ndarray, how: str, output: Output) -> np.ndarray:
    """An ensemble's scores (N, classes) from its members' (members, N, classes), by `average` or `vote`.

    In a vote, each member gives one vote to its answer. One further vote is shared among the classes by
    their average scores, which breaks ties and cannot overturn a majority.
    """
    average = scores.mean(0)
    if how == "average" or len(scores) == 1 or output == "value":
        return average
    votes = predicted(scores, output).sum(0, dtype=np.float32)
    return (votes + average) / (len(scores) + 1)
