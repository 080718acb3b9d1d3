"""The metrics of a language model, in which every token has the same weight."""

import numpy as np

from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.batches import CountedBatch
from jaxckpt.evaluation._metrics.groups import mean_or_nan
from jaxckpt.evaluation._metrics.scores import class_count, class_ids, classified
from jaxckpt.evaluation._metrics.tasks import Records, Scale, ScoreKind, Task, TaskInputs

# A log-softmax in low precision can come out slightly above 0.
_HIGHEST_LOG_PROB = 1e-3
_MAX_TOKEN_ID = 1 << 31


class Tokens(Task):
    """Its sums are the tokens, their loss, and the correct tokens."""

    name = "tokens"
    width = 3

    def __init__(self, inputs: TaskInputs) -> None:
        super().__init__(inputs)
        self._has_softmax = inputs.kind in (ScoreKind.LOGITS, ScoreKind.PROBABILITIES)
        self._vocabulary = class_count(inputs) if self._has_softmax else _MAX_TOKEN_ID
        scales: dict[str, Scale] = {}
        if inputs.kind is not ScoreKind.CLASS_IDS:
            scales |= {"nll": Scale.POSITIVE, "perplexity": Scale.PERPLEXITY}
        if inputs.kind is not ScoreKind.LOG_PROBS or "predicted" in inputs.reader.columns:
            scales["accuracy"] = Scale.SHARE
        self.metrics = scales | {"tokens": Scale.COUNT}

    def accumulate(self, batch: CountedBatch) -> Records:
        if self.inputs.kind is ScoreKind.LOG_PROBS:
            tokens = self._from_log_probs(batch)
        else:
            tokens = classified(batch, self.inputs, self._vocabulary)
        records = {"tokens": batch.sizes}
        if "loss" in tokens:
            records["loss"] = batch.sum_by_row(tokens["loss"]) / batch.sizes
        if "predicted" in tokens:
            is_correct = tokens["predicted"] == tokens["label"]
            records["accuracy"] = batch.sum_by_row(is_correct) / batch.sizes
        return records

    def _from_log_probs(self, batch: CountedBatch) -> Records:
        batch.refuse("log_probs that are NaN or above 0", ~(batch.scores <= _HIGHEST_LOG_PROB))
        tokens = {"loss": -batch.scores.astype(np.float64)}
        if "predicted" in batch.values:
            tokens["predicted"] = class_ids(batch, "predicted", self._vocabulary)
            tokens["label"] = class_ids(batch, "labels", self._vocabulary)
        return tokens

    def merge(self, records: Records, bucket: HostArray, buckets: int) -> HostArray:
        tokens = records["tokens"]
        correct = np.round(records.get("accuracy", 0) * tokens)
        terms = (tokens, records.get("loss", 0) * tokens, correct)
        return np.stack([np.bincount(bucket, term, buckets) for term in terms], axis=1)

    def finish(self, sums: HostArray) -> Records:
        tokens, loss, correct = np.moveaxis(sums, -1, 0)
        nll = mean_or_nan(loss, tokens)
        with np.errstate(over="ignore"):
            perplexity = np.exp(nll)
        accuracy = mean_or_nan(correct, tokens)
        return {"nll": nll, "perplexity": perplexity, "accuracy": accuracy, "tokens": tokens}
