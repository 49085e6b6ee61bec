from dataclasses import dataclass
from pathlib import Path

from fastbert.commands.inference import InferenceSettings, run_parts
from fastbert.data.labelled.settings import AnswerSettings

PART_ROWS = 1024


@dataclass(kw_only=True)
class Settings(AnswerSettings, InferenceSettings):
    """Write an answer for each row of a file, as JSON Lines, or as a table if --output ends in .csv or .tsv.

    A fine-tuned model does its task. A pre-trained one fills in [MASK] and says whether a pair's texts follow on.
    """


def run(settings: Settings) -> None:
    output = Path(settings.output).expanduser()
    source = settings.source(output)

    from fastbert.tasks.finetuning.inputs import chunks
    from fastbert.tasks.finetuning.results import write_answers
    from fastbert.tasks.finetuning.setup import saved_setup, task_of, trained_model

    setup = saved_setup(settings.model, settings.seq_len, **settings.answer_options())
    task, model = task_of(setup.config), trained_model(settings.model, setup.config)
    source.columns = setup.options.columns
    parts = chunks(task.read(source), PART_ROWS)
    found = run_parts(model, lambda records: task(records, source, setup), parts, source, settings.precision)
    write_answers(output, (answer for examples, logits in found for answer in examples.answers(logits)))
