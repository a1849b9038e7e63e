"""Times one library in a process of its own, since PyPI's torchiva has this package's name.

Reads jobs as JSON, and prints the best time and the rise in peak memory for each of the library's methods.
"""

import json
import resource
import sys
import time
from functools import partial

import numpy as np
import torch


def methods(library: str, task: str, x: torch.Tensor, n_iter: int) -> dict:
    """Callables that map nothing to (source, freq, frame), each given the layout that it wants."""
    blind, array = task == "AuxIVA", x.detach().cpu().numpy()
    if library == "ours":
        from torchiva import AuxIVA, AuxIVE

        return {"ours": partial(AuxIVE(n_iter) if task == "AuxIVE" else AuxIVA(n_iter), x)}
    if library == "PyPI torchiva":
        import torchiva as peer

        options = {
            "AuxIVA": {"ISS": peer.T_ISS(n_iter), "IP": peer.AuxIVA_IP(n_iter)},
            "AuxIVE": {"FIVE": peer.FIVE(n_iter), "OverIVA": peer.AuxIVA_IP(n_iter, n_src=1)},
            "backward": {"ISS with DMC": peer.T_ISS(n_iter, use_dmc=True)},
        }
        return {name: partial(module, x) for name, module in options[task].items()}
    if task == "backward" or not x.is_cpu:
        return {}
    if library == "pyroomacoustics":
        from pyroomacoustics.bss import auxiva

        frames = np.ascontiguousarray(array.T)
        return {"IP" if blind else "OverIVA": lambda: auxiva(frames, n_src=None if blind else 1, n_iter=n_iter).T}
    from ssspy.bss.iva import AuxLaplaceIVA

    return {"ISS": lambda: AuxLaplaceIVA("ISS", record_loss=False)(array, n_iter=n_iter)} if blind else {}


def measure(library: str, job: dict, device: str) -> dict:
    backward = job["task"] == "backward"
    x, results = torch.load(job["input"]).to(device).requires_grad_(backward), {}

    def once(method) -> tuple[float, torch.Tensor]:
        start = time.perf_counter()
        with torch.set_grad_enabled(backward):
            y = torch.as_tensor(method())
            if backward:
                y.abs().sum().backward()
        y = y.detach().cpu()
        return time.perf_counter() - start, y

    for method in methods(library, job["task"], x[:, :9, :40].detach().requires_grad_(backward), 1).values():
        once(method)  # loads code, so that neither time nor memory counts it
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for name, method in methods(library, job["task"], x, job["n_iter"]).items():
        seconds, y = once(method)
        megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        times = [seconds, *(once(method)[0] for _ in range(min(20, round(1 / seconds))))]
        torch.save(y, output := f"{job['input']}.{job['task']}.{library}.{name}")
        results[name] = {"seconds": min(times), "megabytes": megabytes, "output": output}
    return results


if __name__ == "__main__":
    print(json.dumps([measure(sys.argv[1], job, sys.argv[2]) for job in json.load(sys.stdin)]))
