import torch
from torch.func import grad, jvp, vmap

from zoo.internals import functorch

X = torch.tensor([1.0, -2.0])


def seen(look, transform):
    """What `look` gives for the argument of a transformed function."""
    found = []

    def function(x):
        found.append(look(x))
        return x.sum()

    transform(function)(X)
    return found[0]


def forward(function):
    return lambda x: jvp(function, (x,), (X,))[1]


def test_are_functorch_transforms_active():
    assert not functorch.is_transformed()
    assert seen(lambda _: functorch.is_transformed(), grad)


def test_temporarily_clear_interpreter_stack():
    def look(_):
        with functorch.untransformed():
            inside = functorch.is_transformed()
        return inside, functorch.is_transformed()

    assert seen(look, grad) == (False, True)


def test_disable_functorch():
    def look(x):
        with functorch.readable():
            return x.detach().numpy().tolist()

    assert seen(look, grad) == X.tolist()


def test_get_interpreter_stack():
    transforms = grad, forward, lambda function: forward(forward(function))
    assert [seen(lambda _: functorch.forward_derivatives(), t) for t in transforms] == [0, 1, 2]


def test_is_batchedtensor_and_get_unwrapped():
    assert seen(functorch.is_batched, lambda function: vmap(grad(function)))
    assert not seen(functorch.is_batched, grad)


def test_is_all_true():
    assert seen(lambda x: bool(functorch.all_true(x > -3)), vmap)
    assert not seen(lambda x: bool(functorch.all_true(x > 0)), vmap)
