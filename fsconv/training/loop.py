"""The training loop."""

import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.data.progress import progress, say
from fsconv.fields.preset import Recipe
from fsconv.modules import ShapedLayer
from fsconv.shape import Shape
from fsconv.surgery.refining import MIN_STEPS, UNTRAINED_LR, refine_shapes
from fsconv.training import steps, store
from fsconv.training.batches import Sampler, Windows
from fsconv.training.losses import loss_sum
from fsconv.training.model import Model
from fsconv.training.processes import (
    broadcast_from_rank0,
    copy_from_rank0,
    load_on_rank0,
    sum_over_processes,
    world,
)
from fsconv.training.splits import hold_out

CHECKPOINT_SECONDS = 60.0
WARM_UP = 0.1  # share of a phase's steps
Watcher = Callable[[Model, int], dict[str, float]]  # after the epoch of that number: more figures for its row


@dataclass
class TrainState:
    """How far a run has come. With the weights and the optimiser's state, it is a checkpoint."""

    phase: int = 0  # 0 trains, 1 fine-tunes, 2 is done
    epoch: int = 0  # within the phase
    step: int = 0  # within the epoch
    loss: float = 0.0  # summed over this epoch's windows so far
    best: float = math.inf  # validation loss
    stale: int = 0  # epochs since it fell
    diverged: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)  # a row an epoch


