"""Lightning, Accelerate and DataLoader workers, on two real ranks."""

import importlib.util
import itertools

import pytest

import input_pipeline as ip
from tests.delivery import jobs
from tests.stores import config_for, write_store

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

FRAMES = [10 + i * 7 % 40 for i in range(45)]


def needs(module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    store = write_store(tmp_path_factory.mktemp("trainers"), FRAMES)
    return config_for(store, batch__frame_budget=400, batch__max_shapes=3)


def numbers(batch):
    return batch["mel"][batch["valid"], 0, 0].int().tolist()


def planned(config, start, stop):
    pipeline = ip.build(config)
    steps = range(start, stop)
    return [[int(row["id"][1:]) for row in pipeline.records(step) if row] for step in steps]


def joined(ranks, part):
    return [first + second for first, second in zip(*(r[part] for r in ranks), strict=True)]


def with_lightning(rank, count, port, config, folder):
    jobs.describe_torch_job(rank, count, port)
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.trained, self.validated = torch.nn.Parameter(torch.ones(())), [], []

        def training_step(self, batch):
            self.trained.append(numbers(batch) if isinstance(batch, dict) else batch.tolist())
            return self.weight**2

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                self.validated += numbers(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(*loaders, checkpoint=None, callbacks=(), **options):
        model = Model()
        lightning.Trainer(
            accelerator="cpu",
            devices=count,
            strategy="ddp",
            plugins=[LightningEnvironment()],
            max_epochs=2,
            logger=False,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        ).fit(model, *loaders, ckpt_path=checkpoint)
        return model

    pipeline, validation = ip.build(config), ip.build(ip.for_evaluation(config, "train"))
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    whole = fit(pipeline.to_torch(), validation.to_torch(), callbacks=[saver])
    sampler = ip.BatchSampler(FRAMES, size=8)
    sampled = DataLoader(range(len(FRAMES)), batch_sampler=sampler)
    return {
        "trained": whole.trained,
        "validated": whole.validated,
        "resumed": fit(pipeline.to_torch(), checkpoint=folder / "step=2.ckpt").trained,
        "wrapped": fit(DataLoader(pipeline.to_torch(), batch_size=None)).trained,
        "sampled": fit(sampled, use_distributed_sampler=False, limit_train_batches=2).trained,
    }


def test_lightning_sees_each_row_once_and_resumes_mid_epoch(config, tmp_path):
    needs("lightning")
    ranks = jobs.run(with_lightning, 2, config, tmp_path)
    expected = planned(config, 0, 2 * ip.build(config).steps_per_epoch)
    assert joined(ranks, "trained") == joined(ranks, "wrapped") == expected
    assert joined(ranks, "resumed") == expected[2:]
    validated = ranks[0]["validated"] + ranks[1]["validated"]
    assert sorted(validated) == sorted([*range(len(FRAMES))] * 2)
    sampler = ip.BatchSampler(FRAMES, size=8)
    assert joined(ranks, "sampled") == list(sampler)[:2] + list(sampler)[:2]


def with_accelerate(rank, count, port, config, folder):
    jobs.describe_torch_job(rank, count, port)
    import accelerate

    accelerator, pipeline = accelerate.Accelerator(cpu=True), ip.build(config)
    _, batches = accelerator.prepare(torch.nn.Linear(1, 1), pipeline.to_torch())
    accelerator.register_for_checkpointing(batches)
    seen = {"head": [numbers(batch) for batch in itertools.islice(batches, 2)]}
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    seen["tail"] = [numbers(batch) for batch in batches]
    accelerator.load_state(folder)
    seen["resumed"] = [numbers(batch) for batch in batches]

    accelerator.dataloader_config.even_batches = False
    wrapped = DataLoader(pipeline.to_torch(), batch_size=None)
    for loader in (wrapped, DataLoader(FRAMES, batch_sampler=ip.BatchSampler(FRAMES, size=8))):
        with pytest.raises(ip.ConfigError, match=r"prepare\(\) would shard them again"):
            next(iter(accelerator.prepare(loader)))
    return seen


def test_accelerate_shards_once_and_resumes(config, tmp_path):
    needs("accelerate")
    ranks = jobs.run(with_accelerate, 2, config, tmp_path)
    expected = planned(config, 0, ip.build(config).steps_per_epoch)
    assert joined(ranks, "head") == expected[:2]
    assert joined(ranks, "tail") == joined(ranks, "resumed") == expected[2:]


def with_plain_torch(rank, count, port, config):
    jobs.describe_torch_job(rank, count, port)
    batches = ip.build(config).to_torch()
    with pytest.raises(ip.ConfigError, match=r"loader\.processes"):
        next(
            iter(
                DataLoader(batches, batch_size=None, num_workers=1, multiprocessing_context="fork")
            )
        )

    torch.distributed.init_process_group("gloo")
    if rank == 0:
        batches.stats()  # What one rank does alone must not put the ranks out of step.
    seen = {"rows": [numbers(batch) for batch in DataLoader(batches, batch_size=None)]}
    config.seed = rank
    with pytest.raises(ip.StateError, match="Hosts 0 and 1 disagree on their settings"):
        next(iter(ip.build(config).to_torch()))
    return seen


def test_a_plain_data_loader_shards_once_and_refuses_workers_and_ranks_that_differ(config):
    ranks = jobs.run(with_plain_torch, 2, config)
    assert joined(ranks, "rows") == planned(config, 0, ip.build(config).steps_per_epoch)
