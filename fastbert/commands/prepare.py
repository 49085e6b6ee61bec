"""`fastbert prepare`: raw text in, a corpus out."""

import logging

from fastbert.data.settings import PrepareSettings as Settings

log = logging.getLogger(__name__)

WORRYING_UNKNOWN_SHARE = 0.05


def run(settings: Settings) -> None:
    from fastbert.data.corpus.prepare import Preparation
    from fastbert.data.corpus.stored import Corpus
    from fastbert.data.tokenizer import is_cased

    preparation = Preparation(settings)
    if (manifest := preparation.run()) is None:
        return
    tokenizer = Corpus.open(preparation.output).tokenizer
    unknown_share = manifest.unknown_tokens / manifest.tokens
    summary = {
        "text": preparation.describe_files(),
        "documents": f"{manifest.documents:,}",
        "sentences": f"{manifest.sentences:,}",
        "tokens": f"{manifest.tokens:,}, of which {unknown_share:.2%} are {tokenizer.unk_token}",
        "held out": f"{manifest.heldout_documents:,} documents, {manifest.heldout_tokens:,} tokens",
        "tokenizer": f"{len(tokenizer):,} tokens, {'cased' if is_cased(tokenizer) else 'uncased'}",
        "corpus": preparation.output,
    }
    print(*(f"{name:11}{value}" for name, value in summary.items()), sep="\n")
    if unknown_share > WORRYING_UNKNOWN_SHARE:
        log.warning(
            "Warning: the tokenizer does not suit this text; see --tokenizer, --vocab_size, --cased, --encoding"
        )
    if fault := manifest.pairing_fault():
        log.warning("Warning: %s", fault)
