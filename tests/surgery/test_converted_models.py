"""A converted model under the rest of PyTorch."""

import copy
import io
import pickle

import onnxruntime
import pytest
import safetensors.torch
import torch
from masked_layers import (
    STYLES,
    Functional,
    Multiplying,
    mask_for,
    network,
    parametrized,
    pruned,
    skips_holes,
    train,
)
from torch import nn
from torch.testing import assert_close

from fsconv import convert, shapes

X = torch.randn(2, 3, 8, 7, generator=torch.Generator().manual_seed(0))
ROUTES = pytest.mark.parametrize("style", [Multiplying, Functional])


def twins(style, **options):
    stock = network(style)
    return convert(copy.deepcopy(stock), **options), stock


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_copies_keep_the_shape_and_have_their_own_weights(style, compact):
    model, stock = twins(style, compact=compact)
    copies = [copy.deepcopy(model)]
    if style is not parametrized or compact:  # torch pickles no parametrized module
        copies.append(pickle.loads(pickle.dumps(model)))
    expected = train(stock)
    for m in [*copies, model]:
        assert skips_holes(m[0])
        assert_close(train(m), expected)


@pytest.mark.parametrize("style", STYLES)
def test_checkpoints_pass_both_ways(style):
    (model, stock), old = twins(style), network(style)
    file = io.BytesIO()
    torch.save(old.state_dict(), file)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    stock.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert_close([model(X), stock(X)], [old(X)] * 2)
    assert skips_holes(model[0])


@ROUTES
def test_weight_averaging(style):
    outputs = []
    for model in twins(style):
        average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
        for _ in range(2):
            train(model)
            average.update_parameters(model)
        outputs.append((average(X), skips_holes(average.module[0])))
    assert_close(outputs[0][0], outputs[1][0])
    assert outputs[0][1]


def test_compile_in_one_graph():
    torch.compiler.reset()
    stock = nn.Sequential(
        *(style(3, 3, 5, padding=2) for style in (pruned, parametrized, Multiplying, Functional))
    )
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(convert(copy.deepcopy(stock)), fullgraph=True, dynamic=True, backend=backend)
    assert_close(train(compiled), train(stock))
    larger = torch.randn(5, 3, 9, 11)
    assert_close(compiled(larger), stock(larger))
    assert len(graphs) == 1 and graphs[0].count("torch.ops.fsconv") == 4


def test_a_compiled_model_follows_a_checkpoint_and_refuses_a_mask_changed_behind_its_back():
    torch.compiler.reset()
    layer, other = convert(Multiplying(3, 2, 5)), Multiplying(3, 2, 5)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    compiled(X)
    other.mask = mask_for(other, shapes.ring(5))
    layer.load_state_dict(other.state_dict())
    assert_close(compiled(X), other(X))
    layer.mask.fill_(1)
    with pytest.raises(RuntimeError, match="convert again"):
        compiled(X)


@ROUTES
def test_export(style):
    model, stock = twins(style)
    program = torch.export.export(model, (X,))
    assert "fsconv" in str(program.graph)
    assert_close(program.module()(X), stock(X))


@ROUTES
def test_onnx_export_gives_standard_ops(style):
    model, stock = twins(style)
    proto = torch.onnx.export(model.eval(), (X,), dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (output,) = session.run(None, {session.get_inputs()[0].name: X.numpy()})
    assert_close(torch.from_numpy(output), stock(X))


@ROUTES
def test_torch_func_and_second_derivatives(style):
    def results(model):
        parameters = dict(model.double().named_parameters())

        def loss(parameters, x):
            return torch.func.functional_call(model, parameters, x).square().sum()

        x = X.double()
        model(x)
        per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
        tangent = torch.func.jvp(model, (x,), (x,))[1]
        (slope,) = torch.autograd.grad(loss(parameters, x.requires_grad_()), x, create_graph=True)
        return per_sample, tangent, torch.autograd.grad(slope.square().sum(), model[0].weight)

    assert_close(*map(results, twins(style)))


def test_an_ensemble_whose_members_have_other_masks():
    members = [Multiplying(3, 2, 5) for _ in range(2)]
    members[1].mask = mask_for(members[1], shapes.ring(5))
    layer = convert(Multiplying(3, 2, 5))
    run = torch.func.vmap(lambda state: torch.func.functional_call(layer, state, X))
    assert_close(run(torch.func.stack_module_state(members)), torch.stack([m(X) for m in members]))


@pytest.mark.parametrize("compact", [False, True])
@ROUTES
def test_autocast_and_inference_mode(style, compact):
    model, stock = twins(style, compact=compact)
    for context in (torch.enable_grad, torch.inference_mode):
        with context(), torch.autocast("cpu", torch.bfloat16):
            assert_close(model(X), stock(X), atol=0.01, rtol=0.016)
    with torch.inference_mode():
        assert skips_holes(convert(network(style))[0])


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("style", [pruned, Functional])
def test_strides_match_the_stock_layers(style, compact):
    stock = network(style).to(memory_format=torch.channels_last)
    model = convert(copy.deepcopy(stock), compact=compact)
    output = model(X)
    assert output.stride() == stock(X).stride()
    output.sum().backward()
    assert all(p.grad.stride() == p.stride() for p in model.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@ROUTES
def test_tracing_and_meta_tensors(style):
    model, stock = twins(style)
    assert_close(torch.jit.trace(model, X)(X), stock(X))
    assert_close(torch.fx.symbolic_trace(model)(X), stock(X))
    assert model.to("meta")(X.to("meta")).shape == (2, 2, 8, 7)


@ROUTES
def test_a_data_parallel_replica_uses_its_own_weights(style):
    layer, other = convert(style(3, 2, 5, padding=2)), style(3, 2, 5, padding=2)
    replica = layer._replicate_for_data_parallel()
    replica._parameters.update(other._parameters)
    assert_close(replica(X), other(X))
    assert skips_holes(replica)


def test_two_forwards_before_one_backward_under_ddp():
    model, stock = twins(Multiplying)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        # Torch 2.11 would overwrite the mask buffer between the passes, which fails for stock layers too.
        for m in (nn.parallel.DistributedDataParallel(model, broadcast_buffers=False), stock):
            (m(X).sum() + m(2 * X).sum()).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(*([p.grad for p in m.parameters()] for m in (model, stock)), atol=1e-4, rtol=1e-5)
