import random

import pytest

from tests.data.corpora import numbered


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    """Documents of 2 to 60 sentences of 2 to 6 words of 1 to 3 pieces."""
    draw = random.Random(0)
    documents = [
        [draw.choices([1, 2, 3], [6, 2, 1], k=draw.randint(2, 6)) for _ in range(draw.randint(2, 60))]
        for _ in range(100)
    ]
    return numbered(tmp_path_factory.mktemp("book"), documents)


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """Documents of one token, one word and one sentence; sentences and words longer than a row."""
    documents = [[[1]], [[2]], [[1, 1]], [[1] * 300], [[12, 12], [1], [12]], [[1]] * 40, [[3] * 50, [1], [2] * 70]]
    return numbered(tmp_path_factory.mktemp("awkward"), documents * 3)
