import random

import pytest

from specdec_cli.decoding.tree import History, Node, by_probability


def paths(root):
    return [node.path for node in root.descendants()]


def example():
    root = Node()
    first, second = root.add(1, 0.6, "draft"), root.add(2, 0.3, "draft")
    first.add(3, 1.0, "lookup").add(6, 0.1, "draft")
    second.add(4, 0.6, "draft")
    second.add(5, 0.4, "draft")
    return root


def test_the_likeliest_path_leads_and_worth_multiplies_along_it():
    assert paths(example()) == [(1,), (1, 3), (1, 3, 6), (2,), (2, 4), (2, 5)]
    assert [node.path_probability for node in example().descendants()] == pytest.approx(
        [0.6, 0.6, 0.06, 0.3, 0.18, 0.12]
    )


@pytest.mark.parametrize(
    ("count", "leaves", "kept"),
    [
        (0, 9, []),
        (1, 9, [(1,)]),
        (4, 9, [(1,), (1, 3), (2,), (2, 4)]),
        (5, 2, [(1,), (1, 3), (1, 3, 6), (2,), (2, 4)]),
        (9, 1, [(1,), (1, 3), (1, 3, 6)]),
    ],
)
def test_pruning_keeps_the_best_nodes_that_fit(count, leaves, kept):
    root = example()
    root.keep_best(count, leaves)
    assert paths(root) == kept


def test_pruning_any_tree_obeys_both_limits():
    rng = random.Random(0)
    for _ in range(200):
        nodes = [root := Node()]
        for token in range(20):
            nodes.append(rng.choice(nodes).add(token, rng.choice([1, rng.random()]), "draft"))
        probabilities, count, leaves = (
            [node.path_probability for node in by_probability(nodes[1:])],
            rng.randrange(22),
            rng.choice([1, 2, 4, 99]),
        )
        root.keep_best(count, leaves)
        kept = by_probability(root.descendants())
        assert len(kept) <= count
        assert sum(not node.children for node in kept) <= leaves
        assert leaves < 99 or [node.path_probability for node in kept] == probabilities[:count]


@pytest.mark.parametrize("count", range(9))
@pytest.mark.parametrize("path", [(), (7,), (7, 8, 9)])
def test_a_history_is_its_part_of_the_text_and_then_its_path(path, count):
    history, whole = History([1, 2, 3, 4, 5], 3, path), [1, 2, 3, *path]
    assert history.position == len(whole)
    assert history.last(count) == whole[max(0, len(whole) - count) :]
