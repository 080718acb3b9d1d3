"""The metrics of a class for each pixel or voxel."""

from typing import Any

import numpy as np

from jaxckpt._tree.dtypes import HostArray
from jaxckpt.evaluation._metrics.batches import CountedBatch
from jaxckpt.evaluation._metrics.groups import mean_or_nan
from jaxckpt.evaluation._metrics.scores import class_count, classified
from jaxckpt.evaluation._metrics.tasks import (
    SUMS,
    Records,
    Scale,
    Task,
    TaskInputs,
    count_pairs,
    mean_where,
)


class Segmentation(Task):
    """Its sums are, by class, the correct pixels, and the true plus the predicted pixels."""

    name = "segmentation"

    def __init__(self, inputs: TaskInputs) -> None:
        super().__init__(inputs)
        self._classes = class_count(inputs)
        self.width = 2 * self._classes
        self.reader = inputs.reader.with_room_for(self.width)
        self.metrics = dict.fromkeys(("mean_iou", "mean_dice", "pixel_accuracy"), Scale.SHARE)

    def accumulate(self, batch: CountedBatch) -> Records:
        pixels = classified(batch, self.inputs, self._classes)
        labels, predicted = pixels["label"], pixels["predicted"]
        row, shape = batch.row_of_position, (len(batch.rows), self._classes)
        correct = count_pairs(row, labels, shape, labels == predicted)
        either = count_pairs(row, labels, shape) + count_pairs(row, predicted, shape)
        records = {
            SUMS: np.concatenate([correct, either], axis=1),
            "accuracy": correct.sum(1) / batch.sizes,
        }
        if "loss" in pixels:
            records["loss"] = batch.sum_by_row(pixels["loss"]) / batch.sizes
        return records

    def finish(self, sums: HostArray) -> Records:
        correct, either = np.split(sums, 2, axis=-1)
        by_class = self.details({}, sums)
        is_present = ~np.isnan(by_class["class_iou"])
        return {
            "mean_iou": mean_where(by_class["class_iou"], is_present),
            "mean_dice": mean_where(by_class["class_dice"], is_present),
            "pixel_accuracy": mean_or_nan(2 * correct.sum(-1), either.sum(-1)),
        }

    def details(self, records: Records, sums: HostArray) -> dict[str, Any]:
        correct, either = np.split(sums, 2, axis=-1)
        # A void class can be predicted, which is an error, but it is not a class to score.
        either = np.where(np.arange(self._classes) == self.reader.ignore_label, 0, either)
        return {
            "class_iou": mean_or_nan(correct, either - correct),
            "class_dice": mean_or_nan(2 * correct, either),
        }
