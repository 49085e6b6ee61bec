from tests.finetuning import bert, cases, save, tuned  # noqa: F401
