"""The forward pass of each kind of class, for every family."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import modeling_outputs as outputs
from transformers.utils import ModelOutput

from fastbert.hf import support
from fastbert.hf.dropin import Call, DropIn
from fastbert.hf.late_logits import with_late_logits
from fastbert.hf.padded import Encoded, encode_padded, tokens_of
from fastbert.model import bert
from fastbert.model.batch import IGNORED
from fastbert.model.families import Family, family_of, resolve, task_steps
from fastbert.model.randomness import Draws


class Base(DropIn):
    def fused_forward(self, call: Call) -> ModelOutput:
        pooler, first_only = getattr(self, "pooler", None), call.pop("first_only", False)
        encoded = encode_padded(self, call, first=first_only or pooler is not None, only_read=first_only)
        if first_only and encoded.hidden_states is None:
            last = pooler_input = encoded.first_rows()[:, None]
        else:
            last = encoded.last_hidden_state()
            pooler_input = last if encoded.shown is encoded.places else encoded.places.pad(encoded.rows)
            last = pooler_input if first_only else last
        pooled = {} if pooler is None else {"pooler_output": pooler(pooler_input)}
        output_class = getattr(outputs, family_of(self).base_output)
        return output_class(last_hidden_state=last, hidden_states=encoded.hidden_states, **pooled)


class SequenceHead(DropIn):
    """transformers' own head and loss, over a base model that is told what they read."""

    def fused_forward(self, call: Call) -> ModelOutput:
        first_only = support.reads_first_only(self, task_steps(self)[0])
        return self.stock_forward(**call, first_only=first_only, return_dict=True)


def _token_labels(call: Call) -> Tensor | None:
    labels, tokens = call.pop("labels", None), tokens_of(call)
    if labels is None:
        return None
    if labels.numel() != tokens.shape[:2].numel():
        raise ValueError(f"labels must be {list(tokens.shape[:2])}, one for each token, not {list(labels.shape)}")
    return labels.reshape(tokens.shape[:2]).to(tokens.device)


