"""The ops under autograd, torch.func, the compiler and export."""

import contextlib
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import BACKENDS, running_on
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fsconv
import fsconv.ops
from fsconv import Shape, torch_internals
from fsconv.backends import cpu

SHAPE = Shape.parse("#..\n.##")
OPTIONS = {"stride": (2, 1), "padding": 1, "groups": 2}
PAIRS = {
    "conv": (fsconv.conv2d, F.conv2d),
    "transposed": (fsconv.conv_transpose2d, F.conv_transpose2d),
    "fused": (fsconv.conv_relu_pool, lambda *a, **k: F.max_pool2d(F.conv2d(*a, **k).relu(), 2)),
}


def pair(kind):
    ours, stock = PAIRS[kind]
    return (
        lambda x, w, b: ours(x, w, SHAPE, b, **OPTIONS),
        lambda x, w, b: stock(x, SHAPE.to_dense(w), b, **OPTIONS),
    )


def operands(dtype=torch.float32, requires_grad=False):
    return tuple(
        torch.randn(s, dtype=dtype, requires_grad=requires_grad) for s in ((2, 4, 4, 3), (4, 2, 3), (4,))
    )


def network():
    return nn.Sequential(
        fsconv.Conv2d(3, 8, Shape([(0, 0), (-2, 1)]), padding="same"),
        fsconv.ConvReluPool2d(8, 8, SHAPE, padding=1, padding_mode="reflect"),
        fsconv.ConvTranspose2d(8, 2, SHAPE, stride=2, output_padding=1),
    )


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((k, torch.float64) for k in PAIRS), ("conv", torch.cdouble), ("transposed", torch.cdouble)],
)
def test_first_and_second_derivatives_in_both_modes(kind, dtype):
    ours, inputs = pair(kind)[0], operands(dtype, requires_grad=True)
    assert torch.autograd.gradcheck(ours, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, inputs, check_fwd_over_rev=True, fast_mode=True)


def loss(f):
    return lambda *inputs: f(*inputs).sin().sum()


def stacked(t):
    return torch.stack([t, 2 * t, -t], 1)


def third_derivative(f, x, w, b):
    x, w = x.requires_grad_(), w.requires_grad_()
    value = loss(f)(x, w, b)
    for _ in range(2):
        value = sum(g.sin().sum() for g in torch.autograd.grad(value / 30, (x, w), create_graph=True))
    return torch.autograd.grad(value, (x, w))


TRANSFORMS = {
    "grad": lambda f, *a: func.grad(loss(f), (0, 1, 2))(*a),
    "jvp": lambda f, *a: func.jvp(f, a, tuple(t.cos() for t in a)),
    "jvp of the input": lambda f, x, w, b: func.jvp(lambda x: f(x, w, None), (x,), (x.cos(),)),
    "vmap of inputs": lambda f, x, w, b: func.vmap(f, (1, None, None))(stacked(x), w, b),
    "vmap of weights": lambda f, x, w, b: func.vmap(f, (None, 1, None))(x, stacked(w), b),
    "vmap of all": lambda f, *a: func.vmap(f, 1)(*map(stacked, a)),
    "per-sample gradients": lambda f, *a: func.vmap(func.grad(loss(f), (1, 2)), (0, None, None))(*a),
    "grad of vmap": lambda f, x, w, b: func.grad(loss(func.vmap(f, (None, 1, None))), 1)(x, stacked(w), b),
    "jacfwd": lambda f, *a: func.jacfwd(f, (1, 2))(*a),
    "jacrev": lambda f, *a: func.jacrev(f, (0, 1))(*a),
    "hessian": lambda f, *a: func.hessian(loss(f), (0, 1))(*a),
    "jacfwd of jacfwd": lambda f, *a: func.jacfwd(func.jacfwd(loss(f), 0), 1)(*a),
    "functionalize": lambda f, x, w, b: func.functionalize(lambda x: f(x.mul_(2), w, b).add(1).sin_())(x),
    "grad of functionalize": lambda f, *a: func.grad(func.functionalize(loss(f)), (0, 1, 2))(*a),
    "third derivative": third_derivative,
    "vectorized jacobian": lambda f, *a: torch.autograd.functional.jacobian(f, a, vectorize=True),
}


