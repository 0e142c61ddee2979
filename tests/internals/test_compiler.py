import torch

from zoo.internals import compiler


def test_disable_dynamo():
    @compiler.uncompiled
    def apart():
        return torch.compiler.is_compiling()

    both = torch.compile(lambda x: (x + torch.compiler.is_compiling(), apart()), backend="eager")
    assert both(torch.zeros(())) == (1, False)


def test_backward_pass_autocast():
    from torch._functorch import config

    with compiler.backward_outside_autocast():
        assert config.backward_pass_autocast == "off"
    assert config.backward_pass_autocast != "off"
