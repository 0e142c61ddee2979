from jsonargparse import ArgumentParser

from zoo.internals.parsers import argument_types, set_argument_type


def parser():
    (made := ArgumentParser(exit_on_error=False)).add_argument("--a.b", type=list[int])
    return made


def test_argument_types():
    assert argument_types(parser()) == {"help": object, "a.b": list[int]}


def test_set_argument_type():
    set_argument_type(retyped := parser(), "a.b", list[str])
    assert retyped.parse_args(["--a.b=[x]"]).a.b == ["x"]
