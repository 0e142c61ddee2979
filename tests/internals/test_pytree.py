from zoo.internals import pytree

TREE = {"a": [1, (2.0, 3)], "b": None}


def test_tree_leaves():
    assert pytree.tree_leaves(TREE) == [1, 2.0, 3, None]


def test_tree_map():
    assert pytree.tree_map(str, TREE) == {"a": ["1", ("2.0", "3")], "b": "None"}


def test_tree_map_only():
    assert pytree.tree_map_only(int, str, TREE) == {"a": ["1", (2.0, "3")], "b": None}


def test_tree_flatten_and_tree_unflatten():
    assert pytree.tree_unflatten(*pytree.tree_flatten(TREE)) == TREE


def test_tree_flatten_with_path_and_keystr():
    """Run folders store these names in their data's fingerprints."""
    paths = [pytree.keystr(path) for path, _ in pytree.tree_flatten_with_path(TREE)[0]]
    assert paths == ["['a'][0]", "['a'][1][0]", "['a'][1][1]", "['b']"]
