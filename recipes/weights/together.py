"""Train the four mask networks at once on one large card, for a set time, from one supply of scenes.

A step is thousands of small operations, and a stream's is over a hundred thousand, each launched from Python.
Here each shape of batch is captured as a CUDA graph, and each network has a thread and a CUDA stream of its own. The
scenes, losses, optimizer and schedule are those of `torchiva-train`. When the CPUs fall behind, a batch is used again.
This has been rehearsed on a CPU only, without the graphs.
"""

import argparse
import math
import os
import random
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.data import SceneData
from torchiva.training.module import MAX_GRADIENT_NORM, rate_factor
from torchiva.training.recipe import Recipe, read_recipe
from torchiva.training.run import initial_network, training_module
from torchiva.training.scenes import Example
from torchiva.weights import save_network

SPEECH = ["train"] * 3 + ["speechocean762"] * 2 + ["picovoice-commands", "debian-speech"]
NOISE = ["esc10", "esc10", "ambience", "sonic-pi-samples"]
SHARED = "seed=101", "rooms=2880", "precision=bf16-mixed", "batch_size=16", "accumulate=1", "epochs=1"
CLIPS, STREAMS = "seconds=[2,8]", "seconds=[8,8]"
RUNS = {
    "pilot": ("speech", CLIPS, "learning_rate=0.005", "recogniser_weight=2"),
    "pilot-direct": ("speech", CLIPS, "learning_rate=0.005", "recogniser_weight=4", "dereverb=true", "passes=4"),
    "stream": ("stream", STREAMS, "learning_rate=0.006", "recogniser_weight=1"),
    "stream-direct": ("stream", STREAMS, "learning_rate=0.006", "recogniser_weight=4", "dereverb=true"),
}
STREAM_MICROPHONES = (2, 3, 4, 6, 8)  # each count needs a large graph of its own
KEPT = 200  # batches
SECONDS_BETWEEN_REPORTS = 20

capturing = threading.Lock()


