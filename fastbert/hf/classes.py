"""transformers' BERT classes on the packed encoder. Each keeps its original's name, children and outputs."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import modeling_outputs as outputs
from transformers.models.bert import modeling_bert as stock
from transformers.utils import ModelOutput

from fastbert.hf.dropin import FUSED_CLASSES, Call, DropIn, drop_in
from fastbert.hf.padded import Encoded, encode_padded, tokens_of
from fastbert.hf.support import must_call
from fastbert.model.batch import IGNORED
from fastbert.model.heads import masked_lm_loss_sum

Model = TypeVar("Model", bound=nn.Module)


@drop_in
class BertModel(DropIn, stock.BertModel):
    def fused_forward(self, call: Call) -> ModelOutput:
        pooled_only = call.pop("pooled_only", False)
        encoded = encode_padded(self, call, only_read=pooled_only)
        return outputs.BaseModelOutputWithPoolingAndCrossAttentions(
            last_hidden_state=encoded.rows if pooled_only else encoded.real.pad(encoded.at(encoded.real)),
            pooler_output=encoded.pooled,
            hidden_states=encoded.hidden_states,
        )


class _PooledHead(DropIn):
    """transformers' own head and loss, over an encoder that is told what they read."""

    def fused_forward(self, call: Call) -> ModelOutput:
        return self.stock_forward(**call, pooled_only=True, return_dict=True)


@drop_in
class BertForSequenceClassification(_PooledHead, stock.BertForSequenceClassification):
    pass


@drop_in
class BertForNextSentencePrediction(_PooledHead, stock.BertForNextSentencePrediction):
    pass


@drop_in
class BertForMultipleChoice(_PooledHead, stock.BertForMultipleChoice):
    pass


def _token_labels(call: Call) -> Tensor | None:
    labels, tokens = call.pop("labels", None), tokens_of(call)
    if labels is None:
        return None
    if labels.numel() != tokens.shape[:2].numel():
        raise ValueError(f"labels must be {list(tokens.shape[:2])}, one for each token, not {list(labels.shape)}")
    return labels.reshape(tokens.shape[:2])


def _mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Over labelled rows. Where there are none it is 0, not NaN."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, labels, reduction="sum") / max(len(labels), 1)


@drop_in
class BertForTokenClassification(DropIn, stock.BertForTokenClassification):
    def fused_forward(self, call: Call) -> ModelOutput:
        labels = _token_labels(call)
        encoded = encode_padded(self.bert, call, labels is not None and labels != IGNORED)
        places, read = encoded.places, encoded.read
        # The head sees a padded batch, as one that a user has hooked or replaced expects.
        logits: Any = places.pad(places.pack(self.classifier(self.dropout(places.pad(encoded.rows)))))
        loss: Any = None if labels is None else _mean_loss(read.pack(logits), read.pack(labels))
        return outputs.TokenClassifierOutput(loss=loss, logits=logits, hidden_states=encoded.hidden_states)


@drop_in
class BertForQuestionAnswering(DropIn, stock.BertForQuestionAnswering):
    def fused_forward(self, call: Call) -> ModelOutput:
        length = tokens_of(call).shape[1]
        given = [call.pop(name) for name in ("start_positions", "end_positions") if name in call]
        targets = [positions.reshape(-1).clamp(0, length) for positions in given] if len(given) == 2 else []
        read = bool(targets) and (torch.stack(targets)[..., None] == torch.arange(length, device=given[0].device)).any(
            0
        )
        encoded = encode_padded(self.bert, call, read)
        rows = encoded.places.pack(self.qa_outputs(encoded.places.pad(encoded.rows)))
        start, end = (side.contiguous() for side in encoded.places.pad(rows, torch.finfo(rows.dtype).min).unbind(-1))
        losses = [F.cross_entropy(*pair, ignore_index=length) for pair in zip((start, end), targets, strict=False)]
        return outputs.QuestionAnsweringModelOutput(
            loss=(losses[0] + losses[1]) / 2 if losses else None,
            start_logits=start,
            end_logits=end,
            hidden_states=encoded.hidden_states,
        )


class _MaskedLMHead(DropIn):
    output_logits = False
    """Whether training with labels also gives the logits of every token. A call may say so too."""
    cls: Any

    def predict(self, call: Call, labels: Tensor | None) -> tuple[Encoded, Any, Any]:
        """The encoder's output, the masked-LM loss and the logits."""
        predictions, plain = self.cls.predictions, not must_call(self.cls)
        loss_only = not call.pop("output_logits", self.output_logits) and self.training and labels is not None
        encoded = encode_padded(self.bert, call, labels is not None and labels != IGNORED, loss_only)
        if labels is None:
            return encoded, None, self._all_logits(encoded)
        read, targets = encoded.read, encoded.read.pack(labels)
        if not loss_only:
            logits = self._all_logits(encoded)
            return encoded, _mean_loss(read.pack(logits), targets), logits
        if plain:
            return encoded, masked_lm_loss_sum(self, encoded.at(read), targets) / max(len(read), 1), None
        return encoded, _mean_loss(predictions(encoded.at(read)), targets), None

    def _all_logits(self, encoded: Encoded) -> Tensor:
        shown = encoded.real | encoded.read
        return shown.pad(self.cls.predictions(encoded.at(shown)))


@drop_in
class BertForMaskedLM(_MaskedLMHead, stock.BertForMaskedLM):
    def fused_forward(self, call: Call) -> ModelOutput:
        encoded, loss, logits = self.predict(call, _token_labels(call))
        return outputs.MaskedLMOutput(loss=loss, logits=logits, hidden_states=encoded.hidden_states)


@drop_in
class BertForPreTraining(_MaskedLMHead, stock.BertForPreTraining):
    def fused_forward(self, call: Call) -> ModelOutput:
        labels, order = _token_labels(call), call.pop("next_sentence_label", None)
        encoded, loss, logits = self.predict(call, None if order is None else labels)
        order_logits = self.cls.seq_relationship(encoded.pooled)
        return stock.BertForPreTrainingOutput(
            loss=None if loss is None else loss + F.cross_entropy(order_logits, order.reshape(-1)),
            prediction_logits=logits,
            seq_relationship_logits=order_logits,
            hidden_states=encoded.hidden_states,
        )


def fuse(model: Model) -> Model:
    """Make every BERT in `model` run on the packed encoder, in place. Weights and their names stay as they are."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, not a {type(model).__name__}; a pipeline keeps one in .model")
    found = [module for module in model.modules() if type(module) in FUSED_CLASSES or isinstance(module, DropIn)]
    if not found:
        raise ValueError(f"fuse found no BERT in {type(model).__name__}: no module's class is transformers' BertModel")
    swaps = [module for module in found if type(module) in FUSED_CLASSES]
    if wrapped := [type(module).__name__ for module in swaps if "forward" in vars(module)]:
        raise ValueError(f"the forward of {wrapped[0]} is already wrapped, as Accelerate does: call fuse before that")
    for module in swaps:
        module.__class__ = FUSED_CLASSES[type(module)]
    for module in model.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False  # type: ignore[assignment]
    return model
