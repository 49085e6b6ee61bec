"""`python -m tests.tasks.ranks JSON` runs each [ranks, arguments] of a list, paying for the imports once."""

import json
import os
import sys

import fastbert.tasks.setup  # noqa: F401
from tests.train.forking import start

if __name__ == "__main__":
    for ranks, arguments in json.loads(sys.argv[1]):
        assert not any([os.waitpid(child, 0)[1] for child in start(arguments, ranks)])
