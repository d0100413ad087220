"""Trains a small text-to-mel aligner with JAX, and resumes on any number of hosts and devices.

    python examples/aligner.py --data=LJSpeech-1.1 --checkpoint_dir=/tmp/aligner

The first process prints one JSON line a step.
"""

import argparse
import json
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1 as ocp

import input_pipeline as ip

WIDTH = 16
IMPOSSIBLE = -1e9  # Finite, so that no gradient is NaN.
OPTIMIZER = optax.adam(0.02)


def initial_state(info: dict) -> dict:
    """Returns the weights and the optimizer's state."""
    tokens_key, frames_key = jax.random.split(jax.random.key(0))
    weights = {
        "tokens": 0.1 * jax.random.normal(tokens_key, (info["vocab_size"], WIDTH)),
        "frames": 0.01 * jax.random.normal(frames_key, (info["num_mel_bins"], WIDTH)),
    }
    return {"weights": weights, "optimizer": OPTIMIZER.init(weights)}


def forward_sum(scores: jax.Array, frames: jax.Array, tokens: jax.Array) -> jax.Array:
    """Returns the log of the summed probability of all monotonic paths through `scores` [T, N]."""

    def advance(paths: jax.Array, frame: jax.Array) -> tuple[jax.Array, jax.Array]:
        paths = frame + jnp.logaddexp(paths, jnp.append(IMPOSSIBLE, paths[:-1]))
        return paths, paths[tokens - 1]

    start = jnp.full_like(scores[0], IMPOSSIBLE).at[0].set(scores[0, 0])
    _, ends = jax.lax.scan(advance, start, scores[1:])
    return jnp.append(start[tokens - 1], ends)[frames - 1]


def loss_of(weights: dict, batch: dict) -> jax.Array:
    """Returns the forward-sum loss per frame, over the rows that are valid and can be aligned."""
    mlens, tlens = batch["mlens"], batch["tlens"]
    keys, queries = weights["tokens"][batch["tok"]], batch["mel"] / 4 @ weights["frames"]
    is_token = jnp.arange(keys.shape[1]) < tlens[:, None, None]
    logits = jnp.where(is_token, jnp.einsum("btw,bnw->btn", queries, keys), IMPOSSIBLE)
    scores = jax.nn.log_softmax(logits) + batch["prior"]
    counts = batch["valid"] & (mlens >= tlens)
    total = jnp.sum(jax.vmap(forward_sum)(scores, mlens, tlens), where=counts)
    return -total / jnp.maximum(jnp.sum(mlens, where=counts), 1)


def update(state: dict, batch: dict) -> tuple[dict, jax.Array]:
    """Takes one step, and returns the new state and the loss."""
    loss, gradients = jax.value_and_grad(loss_of)(state["weights"], batch)
    changes, optimizer = OPTIMIZER.update(gradients, state["optimizer"])
    return {"weights": optax.apply_updates(state["weights"], changes), "optimizer": optimizer}, loss


def train(config: ip.SpeechConfig, steps: int, checkpoint_dir: str, save_every: int) -> None:
    """Trains up to step `steps`, from the latest checkpoint if there is one."""
    mesh = Mesh(jax.devices(), "data")
    by_rows, everywhere = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in [["data"], []])
    pipeline = ip.build(config)

    with pipeline.to_jax(by_rows) as batches, ocp.training.Checkpointer(checkpoint_dir) as saver:
        state = jax.jit(lambda: initial_state(pipeline.info), out_shardings=everywhere)()
        if saver.latest:  # This also moves `batches` to the saved position.
            state = saver.load_checkpointables(None, {"state": state, "data": batches})["state"]
        batches.start_prefetch()

        jitted = jax.jit(update, out_shardings=everywhere)
        compiled = {
            spec["prior"].shape: jitted.lower(state, spec).compile()
            for spec in pipeline.specs(by_rows)
        }

        for step, batch in zip(range(batches.get_state()["step"], steps), batches, strict=False):
            state, loss = compiled[batch["prior"].shape](state, batch)
            if jax.process_index() == 0:
                records = [record["id"] for record in pipeline.records(step) if record]
                line = {"step": step, "loss": float(loss), "records": records}
                print(json.dumps(line), flush=True)
            if (step + 1) % save_every == 0:
                saver.save_checkpointables(step + 1, {"state": state, "data": batches})


def main(argv: Sequence[str] | None = None) -> None:
    """Joins the other hosts, if there are any, and trains."""
    parser = argparse.ArgumentParser(description="Trains a small text-to-mel aligner.")
    parser.add_argument("--config", default="speech")
    parser.add_argument("--data", help="a mel store or audio corpus, for the config's sources")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--checkpoint_dir", required=True, type=os.path.abspath)
    parser.add_argument("--save_every", type=int, default=10)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="process 0, if there are more")
    parser.add_argument("--num_processes", type=int)
    parser.add_argument("--process_id", type=int)
    flags = parser.parse_args(argv)
    if flags.coordinator:
        place = flags.coordinator, flags.num_processes, flags.process_id
        jax.distributed.initialize(*place, cluster_detection_method="deactivate")
    config = ip.load_config(flags.config)
    if flags.data:
        config.sources = {"data": ip.SourceConfig(path=flags.data)}
    train(config, flags.steps, flags.checkpoint_dir, flags.save_every)


if __name__ == "__main__":
    main()
