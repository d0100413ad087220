"""`build` and the `Pipeline` that it returns. The stages themselves are in assembly.py."""

import copy
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import grain

from input_pipeline.assembly import Assembly
from input_pipeline.batching.operation import Prefetched
from input_pipeline.config.common import Config
from input_pipeline.delivery.devices import Placement
from input_pipeline.delivery.feed import Feed
from input_pipeline.delivery.iterator import BatchIterator, checked_step
from input_pipeline.errors import import_extra
from input_pipeline.plan.shapes import Shard
from input_pipeline.records import Batch

if TYPE_CHECKING:
    from input_pipeline.delivery.torch_batches import TorchBatches


def build(
    config: Config, *, record_transforms: Sequence[Any] = (), batch_transforms: Sequence[Any] = ()
) -> "Pipeline":
    """Checks a config, indexes its sources and plans its batches.

    Args:
        config: Copied, so later changes to it have no effect.
        record_transforms: Functions, or Grain `Map`s or `RandomMap`s, for each decoded and
            tokenized record. They may add keys, but may not lengthen the record.
        batch_transforms: The same, for this host's rows of each finished batch.
    """
    return Pipeline(Assembly(config, record_transforms, batch_transforms))


class Pipeline:
    """Batches as a pure function of the step. Thread-safe; get one from `build`."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly, self._plan = assembly, assembly.plan

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in every epoch."""
        return self._plan.steps_per_epoch

    @property
    def info(self) -> dict[str, Any]:
        """What a model needs to know: vocabulary size, id tables and feature sizes."""
        return copy.deepcopy(self._assembly.recipe.info)

    def records(self, step: int) -> list[dict[str, Any] | None]:
        """Describes each row of a global batch as planned (None for filler). Reads no data."""
        rows = self._plan.rows(checked_step(step))
        pairs = zip(rows.numbers.tolist(), rows.valid, strict=True)
        return [self._assembly.records.describe(n) if valid else None for n, valid in pairs]

    def specs(self, sharding: Any = None) -> list[Batch]:
        """Returns a tree of `jax.ShapeDtypeStruct` for each shape that `to_jax(sharding)` gives.

        With fields of your own, this loads one batch of each shape.
        """
        placement, assembly = Placement(sharding), self._assembly
        if assembly.has_own_fields:
            dataset = assembly.dataset(placement.shard)
            batches = map(dataset.__getitem__, self._plan.step_of_each_shape())
        else:
            batches = map(assembly.empty_batch, self._plan.shapes)
        specs = []
        for shape, batch in zip(self._plan.shapes, batches, strict=True):
            spec = placement.spec(batch, len(placement.shard.rows(shape.rows)))
            if spec not in specs:
                specs.append(spec)
        return specs

    def dataset(self, shard_index: int = 0, shard_count: int = 1) -> grain.MapDataset:
        """Returns a dataset whose element n is this shard's run of rows of step n, as NumPy."""
        dataset = self._assembly.dataset(Shard.of(shard_index, shard_count, self._plan.shapes))
        return Prefetched(dataset, self._assembly.config.loader.threads)

    def to_numpy(
        self, shard_index: int = 0, shard_count: int = 1, *, start_step: int = 0
    ) -> BatchIterator:
        """Returns a prefetching iterator over `dataset(shard_index, shard_count)`."""
        return BatchIterator(self._feed(shard_index, shard_count), start_step)

    def to_jax(self, sharding: Any = None, *, start_step: int = 0) -> BatchIterator:
        """Returns a prefetching iterator of global `jax.Array`s, with strings and lists left out.

        Every host of the sharding must call this: they compare their data and settings here.

        Args:
            sharding: A `NamedSharding` or a device. By default rows are split over all devices.
            start_step: The first step.
        """
        placement = Placement(sharding)
        feed = self._assembly.feed(placement.shard)
        # This comes first: a host that failed alone would leave the others waiting.
        placement.check_hosts(feed.view(checked_step(start_step)))
        placement.shard.check(self._plan.shapes)
        return BatchIterator(feed, start_step, placement.put)

    def to_torch(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        device: Any = None,
        pin_memory: bool | None = None,
        fields: Sequence[str] | None = None,
        trim: bool = False,
        start_step: int = 0,
    ) -> "TorchBatches":
        """Returns a torch `IterableDataset` of this rank's batches, to use as a DataLoader.

        Args:
            rank: With `world_size`, by default `torch.distributed`'s.
            world_size: How many processes share each global batch.
            device: Where to put the tensors, ahead of your loop.
            pin_memory: Whether to page-lock them first, if there is a GPU. By default,
                `config.loader.pin_memory`.
            fields: Gives a tuple of these fields in place of a dict; "a.b" names a nested one.
            trim: Drops filler rows and pads only to the longest row. Shapes then vary. A rank that
                has only filler keeps one row, with `valid` False, so that it still takes its step.
            start_step: The first step.
        """
        import_extra("torch", "torch")
        from input_pipeline.delivery.torch_batches import TorchBatches

        loader = self._assembly.config.loader
        return TorchBatches(
            functools.partial(self._feed, trim=trim),
            self._assembly.signature,
            self.steps_per_epoch,
            rank=rank,
            world_size=world_size,
            device=device,
            pin_memory=loader.pin_memory if pin_memory is None else pin_memory,
            fields=fields,
            start_step=start_step,
        )

    def _feed(self, index: int, count: int, trim: bool = False) -> Feed:
        return self._assembly.feed(Shard.of(index, count, self._plan.shapes), trim)
