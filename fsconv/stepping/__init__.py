"""`Stepper`: a causal model's output at one position, without computing the earlier positions again.

`tracing` watches one call of the model, and `rules` turns each op of that call into a node of a `graph`.
`evaluation` computes the graph at the positions that a step needs, and holds the caches.
"""

from fsconv.stepping.stepper import Stepper

__all__ = ["Stepper"]
