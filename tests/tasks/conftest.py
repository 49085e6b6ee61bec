from tests.finetuning import bert, cases, save, tuned  # noqa: F401
from tests.train.conftest import no_pictures  # noqa: F401
