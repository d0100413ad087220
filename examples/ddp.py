"""Trains a speech-duration model with PyTorch DDP, and resumes at any world size.

    torchrun --nproc-per-node=2 examples/ddp.py --checkpoint=/tmp/ddp.pt

Each rank prints one JSON line a step.
"""

import argparse
import json
import os
import sys

import torch
import torch.distributed as dist

import input_pipeline as ip


class Duration(torch.nn.Module):
    """Predicts the log of a clip's frame count as the sum of its tokens' durations."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.log_frames = torch.nn.Parameter(torch.zeros(vocab_size))

    def forward(self, tok: torch.Tensor, tlens: torch.Tensor) -> torch.Tensor:
        is_padding = torch.arange(tok.shape[1], device=tok.device) >= tlens[:, None]
        return self.log_frames[tok].masked_fill(is_padding, -torch.inf).logsumexp(1)


def train(config: ip.SpeechConfig, epochs: int, checkpoint: str, device: torch.device) -> None:
    """Trains until `epochs` are done, saving after each."""
    config.prior.enabled = False
    pipeline = ip.build(config, record_transforms=[lambda r: {**r, "name": r["id"]}])
    model = Duration(pipeline.info["vocab_size"]).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    rank, world_size = dist.get_rank(), dist.get_world_size()

    with pipeline.to_torch(device=device, pin_memory=True, trim=True) as batches:
        parts = {"model": model, "optimizer": optimizer, "data": batches}
        if checkpoint and os.path.exists(checkpoint):
            for name, state in torch.load(checkpoint, map_location=device).items():
                parts[name].load_state_dict(state)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        first = batches.state_dict()["step"] // len(batches)

        for epoch in range(first, epochs):
            for batch in batches:
                errors = parallel(batch["tok"], batch["tlens"]) - batch["mlens"].log()
                own = errors.square()[batch["valid"]].sum()
                # Ranks may hold unequal numbers of real rows, so divide by the global count.
                totals = torch.stack([own.detach(), batch["valid"].sum()])
                dist.all_reduce(totals)
                optimizer.zero_grad()
                (own * world_size / totals[1]).backward()
                optimizer.step()

                line = {"epoch": epoch, "step": batches.state_dict()["step"] - 1, "rank": rank}
                line |= {"loss": (totals[0] / totals[1]).item(), "records": batch["name"]}
                sys.stdout.write(json.dumps(line) + "\n")  # One write, so ranks' lines stay whole.
                sys.stdout.flush()

            if checkpoint and rank == 0:  # The position is the same on every rank.
                torch.save({n: part.state_dict() for n, part in parts.items()}, f"{checkpoint}.new")
                os.replace(f"{checkpoint}.new", checkpoint)


def main() -> None:
    """Joins the process group that torchrun describes, and trains."""
    parser = argparse.ArgumentParser(description="Trains a speech-duration model with DDP.")
    parser.add_argument("--config", default="speech")
    parser.add_argument("--data", help="a mel store or audio corpus, for the config's sources")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", default="", help="a file to save to and resume from")
    arguments = parser.parse_args()
    config = ip.load_config(arguments.config)
    if arguments.data:
        config.sources = {"data": ip.SourceConfig(path=arguments.data)}

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(config, arguments.epochs, arguments.checkpoint, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