@pytest.mark.parametrize("kind", PAIRS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_agree_with_the_stock_layer(kind, name):
    inputs = operands(torch.float64)
    got, expected = (TRANSFORMS[name](f, *(t.clone() for t in inputs)) for f in pair(kind))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck(channels_last):
    x, weight, bias = operands(requires_grad=True)
    geometry = [0, 0, 1, -1, -1, 0], [1, 1], 2
    maps = (x, weight, bias, *geometry, [4, 3], channels_last)
    for op, arguments in (
        (torch.ops.fsconv.conv, maps),
        (torch.ops.fsconv.conv_input_grad, maps),
        (torch.ops.fsconv.conv_weight_grad, (x, x.detach().cos().requires_grad_(), *geometry)),
        (torch.ops.fsconv.conv_relu_pool, (*maps, [2, 1])),
    ):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_once_for_all_sizes(backend):
    torch.compiler.reset()
    net = network()
    if backend == "inductor":
        net[1].padding_mode = "zeros"  # torch's own reflection takes long to compile
    compiled = torch.compile(net, fullgraph=True, dynamic=True, backend=backend)
    for turn, size in enumerate([(2, 3, 12, 14), (4, 3, 17, 10), (5, 3, 9, 30)]):
        x = torch.randn(size, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            got = compiled(x)
        leaves = [x, *net.parameters()]
        torch.testing.assert_close(got, net(x))
        torch.testing.assert_close(
            torch.autograd.grad(got.sum(), leaves), torch.autograd.grad(net(x).sum(), leaves)
        )


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_ops(strict, tmp_path):
    net, auto = network(), torch.export.Dim.AUTO
    program = torch.export.export(
        net, (torch.randn(2, 3, 12, 14),), dynamic_shapes=[{0: auto, 2: auto}], strict=strict
    )
    assert "fsconv.conv_relu_pool" in str(program.graph)
    torch.export.save(program, tmp_path / "net.pt2")
    x = torch.randn(5, 3, 19, 14)
    torch.testing.assert_close(torch.export.load(tmp_path / "net.pt2").module()(x), net(x))


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_trace_serves_other_sizes():
    net, x = network(), torch.randn(3, 3, 19, 8)
    torch.testing.assert_close(torch.jit.trace(net, torch.randn(2, 3, 12, 14))(x), net(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_gives_standard_ops(dynamo, tmp_path):
    import onnx
    import onnxruntime

    net, x, path = network().eval(), torch.randn(2, 3, 12, 14), str(tmp_path / "net.onnx")
    torch.onnx.export(net, (x,), path, input_names=["x"], dynamo=dynamo)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    (out,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), net(x))


@pytest.mark.parametrize("kind", PAIRS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_autocast(kind, dtype, mode):
    inputs = [(2 * t).round().requires_grad_() for t in operands()]
    with mode(), torch.autocast("cpu", dtype):
        got, expected = (f(*inputs) for f in pair(kind))
    assert got.dtype == dtype
    assert torch.equal(got, expected)
    if mode is torch.enable_grad:
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), inputs) for out in (got, expected)))


numbers = st.sampled_from([-(2**62), -3, -1, 0, 1, 1, 1, 2, 2, 3, 2**31 - 1, 2**55, 2**62])
tensors = st.lists(st.integers(0, 3), max_size=5).map(torch.ones)


@settings(max_examples=300)
@given(st.data())
def test_raw_calls_raise_or_give_the_references_answer(data):
    """Each call is sound but for one or two arguments."""
    arguments = [*map(torch.ones_like, operands()), [0, 0, 1, -1, -1, 0], [1, 1], 2, [4, 3], False]
    for index in data.draw(st.sets(st.integers(0, 6), min_size=1, max_size=2)):
        usual = arguments[index]
        if isinstance(usual, list):
            entries = st.integers(-1, 9) if index == 6 else numbers
            arguments[index] = data.draw(st.lists(entries, min_size=len(usual) - 1, max_size=len(usual)))
        else:
            arguments[index] = data.draw(numbers if index == 5 else tensors)
    for call in (partial(op, *arguments) for op in (torch.ops.fsconv.conv, torch.ops.fsconv.conv_input_grad)):
        with contextlib.suppress(ValueError, RuntimeError):
            got = call()
            with fsconv.backends.use("reference"):
                assert torch.equal(got, call())


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize(
    "wrong", [torch.ones(1, 2, 3), torch.ones(2, 4, 4, 3).double(), torch.ones(0, 4), "text"]
)
def test_the_extension_checks_its_own_arguments(index, wrong):
    arguments = [*operands(), torch.empty(2, 4, 4, 3)]
    arguments[index] = wrong
    with pytest.raises((ValueError, TypeError)):
        cpu._C.forward(*arguments, cpu._C.Geometry([(0, 0, 0)] * 3, (1, 1, 1), 2), False)


