"""Times one library in a process of its own, since PyPI's torchiva has this package's name.

Reads jobs as JSON, and prints the best time and the rise in peak memory for each of the library's methods.
"""

import json
import re
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

TAPS, DELAY = 10, 3


def ours(task: str, x: torch.Tensor, n_iter: int) -> dict:
    from torchiva import FIVE, NMF, WPE, AuxIVA, AuxIVE

    modules = {
        "AuxIVE": AuxIVE(n_iter),
        "ISS": AuxIVA(n_iter, update="iss"),
        "IP2": AuxIVA(n_iter, update="ip2"),
        "OverIVA": AuxIVA(n_iter, n_sources=2),
        "FIVE": FIVE(n_iter),
        "ILRMA": AuxIVA(n_iter, source_model=NMF()),
        "WPE": WPE(TAPS, DELAY, n_iter),
    }
    return {"ours": partial(modules.get(task, AuxIVA(n_iter)).to(x.device), x)}


def pypi_torchiva(task: str, x: torch.Tensor, n_iter: int) -> dict:
    import torchiva as peer

    iss, five = {"ISS": peer.T_ISS(n_iter)}, {"FIVE": peer.FIVE(n_iter)}
    modules = {
        "AuxIVA": iss | ({"IP": peer.AuxIVA_IP(n_iter, x.shape[-3])} if x.shape[-3] <= 4 else {}),
        "AuxIVE": five | {"OverIVA": peer.AuxIVA_IP(n_iter, n_src=1)},
        "backward": {"ISS with DMC": peer.T_ISS(n_iter, use_dmc=True)},
        "ISS": iss,
        "IP2": {"IP2": peer.AuxIVA_IP2(n_iter)} if x.shape[-3] == 2 else {},
        "OverIVA": {"IP": peer.AuxIVA_IP(n_iter, n_src=2)},
        "FIVE": five,
        "ILRMA": {
            "ISS": peer.T_ISS(n_iter, model=peer.NMFModel()),
            "IP": peer.AuxIVA_IP(n_iter, x.shape[-3], model=peer.NMFModel()),
        },
        "WPE": {"WPE": peer.WPE(n_iter, DELAY, TAPS)},
    }
    return {name: partial(module, x) for name, module in modules[task].items()}


def pyroomacoustics(task: str, x: torch.Tensor, n_iter: int) -> dict:
    from pyroomacoustics.bss import auxiva, ilrma

    counts = {"AuxIVA": None, "AuxIVE": 1, "OverIVA": 2}
    rule = partial(auxiva, n_src=counts[task]) if task in counts else {"ILRMA": ilrma}.get(task)
    return {"IP": each_clip(partial(rule, n_iter=n_iter), x, (2, 1, 0))} if rule else {}


def ssspy(task: str, x: torch.Tensor, n_iter: int) -> dict:
    from ssspy.bss.ilrma import GaussILRMA
    from ssspy.bss.iva import AuxLaplaceIVA
    from ssspy.utils.select_pair import combination_pair_selector

    iva = partial(AuxLaplaceIVA, pair_selector=combination_pair_selector, record_loss=False)
    update = "IP2" if task == "IP2" else "ISS"
    rule = {"AuxIVA": iva, "ISS": iva, "IP2": iva, "ILRMA": partial(GaussILRMA, 2, record_loss=False)}.get(task)
    return {update: each_clip(lambda clip: rule(update)(clip, n_iter=n_iter), x, (0, 1, 2))} if rule else {}


def nara_wpe(task: str, x: torch.Tensor, n_iter: int) -> dict:
    from nara_wpe.wpe import wpe_v8

    rule = partial(wpe_v8, taps=TAPS, delay=DELAY, iterations=n_iter)
    return {"WPE": each_clip(rule, x, (1, 0, 2))} if task == "WPE" else {}


def each_clip(rule, x: torch.Tensor, axes: tuple[int, ...]):
    """For the NumPy libraries, which take one clip at a time. The copy into their layout is not timed."""
    clips = [np.ascontiguousarray(clip.transpose(axes)) for clip in x.detach().numpy()]
    return lambda: [rule(clip).transpose(axes) for clip in clips]


def peak_megabytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(library: str, job: dict, device: str) -> dict:
    backward, methods = job["task"] == "backward", globals()[library]
    torch.set_num_threads(job["threads"])
    x, results = torch.load(job["input"]).to(device).requires_grad_(backward), {}

    def once(method) -> tuple[float, torch.Tensor]:
        start = time.perf_counter()
        with torch.set_grad_enabled(backward):
            y = method()
            if backward:
                y.abs().sum().backward()
        if x.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start, torch.as_tensor(y[0]).detach().cpu().clone()

    for method in methods(job["task"], x[:1, :, :9, :200].detach().requires_grad_(backward), 1).values():
        once(method)  # loads code, so that neither time nor memory counts it
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_megabytes()
    for name, method in methods(job["task"], x, job["n_iter"]).items():
        seconds, y = once(method)
        megabytes = peak_megabytes() - before
        times = [seconds, *(once(method)[0] for _ in range(min(20, round(job["patience"] / seconds))))]
        if output := job["keep"] and f"{job['input']}.{job['task']}.{library}.{name}":
            torch.save(y, output)
        results[name] = {"seconds": min(times), "megabytes": megabytes, "output": output}
    return results


if __name__ == "__main__":
    np.empty(31 * 2**20, np.uint8)  # as `keep_freed_memory` does for our modules, so that the peers gain from it too
    print(json.dumps([measure(sys.argv[1], job, sys.argv[2]) for job in json.load(sys.stdin)]))
