import torch
from torch import nn
from torch.optim.lr_scheduler import ChainedScheduler, ConstantLR

from zoo.internals import module_state


def test_save_to_state_dict_and_load_from_state_dict():
    class Noting(module_state.WithMetadata):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(1))

        def state_metadata(self):
            return {"note": 3}

        def before_loading(self, state, metadata):
            self.seen = list(state), metadata["note"]

    loaded = nn.Sequential(nn.Linear(1, 1), Noting())
    loaded.load_state_dict(nn.Sequential(nn.Linear(1, 1), Noting()).state_dict())
    assert loaded[1].seen == (["mean"], 3)


def test_orig_mod():
    names = list(nn.Sequential(torch.compile(nn.Linear(1, 1), backend="eager")).state_dict())
    assert names != list(map(module_state.uncompiled, names)) == ["0.weight", "0.bias"]


def test_modules_and_buffers():
    module = nn.Sequential(norm := nn.BatchNorm1d(1))
    module_state.shallow_copy(module)[0] = nn.Identity()
    module_state.shallow_copy(norm).running_mean = torch.ones(1)
    assert module[0] is norm
    assert norm.running_mean == 0


def test_forward_pre_hooks():
    module = nn.Identity()
    module.register_forward_pre_hook(lambda *_: 2)
    module_state.forward_pre_hooks(module).popitem()
    assert module(1) == 1


def test_non_persistent_buffers_set():
    module = nn.BatchNorm1d(1)
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert module_state.unsaved_buffers(module) == {"unsaved"}


def test_schedulers():
    part = ConstantLR(torch.optim.SGD(nn.Linear(1, 1).parameters()))
    chain = ChainedScheduler([part])
    assert module_state.chained_schedulers(chain) == [part]
    assert module_state.chained_schedulers(chain.state_dict()) == [part.state_dict()]
    assert module_state.chained_schedulers(part) == []


def test_guards_code():
    program = torch.export.export(nn.ReLU(), (torch.ones(2),))
    before = set(vars(program))
    module_state.drop_guards(program)
    assert set(vars(program)) == before
