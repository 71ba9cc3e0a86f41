"""How a step of training or scoring runs on its device: in which precision, and on a GPU from a CUDA graph.

At the presets' batch sizes a GPU finishes each kernel before Python can launch the next. A graph launches a
whole step at once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsconv.fields.preset import Precision

Step = Callable[..., Sequence[Tensor]]

MAX_GRAPHS = 8  # of one step; inputs of further sizes run without one


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """The context for a forward pass. "auto" is bfloat16 on a GPU that has it, and otherwise float32."""
    if precision == "auto":
        enabled = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        enabled = precision == "bfloat16"
    # A graph must cast the weights itself, since they change between its replays.
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


class Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


class CudaGraphs:
    """Records steps on one GPU. The graphs share memory, so a replay may overwrite any one's outputs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def warm_up(self, step: Step, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run the step on the stream that will record it, so that kernels and workspaces are ready."""
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            outputs = step(*inputs)
        current.wait_stream(self.stream)
        return outputs

    def record(self, step: Step, inputs: list[Tensor]) -> Graph:
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets other threads, such as NCCL's watchdog, go on using the GPU.
        with (
            torch.cuda.device(self.device),
            torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
        ):
            outputs = step(*inputs)
        return Graph(graph.replay, inputs, outputs)


def graphs_for(device: torch.device) -> CudaGraphs | None:
    return CudaGraphs(device) if device.type == "cuda" else None


class Replayed:
    """A step from tensors to tensors, which is replayed from a graph once its inputs' sizes have recurred.

    A replay gives the same bits as the step itself, random numbers included, so it does not matter at which
    step a run was resumed. The outputs are valid until the next call. The step must not wait for the GPU,
    and the weights that it reads must only change in place.
    """

    def __init__(self, step: Step, recorder: CudaGraphs | None) -> None:
        self.step, self.recorder = step, recorder
        self.seen: set[Any] = set()
        self.graphs: dict[Any, Graph] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.recorder is None:
            return self.step(*inputs)
        sizes = tuple((tensor.shape, tensor.stride()) for tensor in inputs)
        if sizes not in self.graphs:
            if sizes not in self.seen or len(self.graphs) >= MAX_GRAPHS:
                self.seen.add(sizes)
                return self.recorder.warm_up(self.step, inputs)
            self.graphs[sizes] = self.recorder.record(self.step, [tensor.clone() for tensor in inputs])
        graph = self.graphs[sizes]
        for recorded, tensor in zip(graph.inputs, inputs, strict=True):
            recorded.copy_(tensor)
        graph.replay()
        return graph.outputs


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory the copy does not wait, so the next batch is prepared while the GPU works."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
