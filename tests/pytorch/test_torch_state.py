"""State dicts that move to and from PyTorch, with batch norms and tied weights."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

import trainctl
from trainctl.core.errors import UsageError

IDS = np.arange(12) % 7
LAYERS = [
    {"type": "embedding", "name": "table", "input_dim": 7, "output_dim": 4},
    {"type": "batch_norm", "name": "norm"},
    {"type": "dense", "name": "fc", "units": 4, "activation": "tanh"},
    {"type": "dense", "name": "again", "units": 4, "share": "fc"},
    {"type": "batch_norm", "name": "renorm", "share": "norm"},
    {"type": "dense", "name": "out", "units": 7, "share": "table"},
]


class Twin(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm, self.fc, self.out = (
            nn.Embedding(7, 4),
            nn.BatchNorm1d(4),
            nn.Linear(4, 4),
            nn.Linear(4, 7),
        )
        self.again, self.renorm, self.out.weight = self.fc, self.norm, self.table.weight
        self(IDS)  # moves the statistics and their counter
        self.eval()

    def forward(self, ids):
        hidden = self.fc(self.norm(self.table(torch.from_numpy(ids)))).tanh()
        return self.out(self.renorm(self.again(hidden)))


def assert_same_outputs(module, twin):
    np.testing.assert_allclose(module.forward(IDS), twin(IDS).detach(), atol=1e-5)


@pytest.mark.parametrize("left_out", [None, "table.weight", "out.weight"])
def test_from_pytorch_under_any_of_a_tied_tensors_names(left_out):
    module, twin = trainctl.Module(LAYERS, ()), Twin()
    module.load_state_dict({name: values for name, values in twin.state_dict().items() if name != left_out})
    assert_same_outputs(module, twin)


def test_to_pytorch():
    module, twin = trainctl.Module(LAYERS, ()), Twin()
    module.forward(IDS, train_mode=True)
    twin.load_state_dict({name: torch.from_numpy(values) for name, values in module.state_dict(tied=True).items()})
    assert_same_outputs(module, twin)
    assert module.state_dict().keys() == module.tensors.keys()


def test_tied_tensors_that_differ_and_stray_counters_are_refused():
    module, state = trainctl.Module(LAYERS, ()), Twin().state_dict()
    before, untied = module.state_dict(), state | {"out.weight": np.ones((7, 4))}
    with pytest.raises(UsageError, match=r"out\.weight differs from table\.weight"):
        module.load_state_dict(untied)
    with pytest.raises(UsageError, match=r"no fc\.num_batches_tracked"):
        module.load_state_dict(state | {"fc.num_batches_tracked": 1})
    np.testing.assert_equal(module.state_dict(), before)
    module.load_state_dict(untied, strict=False)
    np.testing.assert_array_equal(module.parameters["table.weight"].data, state["table.weight"])


def test_init_from_takes_such_a_file():
    state = {name: values.numpy().copy() for name, values in Twin().state_dict().items()}
    save_file(state, "torch.safetensors")
    np.savez("ids.npz", x=IDS, y=IDS)
    config = {"data": {"source": "npz", "train": "ids.npz"}, "network": LAYERS, "init_from": "torch.safetensors"}
    config |= {"loss": "softmax_cross_entropy", "optimizer": "sgd", "train": {"epochs": 0}}
    stored = load_file(trainctl.train(config).run / "model.safetensors")
    np.testing.assert_equal(stored, {name: state[name] for name in trainctl.Module(LAYERS, ()).tensors})
    save_file(state | {"out.weight": np.ones((7, 4), np.float32)}, "torch.safetensors")
    with pytest.raises(UsageError, match=r"torch\.safetensors does not fit the network\. out\.weight differs"):
        trainctl.train(config)
