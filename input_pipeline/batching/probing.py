"""Reads a few records, the same on every host, to learn what a user's code puts in them."""

import grain
import numpy as np

from input_pipeline.batching import bad_records
from input_pipeline.errors import DataError
from input_pipeline.plan.steps import Plan
from input_pipeline.records import Record

_PROBES = 8
_TRIES = 64


def probe(dataset: grain.MapDataset, plan: Plan) -> dict[int, Record]:
    """Returns some good records by number, spread from the shortest bucket to the longest."""
    members = plan.grouping["members"]
    spread = np.linspace(0, len(members) - 1, _TRIES).astype(int).reshape(_PROBES, -1).T.ravel()
    records, failure = {}, None
    for number in dict.fromkeys(members[[-1, *spread]].tolist()):
        try:
            records[number] = dataset[number]
        except bad_records.FAULTS:
            raise
        except Exception as error:  # Training reports it, if the plan gets there.
            failure = error
        if len(records) > _PROBES:
            break
    if not records:
        raise DataError(f"No record could be loaded: {failure!r}") from failure
    return records
