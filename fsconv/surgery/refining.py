"""`refine_shapes`: a short training in which taps move to where the loss wants them.

It goes in rounds. Each layer grows a few taps where the weight gradient would be largest, trains with them,
and then drops as many taps, those that matter least. So a new tap stays only if it beats an old one.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsconv.shaping import Design, LayerDesign
from fsconv.shaping.arrays import check_count
from fsconv.surgery import layers
from fsconv.surgery.moving_taps import MovingTaps, has_blind_spot
from fsconv.surgery.placement import (
    Placement,
    choose_layers,
    spatial_convs,
    warn_of_left_layers,
)
from fsconv.surgery.replacing import Replacement, replace_layers, update_optimizers
from fsconv.surgery.tap_scores import TapScores
from fsconv.surgery.trace import observing, trace
from fsconv.surgery.trained import looks_trained

Loss = Callable[[Any, Any], Tensor]

MIN_STEPS = 20
# Taps on trial make a step dearer, and scoring the candidates costs several steps, so only this share of the
# budget is spent on steps.
_TRAINING_SHARE = 0.5
_ROUND_STEPS = 12  # at least
_MAX_ROUNDS = 24
UNTRAINED_LR = 2e-3
_TRAINED_LR = 1e-4
_TRIAL_GROWTH = 2.0  # how large a weight on trial can get in one round, relative to the layer's others


def refine_shapes(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Loss,
    *,
    steps: int = 300,
    radius: int | Sequence[int] | None = None,
    lr: float | None = None,
) -> Design:
    """Trains the model briefly, and meanwhile moves the taps of each spatial conv to lower the loss.

    The model is changed in place. Each layer keeps its number of taps and its output size, and a causal layer
    stays causal. Existing optimizers go on with the new weights. After an error the model is as it was.

    Args:
        model: A network of stock or shaped convolutions, trained or not.
        batches: Training batches, in any form that `loss` takes. A list or a DataLoader is repeated as often
            as needed.
        loss: `loss(model, batch)` returns the scalar to minimise.
        steps: The budget: refining takes at most about as long as so many ordinary training steps.
        radius: The largest offset of a new tap, before dilation, for all axes or for each. By default the
            window holds 16 offsets for each tap of the layer.
        lr: The learning rate of Adam: by default 2e-3, or 1e-4 if the model looks trained.

    Returns:
        The design, in which each layer carries its module's name.
    """
    names = spatial_convs(model)
    steps = check_count(steps, "steps", MIN_STEPS, 2**31)
    if not callable(loss):
        raise TypeError(f"loss must be a function of the model and a batch; got {type(loss).__name__}")
    if any(weight.dtype == torch.float16 and weight.requires_grad for weight in model.parameters()):
        raise ValueError(
            "Adam underflows on float16 weights; refine model.float(), with autocast in the loss"
        )
    if lr is None:
        lr = _TRAINED_LR if looks_trained(model) else UNTRAINED_LR
    elif not 0 < lr < math.inf:
        raise ValueError(f"lr must be positive; got {lr}")
    stream = _repeated(batches)
    first = list(itertools.islice(stream, 1))
    if not first:
        raise ValueError("there are no batches")
    with layers.private_randomness(model), observing(model):
        visits = trace(model, lambda: _traced_loss(loss, model, first[0]))
    chosen, left_out = choose_layers(model, visits, names, _obstacle)
    rng = np.random.default_rng(int(torch.randint(2**31, ())))
    movers = [MovingTaps(placement, radius, rng) for placement in chosen]

    planned = int(steps * _TRAINING_SHARE)
    with _training(model), _standing_in(model, movers) as install:
        refinement = _Refinement(model, movers, install, loss, lr)
        taken = refinement.run(itertools.chain(first, stream), planned)
        _report_unreached([names[mover.placement.visit.layer] for mover in refinement.unreached], len(movers))
    update_optimizers([Replacement(mover.placement.visit.layer, mover.layer, None) for mover in movers])
    if taken < planned:
        warnings.warn(
            f"fsconv.refine_shapes ran out of batches after {taken} of {planned}; pass a list or a "
            "DataLoader, which can be repeated",
            stacklevel=2,
        )
    warn_of_left_layers("refine_shapes", left_out)
    designs = tuple(_layer_design(mover, names[mover.placement.visit.layer]) for mover in movers)
    return Design(designs, max(mover.count for mover in movers))


class _Refinement:
    """The rounds of growing, training and pruning."""

    def __init__(
        self, model: nn.Module, movers: list[MovingTaps], install: Callable[[], None], loss: Loss, lr: float
    ) -> None:
        self.model = model
        self.movers = movers
        self.install = install
        self.loss = loss
        self.lr = lr
        self.unreached = list(movers)  # whose layers have had no gradient so far

    def run(self, batches: Iterator[Any], steps: int) -> int:
        """Takes so many batches, or as many as there are. Returns their number."""
        # The first round only trains, so that gradients mean something, and the last lets the weights settle.
        rounds = min(max(steps // _ROUND_STEPS, 3), _MAX_ROUNDS)
        taken = 0
        for number in range(rounds):
            length = steps * (number + 1) // rounds - taken
            part = itertools.islice(batches, length)
            if 0 < number < rounds - 1:
                for batch in itertools.islice(part, 1):
                    self._grow(batch)
                    taken += 1
            taken += self._train(part, length)
            for mover in self.movers:
                mover.prune()
            self.install()
        return taken

    def _grow(self, batch: Any) -> None:
        candidates = [mover.candidates() for mover in self.movers]
        with ExitStack() as stack:
            probes = [TapScores(m.layer, offsets) for m, offsets in zip(self.movers, candidates, strict=True)]
            for probe in probes:
                stack.enter_context(probe.watch())
            value = self._loss_on(batch)
            for probe in probes:
                probe.scores[:] = 0  # of any gradients that the loss took itself, as a gradient penalty does
            self._backward(value)
        for mover, offsets, probe in zip(self.movers, candidates, probes, strict=True):
            if probe.input is not None:
                mover.grow(offsets, probe.scores, probe.input)
        self.install()

    def _train(self, batches: Iterator[Any], length: int) -> int:
        """Steps of Adam, which starts anew with each round's layers. Returns their number."""
        optimizer = torch.optim.Adam(self.model.parameters(), self.lr)
        weights = [mover.layer.weight for mover in self.movers]
        boosts = [self._boost(mover, length) for mover in self.movers]
        taken = 0
        for batch in batches:
            self._backward(self._loss_on(batch))
            before = [weight.detach().clone() for weight in weights]
            optimizer.step()
            with torch.no_grad():
                for weight, old, boost in zip(weights, before, boosts, strict=True):
                    weight.addcmul_(weight - old, boost)
            taken += 1
        return taken

    def _boost(self, mover: MovingTaps, length: int) -> Tensor:
        """(taps,): the multiple of its step that is added to each weight.

        Adam moves a weight by at most about `lr` a step. A tap on trial needs more to catch up in one round.
        """
        typical = mover.layer.weight.detach()[..., ~mover.on_trial].square().mean().sqrt()
        factor = _TRIAL_GROWTH * typical / (length * self.lr)
        return mover.on_trial * (factor - 1).clamp_min(0)

    def _loss_on(self, batch: Any) -> Tensor:
        value = self.loss(self.model, batch)
        if not value.requires_grad:
            raise ValueError("the loss has no gradient; it must not be detached from the model's output")
        if not value.isfinite():
            raise ValueError(f"the loss is {value.item()}; check the batches for NaNs, or pass a lower lr")
        return value

    def _backward(self, value: Tensor) -> None:
        self.model.zero_grad()
        value.backward(inputs=[weight for weight in self.model.parameters() if weight.requires_grad])
        self.unreached = [mover for mover in self.unreached if mover.layer.weight.grad is None]


