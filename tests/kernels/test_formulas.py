import inspect
import sys

from zoo.kernels.program import ops
from zoo.kernels.program.formulas import formula_of
from zoo.kernels.program.steps import Op


def computes_a_kernel(definition):
    """It is an operation that can run, or has the arguments of a dual."""
    if inspect.isclass(definition):
        if issubclass(definition, Op):
            return not inspect.isabstract(definition)
        definition = vars(definition).get("__call__")
    if not inspect.isfunction(definition):
        return False
    return list(inspect.signature(definition).parameters)[-3:] == ["k", "left", "right"]


def test_every_operation_and_dual_has_a_name_of_its_own():
    definitions = [
        definition
        for home, module in list(sys.modules.items())
        if home.startswith("zoo.kernels")
        for definition in vars(module).values()
        if computes_a_kernel(definition) and definition.__module__ == home
    ]
    assert len(definitions) > 35
    assert [definition for definition in definitions if not formula_of(definition)] == []
    assert len({formula_of(definition).name for definition in definitions}) == len(definitions)


def test_a_subclass_does_not_inherit_a_name():
    class Own(ops.Affine):
        pass

    assert formula_of(ops.Affine) == ("affine", 1)
    assert formula_of(Own) is None
