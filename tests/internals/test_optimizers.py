import pytest
import torch
from torch.optim.lr_scheduler import StepLR
from torch.profiler import profile

from zoo.internals.optimizers import take_step, zero_gradients


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_step_skips_its_label_unless_it_is_the_first_or_has_hooks(has_hook):
    weight, calls = torch.zeros((), requires_grad=True), []
    optimizer = torch.optim.SGD([weight], lr=1)
    schedule = StepLR(optimizer, 1, 0.5)
    if has_hook:
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
    with profile() as trace:
        for _ in range(3):
            zero_gradients(optimizer)
            take_step(optimizer, weight.backward)
            schedule.step()
    assert weight == -1.75
    assert len(calls) == 3 * has_hook
    assert sum("SGD.step" in event.name for event in trace.events()) == (3 if has_hook else 1)