def _traced_loss(loss: Loss, model: nn.Module, batch: Any) -> None:
    with torch.enable_grad():  # a loss may take gradients itself, as a gradient penalty does
        value = loss(model, batch)
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"size {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"the loss must return a tensor of one value; got {found}")


def _report_unreached(names: list[str], total: int) -> None:
    """An error if the loss reached none of so many layers, and a warning if it missed only some."""
    message = (
        f"no gradient reached {', '.join(map(repr, names))}; the loss must depend on each layer, and call it "
        "through the model that it is given, since refining replaces the layers"
    )
    if len(names) == total:
        raise ValueError(message)
    if names:
        warnings.warn(f"fsconv.refine_shapes: {message}", stacklevel=3)


def _obstacle(placement: Placement) -> str:
    return "has a blind spot, which other taps could uncover" if has_blind_spot(placement) else ""


def _repeated(batches: Any) -> Iterator[Any]:
    """The batches again and again, until a pass gives none, as an iterator's second pass does."""
    if isinstance(batches, (str, bytes, Tensor, np.ndarray, dict)) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be a list, a DataLoader or an iterator; got {type(batches).__name__}")
    is_empty = False
    while not is_empty:
        is_empty = True
        for batch in batches:
            is_empty = False
            yield batch


@contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    """Train mode with gradients. Afterwards none are left, and after an error the values are the old ones."""
    modes = {name: module.training for name, module in model.named_modules()}
    saved = [(tensor, tensor.detach().clone()) for tensor in (*model.parameters(), *model.buffers())]
    try:
        with torch.enable_grad():
            if not model.training:  # or else some parts, such as frozen norms, are in eval mode on purpose
                model.train()
            yield
    except BaseException:
        with torch.no_grad():
            for tensor, value in saved:
                tensor.copy_(value)
        raise
    finally:
        model.zero_grad()
        for name, module in model.named_modules():
            module.training = modes.get(name, module.training)


@contextmanager
def _standing_in(model: nn.Module, movers: list[MovingTaps]) -> Iterator[Callable[[], None]]:
    """Gives a function that installs the movers' present layers. An error puts the originals back."""
    originals = [mover.placement.visit.layer for mover in movers]
    installed = list(originals)

    def replace_with(new_layers: list[Any]) -> None:
        replace_layers(model, [Replacement(*pair, None) for pair in zip(installed, new_layers, strict=True)])
        installed[:] = new_layers

    def install() -> None:
        replace_with([mover.layer for mover in movers])

    try:
        install()
        yield install
    except BaseException:
        replace_with(originals)
        raise


def _layer_design(mover: MovingTaps, name: str) -> LayerDesign:
    free_axes = mover.window.any(0)
    degenerate = bool((free_axes & (np.ptp(mover.taps, axis=0) == 0)).any())
    return mover.placement.design(mover.layer.shape, name, degenerate)