class Trainer:
    """Trains one network, which it puts into `model.nets`.

    Every random draw follows from (seed, member, epoch, step, process), so a checkpoint needs no generator
    state, and a resumed run ends with the same weights as an unbroken one.
    """

    def __init__(
        self,
        model: Model,
        segments: Sequence[Segment],
        recipe: Recipe,
        seed: int,
        member: int,
        checkpoint: Path,
    ):
        self.model, self.recipe, self.checkpoint = model, recipe, checkpoint
        self.seed = (seed, member)
        self.rank, self.processes = world()
        segments, watched = hold_out(segments, recipe.validation if recipe.patience else 0, seed)
        if recipe.patience and not watched:
            raise InputError("there are too few groups to set any aside for early stopping; use --patience 0")
        self.validation = Windows(model.pipeline, watched)
        self.sampler = Sampler(Windows(model.pipeline, segments), recipe, seed)
        self.state = TrainState()
        self.best: store.Tensors = {}
        self.optimizer: torch.optim.Optimizer | None = None
        self.stop_asked = False
        self.saved = time.monotonic()

    def run(
        self, build: Callable[[], nn.Module], title: str, watcher: Watcher | None
    ) -> list[dict[str, Any]]:
        """Train the network that `build` makes, from any checkpoint. Returns a row for each epoch."""
        with self._repeatable():
            self.net = build()
            self.model.nets = [self.net]
            moments = self._resume()
            while self.state.phase < 2:
                with self._deferred_signals():
                    self._phase(title, watcher, moments)
                moments = {}
                if self.best:
                    self.net.load_state_dict(self.best)
                self.state.phase, self.state.epoch, self.state.stale = self.state.phase + 1, 0, 0
        self.net.zero_grad()
        self.optimizer, self.best = None, {}
        if self.stop_asked:
            self.save()
            raise KeyboardInterrupt
        return self.state.history

    def refine(self, title: str) -> list[Shape]:
        """The model's shapes after `refine_shapes`, on a network of its own, within the recipe's steps."""
        device, recipe = self.model.device, self.recipe
        size = min(recipe.batch, recipe.micro_batch)

        def batches() -> Iterator[list[Tensor]]:
            for epoch in itertools.count():
                rng = self._generator(3, epoch)
                order = self.sampler.order(rng)
                for batch in np.split(order, range(size, len(order), size)):
                    yield [steps.to_device(each, device) for each in self._batch(batch, order, rng)]

        def loss(net: nn.Module, batch: list[Tensor]) -> Tensor:
            inputs, targets = batch
            return self._loss(net, inputs, targets) / len(inputs)

        budget = max(recipe.epochs * self.sampler.steps, MIN_STEPS)
        with self._repeatable(), progress(batches(), title, unit="batch") as counted:
            net = self.model.build()
            refine_shapes(net, counted, loss, steps=budget, lr=min(recipe.lr, UNTRAINED_LR))
        shapes = [layer.shape for layer in net.modules() if isinstance(layer, ShapedLayer)]
        return shapes[: len(self.model.shapes)]

    @contextmanager
    def _repeatable(self) -> Iterator[None]:
        """Seed torch and make cuDNN deterministic, for the block alone."""
        device, before = self.model.device, torch.backends.cudnn.deterministic
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            self._generator(0)
            torch.backends.cudnn.deterministic = True
            try:
                yield
            finally:
                torch.backends.cudnn.deterministic = before

    def _generator(self, *counters: int) -> np.random.Generator:
        """Seed torch from the counters, and return a numpy generator that is seeded likewise."""
        rng = np.random.default_rng([*self.seed, *counters])
        seed = int(rng.integers(2**62))
        torch.default_generator.manual_seed(seed)
        if self.model.device.type == "cuda":
            with torch.cuda.device(self.model.device):
                torch.cuda.manual_seed(seed)
        return rng

    def _phase(self, title: str, watcher: Watcher | None, moments: store.Tensors) -> None:
        recipe, state = self.recipe, self.state
        epochs = recipe.finetune if state.phase else recipe.epochs
        if not epochs or state.diverged:
            return
        if state.phase:
            self.net.requires_grad_(True)
        self._make_optimizer(moments)
        copy_from_rank0([*self.net.parameters(), *self.net.buffers()])
        self.trained = [parameter for parameter in self.net.parameters() if parameter.requires_grad]
        self.gradients = steps.Replayed(self._loss_and_gradients, steps.graphs_for(self.model.device))
        done = state.epoch * self.sampler.steps + state.step
        with progress(None, title, total=epochs * self.sampler.steps, initial=done, unit="batch") as bar:
            while state.epoch < epochs and not state.diverged and not 0 < recipe.patience <= state.stale:
                start = time.perf_counter()
                loss = self._epoch(epochs, bar)
                row = {"epoch": len(state.history) + 1, "loss": loss, "seconds": time.perf_counter() - start}
                state.diverged = broadcast_from_rank0(lambda: not math.isfinite(loss))  # noqa: B023
                if recipe.patience and not state.diverged:
                    row["validation_loss"] = self._validate()
                state.history.append(row)
                state.epoch, state.step, state.loss = state.epoch + 1, 0, 0.0
                if watcher:
                    row |= watcher(self.model, len(state.history))
                figures = ", ".join(f"{k.replace('_', ' ')} {v:.4g}" for k, v in row.items() if k != "epoch")
                say(f"{title}: epoch {row['epoch']}, {figures}")
        del self.gradients

    def _make_optimizer(self, moments: store.Tensors) -> None:
        recipe = self.recipe
        free = {name: p for name, p in self.net.named_parameters() if p.requires_grad}
        weights = {name: p for name, p in free.items() if name.endswith("weight") and p.ndim > 1}
        self.penalised = [p for p in weights.values() if p.ndim > 2 and recipe.l1]
        groups: list[dict[str, Any]] = [
            {"params": list(weights.values()), "weight_decay": recipe.l2},
            {"params": [p for name, p in free.items() if name not in weights], "weight_decay": 0.0},
        ]
        # Fused: one pass over each tensor. Unfused, a dense layer's update costs as much as the convs.
        if recipe.optimizer == "adam":
            self.optimizer = torch.optim.AdamW(groups, recipe.lr, (recipe.momentum, 0.999), fused=True)
        else:
            self.optimizer = torch.optim.SGD(groups, recipe.lr, recipe.momentum, fused=True)
        for name, p in free.items():
            for key, saved in store.under(name, moments).items():
                like = p if key != "step" else saved.to(p.device)  # fused kernels need the weight's strides
                self.optimizer.state[p][key] = torch.empty_like(like).copy_(saved)

    def _rate(self, step: int, total: int) -> float:
        rate = self.recipe.lr * (self.recipe.finetune_lr if self.state.phase else 1)
        if self.recipe.schedule == "constant":
            return rate
        warm = math.ceil(WARM_UP * total)
        if step < warm:
            return rate * (step + 1) / warm
        return rate * (1 + math.cos(math.pi * (step + 1 - warm) / (total + 1 - warm))) / 2

    def _epoch(self, epochs: int, bar: Any) -> float:
        """Finish the current epoch; return its mean loss."""
        state, size, count = self.state, self.recipe.batch, self.sampler.steps
        order = self.sampler.order(self._generator(1, len(state.history)))
        total = torch.tensor(state.loss, device=self.model.device)  # reading it would stall a GPU
        self.net.train()
        while state.step < count:
            rng = self._generator(2, len(state.history), state.step, self.rank)
            batch = order[state.step * size : (state.step + 1) * size]
            total += self._step(batch, self._rate(state.epoch * count + state.step, epochs * count), rng)
            state.step += 1
            bar.update()
            if self.stop_asked or time.monotonic() - self.saved > CHECKPOINT_SECONDS:
                state.loss = total.item()
                self.save()
                if self.stop_asked:
                    raise KeyboardInterrupt
        sum_over_processes([total])
        copy_from_rank0(list(self.net.buffers()))  # each process has its own running statistics
        return total.item() / self.processes / len(order)

    def _step(self, batch: np.ndarray, rate: float, rng: np.random.Generator) -> Tensor:
        """One update from the windows `batch`, of which this process takes its share."""
        optimizer = self.optimizer
        assert optimizer is not None
        optimizer.zero_grad()
        share = batch[self.rank :: self.processes]
        micro_batches = math.ceil(len(share) / self.recipe.micro_batch)
        total = torch.zeros((), device=self.model.device)
        for part in np.array_split(share, micro_batches) if micro_batches else ():
            scale = torch.tensor(1 / len(batch))
            tensors = *self._batch(part, batch, rng), scale
            loss, *gradients = self.gradients(*(steps.to_device(each, self.model.device) for each in tensors))
            total += loss * self.processes  # so that one process's total stands for all in a checkpoint
            for parameter, gradient in zip(self.trained, gradients, strict=True):
                if parameter.grad is not None:
                    parameter.grad += gradient
                elif micro_batches > 1 and self.gradients.recorder:
                    parameter.grad = gradient.clone()  # the next replay overwrites it
                else:
                    parameter.grad = gradient
        if not micro_batches:  # a process without windows still joins the sum
            for parameter in self.trained:
                parameter.grad = torch.zeros_like(parameter)
        sum_over_processes([parameter.grad for parameter in self.trained if parameter.grad is not None])
        for p in self.penalised:
            p.grad.add_(p.detach().sign(), alpha=self.recipe.l1)  # type: ignore[union-attr]
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        return total

    def _loss(self, net: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        """Summed over the batch."""
        with steps.autocast(self.model.device, self.model.precision):
            logits = net(inputs)
        return loss_sum(logits.float(), targets, self.model.output, self.recipe.smoothing)

    def _loss_and_gradients(self, inputs: Tensor, targets: Tensor, scale: Tensor) -> list[Tensor]:
        """The summed loss, and the gradients of `scale` times that, each in its parameter's strides."""
        loss = self._loss(self.net, inputs, targets)
        results = [loss.detach()]
        gradients = torch.autograd.grad(loss * scale, self.trained)
        for parameter, gradient in zip(self.trained, gradients, strict=True):
            if gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient)
            results.append(gradient)
        return results

    def _batch(self, part: np.ndarray, batch: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The augmented inputs and targets of the windows `part` of `batch`, on the CPU."""
        pipeline = self.model.pipeline
        indices = list(part)
        if len(part) == 1 and len(batch) > 1:  # an augmentation that mixes windows needs a second one
            indices.append(rng.choice(batch))
        windows = self.sampler.windows.pick(indices)
        inputs = pipeline.collate([pipeline.example(segment, position, rng) for segment, position in windows])
        targets = self.model.targets(windows)
        augmented, soft_targets = pipeline.augment(torch.from_numpy(inputs), targets, rng)
        return augmented[: len(part)], soft_targets[: len(part)]

    def _validate(self) -> float:
        """The validation loss; the best weights so far are kept."""
        model, windows = self.model, self.validation
        loss = broadcast_from_rank0(lambda: model.loss(model.window_logits(windows), windows))
        self.state.stale += 1
        if loss < self.state.best:
            self.state.best, self.state.stale = loss, 0
            self.best = {name: t.to("cpu", copy=True) for name, t in self.net.state_dict().items()}
        return loss

    @contextmanager
    def _deferred_signals(self) -> Iterator[None]:
        """Let Ctrl-C or a scheduler's SIGTERM wait for the step's end, where a checkpoint is consistent."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def ask(*_: object) -> None:
            if self.stop_asked:
                raise KeyboardInterrupt
            self.stop_asked = True

        before = {number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def save(self) -> None:
        if self.rank == 0:
            tensors = store.prefixed("net", self.net.state_dict()) | store.prefixed("best", self.best)
            moments = self.optimizer.state if self.optimizer else {}
            for name, parameter in self.net.named_parameters():
                tensors |= store.prefixed(f"moments.{name}", moments.get(parameter, {}))
            store.save(self.checkpoint, "checkpoint", {"position": asdict(self.state)}, tensors)
        self.saved = time.monotonic()

    def _resume(self) -> store.Tensors:
        """Take up the checkpoint, if there is one; return the optimiser's part of it."""
        found = load_on_rank0(self.checkpoint, "checkpoint")
        if found is None:
            return {}
        record, tensors = found
        self.state, self.best = TrainState(**record["position"]), store.under("best", tensors)
        self.net.load_state_dict(store.under("net", tensors))
        say(f"resuming after {len(self.state.history)} epochs and {self.state.step} batches")
        return store.under("moments", tensors)