class Supply:
    """The newest batches, on the device, and for each reader those that it has not seen."""

    def __init__(self, readers: list[str]) -> None:
        self.kept: deque[Example] = deque(maxlen=KEPT)
        self.unseen = {name: deque(maxlen=KEPT // 4) for name in readers}
        self.made = 0

    def fill(self, loader: DataLoader, device: str, deadline: float) -> None:
        with own_stream(device):
            for batch in loader:
                batch = Example(*(part.to(device) for part in batch._replace(speech=batch.speech[..., :0])))
                for queue in (self.kept, *self.unseen.values()):
                    queue.append(batch)
                self.made += 1
                if time.time() > deadline:
                    return

    def draw(self, reader: str, suits) -> Example | None:
        while self.unseen[reader]:
            if suits(batch := self.unseen[reader].popleft()):
                return batch
        return random.choice([batch for batch in list(self.kept) if suits(batch)] or [None])


def own_stream(device: str):
    return torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None)


class Run:
    """One network's training."""

    def __init__(self, name: str, recipe: Recipe, device: str) -> None:
        self.name, self.recipe, self.device = name, recipe, device
        self.module = training_module(recipe, initial_network(recipe)).to(device)
        self.optimizer = self.module.configure_optimizers()["optimizer"]
        self.graphs, self.losses = {}, []
        self.pool = torch.cuda.graph_pool_handle() if device == "cuda" else None

    def train(self, supply: Supply, start: float, deadline: float) -> None:
        with own_stream(self.device):
            while (progress := (time.time() - start) / (deadline - start)) < 1:
                if (batch := supply.draw(self.name, self.suits)) is None:
                    time.sleep(0.1)
                    continue
                loss = self.replayed(batch) if self.pool else self.differentiate(batch)
                for group in self.optimizer.param_groups:
                    group["lr"] = group["initial_lr"] * rate_factor(len(self.losses), progress)
                if torch.nn.utils.clip_grad_norm_(self.module.parameters(), MAX_GRADIENT_NORM).isfinite():
                    self.losses.append(float(loss))
                    self.optimizer.step()
                else:
                    self.losses.append(math.nan)

    def suits(self, batch: Example) -> bool:
        _, microphones, samples = batch.mixture.shape
        is_long = samples >= self.recipe.seconds[0] * SAMPLE_RATE
        return is_long and (self.recipe.task == "pilot" or microphones in STREAM_MICROPHONES)

    def differentiate(self, batch: Example) -> torch.Tensor:
        self.module.zero_grad(set_to_none=False)
        with torch.autocast(self.device, torch.bfloat16, cache_enabled=False):
            loss, _ = self.module(batch)
        loss.backward()
        return loss.detach()

    def replayed(self, batch: Example) -> torch.Tensor:
        if batch.mixture.shape not in self.graphs:
            with capturing:
                graph, inputs = torch.cuda.CUDAGraph(), Example(*(part.clone() for part in batch))
                self.differentiate(inputs)  # which compiles kernels and plans transforms
                with torch.cuda.graph(graph, self.pool, torch.cuda.current_stream(), "thread_local"):
                    loss = self.differentiate(inputs)
            self.graphs[batch.mixture.shape] = graph, inputs, loss
        graph, inputs, loss = self.graphs[batch.mixture.shape]
        for held, part in zip(inputs, batch, strict=True):
            held.copy_(part)
        graph.replay()
        return loss

    def save(self, folder: Path) -> None:
        recipe = replace(self.recipe, steps_per_epoch=max(1, len(self.losses)))
        save_network(self.module.network, folder / f"{self.name}.safetensors", recipe.kind, recipe.shareable())


def recipe_for(name: str, args: argparse.Namespace) -> Recipe:
    built_in, *settings = RUNS[name]
    folders = [
        f"{source}=[{','.join(str(args.data / source / each) for each in names)}]"
        for source, names in (("speech", SPEECH), ("noise", NOISE))
    ]
    paths = f"init={args.starts / name}.safetensors", f"cache={args.cache}", f"recogniser={args.recogniser}"
    return read_recipe(built_in, [*SHARED, *settings, *folders, *paths, *args.set])


def main(args: argparse.Namespace) -> None:
    start, recipes = time.time(), {name: recipe_for(name, args) for name in RUNS}
    deadline, data = start + 60 * args.minutes, SceneData(recipes["pilot"], initial_network(recipes["pilot"]))
    data.banks[0].build()
    loader = DataLoader(data.training_scenes(), None, sampler=range(10**7), num_workers=args.workers, in_order=False)
    batches, supply = iter(loader), Supply(args.networks)
    runs = [Run(name, recipes[name], args.device) for name in args.networks]
    args.out.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(1 + len(runs)) as threads:
        jobs = [threads.submit(supply.fill, batches, args.device, deadline)]
        jobs += [threads.submit(run.train, supply, start, deadline) for run in runs]
        for job in jobs:
            job.add_done_callback(lambda done: done.result())  # which logs a failure at once
        while wait(jobs, SECONDS_BETWEEN_REPORTS).not_done:
            recent = (f"{run.name} {len(run.losses)} {torch.tensor(run.losses[-100:]).mean():.2f}" for run in runs)
            print(f"{time.time() - start:.0f} s, {supply.made} batches; steps and loss:", *recent, flush=True)
            with capturing:
                for run in runs:
                    run.save(args.out)
    for run in runs:
        run.save(args.out)
    for job in jobs:
        job.result()


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds speech/ and noise/, with the folders that the model card names")
    parser.add_argument("starts", type=Path, help="a folder of the weights to start from")
    parser.add_argument("--minutes", type=float, default=18)
    parser.add_argument("--networks", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--out", type=Path, default=Path("runs/together"))
    parser.add_argument("--cache", default="runs/rooms")
    parser.add_argument("--recogniser", default="openai/whisper-tiny")
    parser.add_argument("--workers", type=int, default=max(1, os.cpu_count() - 2))
    parser.add_argument("--device", default="cuda", help="cpu rehearses the run, without graphs")
    parser.add_argument("--set", nargs="*", default=[], help="other settings of the recipes, as name=value")
    return parser


if __name__ == "__main__":
    main(parser().parse_args())