def test_imports_stay_light():
    script = """
import sys, fsconv
assert "torch" not in sys.modules
import torch
before = set(sys.modules)
fsconv.Conv1d(2, 2, 3)(torch.ones(2, 5)).sum().backward()
heavy = {"scipy", "matplotlib", "triton", "sympy", "torch._dynamo", "sklearn"}
assert not heavy & (set(sys.modules) - before), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_tracers_modes_and_the_profiler_see_the_op():
    ours, inputs = pair("conv")[0], operands()
    assert "fsconv.conv" in make_fx(ours)(*inputs).code
    with torch.profiler.profile() as profile:
        ours(*inputs)
    assert "fsconv::conv" in [event.name for event in profile.events()]


def test_lazily_negated_tensors_count_as_negated():
    ours, stock = pair("conv")
    x, weight, bias = operands()
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    torch.testing.assert_close(ours(negated, weight, bias), stock(-x, weight, bias))


def test_per_sample_gradients_compile():
    inputs = operands()
    got, expected = (partial(TRANSFORMS["per-sample gradients"], f) for f in pair("conv"))
    compiled = torch.compile(got, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), expected(*inputs))


def _on_cpu_copy(block):
    def run(x):
        with torch.autograd.graph.save_on_cpu():
            return block(x)

    return run


SAVING = {
    "plainly": lambda block: block,
    "under a checkpoint": lambda block: partial(checkpoint, block, use_reentrant=False),
    "under save_on_cpu": _on_cpu_copy,
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("saving", SAVING)
@pytest.mark.parametrize("pool", [1, 2])
def test_a_fused_blocks_output_may_change_in_place(backend, saving, pool):
    """Without a pool the block saves its output as ReLU does, so plain autograd refuses the change."""
    with running_on(backend) as device:
        x = torch.randint(-2, 3, (2, 16, 6, 6), device=device).float().requires_grad_()
        weight = torch.randint(-2, 3, (16, 16, 3), device=device).float().requires_grad_()

        def fused(x):
            return fsconv.conv_relu_pool(x, weight, SHAPE, pool=pool).sub_(5).square().sum()

        stock = F.max_pool2d(F.conv2d(x.double(), SHAPE.to_dense(weight.double())).relu(), pool)
        expected = torch.autograd.grad((stock - 5).square().sum(), (x, weight))
        refused = pool == 1 and saving == "plainly" and torch_internals.TESTED
        with pytest.raises(RuntimeError, match="inplace") if refused else contextlib.nullcontext():
            got = torch.autograd.grad(SAVING[saving](fused)(x), (x, weight))
            torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_an_untested_torch_gets_no_private_name_and_the_same_results():
    """This file's other checks of results, in a process where torch claims to be from the far future."""
    script = """
import sys, pytest, torch
torch.__version__ = type(torch.__version__)("9.0.0")
from fsconv import torch_internals
assert not torch_internals.TESTED

class PublicOnly:
    def __init__(self, module):
        self.module = module
    def __getattr__(self, name):
        assert not name.startswith("_"), name
        found = getattr(self.module, name)
        return PublicOnly(found) if isinstance(found, type(sys)) else found

if "compile" not in sys.argv[-1]:  # the compiler cannot trace the guard
    torch_internals.torch = PublicOnly(torch)
    torch_internals.forward_ad = PublicOnly(torch.autograd.forward_ad)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""
    for tests in (
        "derivatives or transforms or opcheck or autocast or in_place",
        "compiles_once and aot_eager",
    ):
        selection = f"not triton and ({tests})"
        run = subprocess.run(
            [sys.executable, "-c", script, __file__, "-k", selection], capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout + run.stderr
