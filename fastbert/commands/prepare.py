import fastbert
from fastbert.commands import call, show
from fastbert.data.settings import PrepareSettings as Settings

SUMMARY = """\
text       {text}
documents  {documents:,}
sentences  {sentences:,}
tokens     {tokens:,}, of which {unknown_share:.2%} are {unknown_token}
held out   {heldout_documents:,} documents, {heldout_tokens:,} tokens
tokenizer  {vocab_size:,} tokens, {casing}
corpus     {corpus}"""


def run(settings: Settings) -> None:
    if made := call(fastbert.prepare, settings):
        casing = "cased" if made["cased"] else "uncased"
        show(SUMMARY.format(**made, unknown_share=made["unknown_tokens"] / made["tokens"], casing=casing))
