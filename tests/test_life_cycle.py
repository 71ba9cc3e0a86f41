"""Shaped layers under the tools that save, load, shard and count models.

transformers, accelerate and Lightning come with the `test` extra. What they rely on is tested without them
too.
"""

import copy
import io
import os
import pickle
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fsconv
from fsconv import Shape

CROSS = fsconv.shapes.cross(3)
OTHER = Shape.parse("#.#\n.#.\n#.#")  # as many taps, so that only the code tells the two apart


def net(shape=CROSS):
    return nn.Sequential(fsconv.Conv2d(4, 4, shape, padding=1), fsconv.ConvTranspose2d(4, 2, shape))


@pytest.fixture
def x():
    return torch.randn(2, 4, 6, 6)


def test_each_entry_of_a_state_dict_is_a_parameter_or_a_buffer_on_the_models_device():
    with torch.device("meta"):
        empty = net()
    assigned = copy.deepcopy(empty)
    assigned.load_state_dict(net().state_dict(), assign=True)
    for model in net(), net().to("meta"), empty, assigned, pickle.loads(pickle.dumps(net())):
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        assert tensors.keys() == model.state_dict().keys()
        assert len({tensor.device for tensor in tensors.values()}) == 1


def test_a_corrupted_buffer_does_not_reach_a_checkpoint():
    model = net().to("meta").to_empty(device="cpu")
    assert torch.equal(model[0].shape_code, net()[0].shape_code)
    model[0].shape_code.zero_()
    net().load_state_dict(model.state_dict())


def test_a_code_that_is_put_into_a_layer_directly_is_checked():
    for layer in net()[0], copy.deepcopy(net().double())[0]:
        layer.shape_code = net()[0].shape_code
        with pytest.raises(ValueError, match="another shape"):
            layer.shape_code = net(OTHER)[0].shape_code
        with pytest.raises(ValueError, match="another shape"):
            layer._buffers["shape_code"] = net(OTHER)[0].shape_code


def test_an_ensemble_runs_under_vmap(x):
    models = [net(), net()]
    state = torch.func.stack_module_state(models)
    outputs = torch.vmap(lambda state: torch.func.functional_call(models[0], state, x))(state)
    assert_close(outputs, torch.stack([model(x) for model in models]))


def train_and_restore_shards(rank, folder, x):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=2), world_size=2, rank=rank)
    torch.manual_seed(0)

    def sharded(model):
        return fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))

    def restored(shape):
        with torch.device("meta"):
            model = net(shape)
        sharded(model).to_empty(device="cpu")
        state = get_model_state_dict(model)
        checkpoint.load(state, checkpoint_id=folder / "saved")
        set_model_state_dict(model, state)
        return model

    plain = net()
    model = sharded(copy.deepcopy(plain))
    for each, batch in (plain, x), (model, x.chunk(2)[rank]):
        each(batch).square().mean().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert model[0].weight.to_local().shape == (2, 4, len(CROSS))
    checkpoint.save(get_model_state_dict(model), checkpoint_id=folder / "saved")
    assert_close(restored(CROSS)(x), plain(x))
    with pytest.raises(RuntimeError, match="another shape"):
        restored(OTHER)
    dist.barrier()
    dist.destroy_process_group()


def test_a_sharded_model_trains_and_goes_through_a_distributed_checkpoint(tmp_path, x):
    # This raises what a rank raises. Spawned ranks would shut Python down, which gloo's threads can abort.
    torch.multiprocessing.start_processes(
        train_and_restore_shards, (tmp_path, x), 2, start_method="forkserver"
    )


def test_transformers_saves_and_loads(tmp_path, monkeypatch, x):
    # transformers imports a package `kernels`, which ours would hide after `python -m pytest`.
    checkout = Path(__file__).resolve().parents[1]
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if Path(entry).resolve() != checkout])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PretrainedConfig):
        model_type = "shaped"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config, shape=CROSS, head=False):
            super().__init__(config)
            self.net = net(shape)
            self.head = fsconv.Conv1d(2, 2, 3) if head else None
            self.post_init()

        def _init_weights(self, module):
            super()._init_weights(module)
            if isinstance(module, fsconv.modules.ShapedLayer):
                module.reset_parameters()

    saved = Model(Config())
    saved.save_pretrained(tmp_path)
    assert torch.equal(Model.from_pretrained(tmp_path).net(x), saved.net(x))
    with_head = Model.from_pretrained(tmp_path, head=True)
    assert torch.equal(with_head.net(x), saved.net(x))
    assert 0.1 < with_head.head.weight.abs().max() <= 6**-0.5
    with pytest.raises(ValueError, match="another shape"):
        Model.from_pretrained(tmp_path, shape=OTHER)


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("second", ["cpu", "disk"])
def test_accelerate_dispatches(tmp_path, x, second, offload_buffers):
    accelerate = pytest.importorskip("accelerate")

    def dispatched(shape):
        with accelerate.init_empty_weights():
            model = net(shape)
        options = {"offload_folder": tmp_path / "disk", "offload_buffers": offload_buffers}
        places = {"0": "cpu", "1": second}
        return accelerate.load_checkpoint_and_dispatch(model, str(tmp_path / "net.pt"), places, **options)

    saved = net()
    torch.save(saved.state_dict(), tmp_path / "net.pt")
    assert torch.equal(dispatched(CROSS)(x), saved(x))
    with pytest.raises(ValueError, match="another shape"):
        dispatched(OTHER)


@pytest.mark.filterwarnings("ignore")
def test_lightning_keeps_a_shape_among_its_hyperparameters(tmp_path, x):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, shape):
            super().__init__()
            self.save_hyperparameters()
            self.net = net(shape)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saved = Model(OTHER)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=tmp_path)
    trainer.fit(saved, torch.utils.data.DataLoader(x))
    for options in {"weights_only": True}, {"hparams_file": f"{trainer.log_dir}/hparams.yaml"}:
        loaded = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, **options)
        assert loaded.hparams.shape == OTHER
        assert torch.equal(loaded.net(x), saved.net(x))


def test_torch_load_reads_a_shape_by_default():
    stored = io.BytesIO()
    torch.save({"shape": CROSS}, stored)
    stored.seek(0)
    assert torch.load(stored) == {"shape": CROSS}


def test_importing_fsconv_before_torch_is_enough(tmp_path):
    torch.save(CROSS, tmp_path / "shape.pt")
    program = """
import sys, fsconv
assert "torch" not in sys.modules
import torch
from torch.utils.flop_counter import FlopCounterMode
shape = torch.load(sys.argv[1])
with FlopCounterMode(display=False) as counter:
    fsconv.conv2d(torch.ones(1, 1, 3, 3), torch.ones(1, 1, 5), shape)
print(counter.get_total_flops())
"""
    command = [sys.executable, "-c", program, tmp_path / "shape.pt"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "10\n"


def count_flops(layer, x):
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("input_learns", [False, True])
@pytest.mark.parametrize("kind", ["Conv2d", "ConvTranspose2d", "ConvReluPool2d"])
def test_the_flop_counter_counts_the_live_taps(kind, input_learns):
    x = torch.randn(2, 4, 11, 9, requires_grad=input_learns)
    ours = getattr(fsconv, kind)(4, 6, CROSS, stride=2, padding=1)
    dense = getattr(nn, kind.replace("ReluPool", ""))(4, 6, 3, stride=2, padding=1)
    assert count_flops(ours, x) * 9 == count_flops(dense, x) * len(CROSS)