def _mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Over labelled rows. Where there are none it is 0, not NaN."""
    return bert.class_loss_sum(logits, labels) / max(len(labels), 1)


def _per_token(head: Any, model: DropIn, encoded: Encoded, lowest: bool = False) -> Any:
    """The head sees a padded batch, as one that a user has hooked or replaced expects."""
    places = encoded.places
    logits = head(model, places.pad(encoded.rows))
    if places.everywhere:
        return logits
    return places.pad(places.pack(logits), torch.finfo(logits.dtype).min if lowest else 0.0)


class TokenHead(DropIn):
    def fused_forward(self, call: Call) -> ModelOutput:
        labels = _token_labels(call)
        encoded = encode_padded(self.base_model, call, labels is not None and labels != IGNORED)
        logits, read = _per_token(bert.token_logits, self, encoded), encoded.read
        loss: Any = None if labels is None else _mean_loss(read.pack(logits), read.pack(labels))
        return outputs.TokenClassifierOutput(loss=loss, logits=logits, hidden_states=encoded.hidden_states)


class SpanHead(DropIn):
    def fused_forward(self, call: Call) -> ModelOutput:
        length, read = tokens_of(call).shape[1], False
        given = [call.pop(name) for name in ("start_positions", "end_positions") if name in call]
        targets = [positions.reshape(-1).clamp(0, length) for positions in given] if len(given) == 2 else []
        if targets and call["skip_padding"]:
            read = (torch.stack(targets)[..., None] == torch.arange(length, device=given[0].device)).any(0)  # type: ignore[assignment]
        encoded = encode_padded(self.base_model, call, read)
        start, end = (side.contiguous() for side in _per_token(bert.span_logits, self, encoded, lowest=True).unbind(-1))
        losses = [F.cross_entropy(*pair, ignore_index=length) for pair in zip((start, end), targets, strict=False)]
        return outputs.QuestionAnsweringModelOutput(
            loss=(losses[0] + losses[1]) / 2 if losses else None,
            start_logits=start,
            end_logits=end,
            hidden_states=encoded.hidden_states,
        )


class MaskedLMHead(DropIn):
    output_logits = False
    """Whether training with labels computes every token's logits with the loss, and not only when they are read."""

    def fused_forward(self, call: Call) -> ModelOutput:
        inputs, draws = dict(call), Draws(tokens_of(call).device)
        encoded, loss, logits = self.predict(call, _token_labels(call))
        fields = {"loss": loss, "logits": logits, "hidden_states": encoded.hidden_states}
        return with_late_logits(outputs.MaskedLMOutput, fields, "logits", self, inputs, draws)

    def predict(self, call: Call, labels: Tensor | None, first: bool = False) -> tuple[Encoded, Any, Any]:
        """The encoder's output, the masked-LM loss, and the logits unless the loss is all that is wanted."""
        called = support.masked_lm_calls(self)
        loss_only = not call.pop("output_logits", self.output_logits) and self.training and labels is not None
        encoded = encode_padded(self.base_model, call, labels is not None and labels != IGNORED, first, loss_only)
        read = encoded.read
        if labels is None or not loss_only:
            shown = encoded.shown | read
            logits = shown.pad(bert.masked_lm_logits(self, encoded.at(shown)))
            return encoded, None if labels is None else _mean_loss(read.pack(logits), read.pack(labels)), logits
        if not len(read):
            # A loss of 0 could not show that the weights have changed before the logits are read.
            return self.predict(call | {"output_logits": True}, labels, first)
        rows, targets = encoded.at(read), read.pack(labels)
        if resolve(self, family_of(self).masked_lm[-1]) in called:
            return encoded, _mean_loss(bert.masked_lm_logits(self, rows), targets), None
        return encoded, bert.masked_lm_loss_sum(self, rows, targets) / max(len(read), 1), None


class PreTrainingHeads(MaskedLMHead):
    def fused_forward(self, call: Call) -> ModelOutput:
        inputs, draws = dict(call), Draws(tokens_of(call).device)
        labels, order = _token_labels(call), call.pop("next_sentence_label", None)
        encoded, loss, logits = self.predict(call, None if order is None else labels, first=True)
        order_logits = bert.next_sentence_logits(self, encoded.first_rows())
        fields = {
            "loss": None if loss is None else loss + F.cross_entropy(order_logits, order.reshape(-1)),
            "prediction_logits": logits,
            "seq_relationship_logits": order_logits,
            "hidden_states": encoded.hidden_states,
        }
        stock_module = sys.modules[self.stock_forward.__module__]
        output_class = getattr(stock_module, f"{family_of(self).name}ForPreTrainingOutput")
        return with_late_logits(output_class, fields, "prediction_logits", self, inputs, draws)


class Discriminator(DropIn):
    """Says of each token whether it was replaced. transformers' own loss leaves padding out."""

    def fused_forward(self, call: Call) -> ModelOutput:
        output = self.stock_forward(**call, return_dict=True)
        if call["skip_padding"] and getattr(mask := call.get("attention_mask"), "ndim", 0) == 2:
            output["logits"] = output["logits"].masked_fill(mask == 0, 0.0)
        return output


def forwards_of(family: Family) -> dict[str, type[DropIn]]:
    """By what follows the family's name in that of a class. A family need not have every class."""
    return {
        "Model": Base,
        "ForPreTraining": PreTrainingHeads if family.next_sentence else Discriminator,
        "ForMaskedLM": MaskedLMHead,
        "ForNextSentencePrediction": SequenceHead,
        "ForSequenceClassification": SequenceHead,
        "ForMultipleChoice": SequenceHead,
        "ForTokenClassification": TokenHead,
        "ForQuestionAnswering": SpanHead,
    }
