from tests.finetuning import bert, cases  # noqa: F401
from tests.train.conftest import (  # noqa: F401
    after_step,
    command,
    corpus,
    finetune,
    finished,
    no_pictures,
    refusal,
    start,
    stop_at,
    whole,
)
