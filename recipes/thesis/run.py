"""Chapter 5 of the thesis: tables 5.1 to 5.5, and figures 5.2 to 5.4, 5.6 and 5.7."""

import torch

from recipes.common import RATE, keep, machine, panels, report, speech_parser, table
from recipes.thesis.experiment import SECONDS, Experiment, Score
from torchiva.extraction.informed import BETA

PER_ETA = 0.15  # our step size for each unit of the thesis' learning rate, so that its 10 is our default
COLUMNS = ["Configuration 1", "Published", "Configuration 2", "Published"]
PUBLISHED_RATES = {
    0.5: ("7.37 / 0.17, 35 passes", "8.71 / 0.16, 18"),
    1: ("7.31 / 0.17, 22", "8.69 / 0.16, 10"),
    2: ("7.28 / 0.17, 12", "8.56 / 0.17, 8"),
    5: ("7.24 / 0.18, 4", "8.51 / 0.17, 2"),
    8: ("7.07 / 0.18, 3", "8.28 / 0.17, 2"),
    10: ("6.84 / 0.17, 1", "8.19 / 0.17, 1"),
    15: ("6.57 / 0.19, 1", "8.12 / 0.19, 1"),
    20: ("5.94 / 0.19, 1", "7.38 / 0.19, 1"),
    30: ("5.67 / 0.20, 1", "5.29 / 0.26, 1"),
}


def row(name: str, score: Score, first: str = "", second: str = "") -> list[str]:
    return [name, score.cell(0), first, score.cell(1), second]


def pilots_table(experiment: Experiment, informed: Score) -> str:
    rows = [
        ("SIVA, noiseless oracle", experiment.siva(experiment.noiseless_pilot()), "7.29 / 0.17", "8.76 / 0.19"),
        (
            "SIVA, noisy oracle, where the target dominates",
            experiment.siva(experiment.noisy_pilot()),
            "6.97 / 0.19",
            "8.42 / 0.17",
        ),
        ("SIVA, noisy oracle, above -40 dB as printed", experiment.siva(experiment.noisy_pilot(dominant=False))),
        ("SIVA, CNN trained on noise", informed, "6.75 / 0.17", "8.15 / 0.17"),
        ("SIVA, CNN fine-tuned", experiment.siva(experiment.cnn_pilot("informed"))),
        (f"The same with beta {BETA}: `InformedIVA`", experiment.siva(experiment.cnn_pilot("informed"), beta=BETA)),
        ("IVA", experiment.iva(), "1.92 / 0.31", "2.15 / 0.33"),
        ("`Extractor` (not causal)", experiment.extractor()),
    ]
    cells = [[*row(*line), f"{line[1].first.sum()} of {line[1].first.numel()}"] for line in rows]
    cells[-1][-1] = "one output"
    return table(["Method", *COLUMNS, "Target first"], cells)


def variants_table(experiment: Experiment, variants: dict[str, tuple[dict, str]]) -> str:
    """Each variant's published figures are given as "several passes; one pass" for both configurations."""
    rows = []
    for name, (settings, published) in variants.items():
        pilot, figures = experiment.cnn_pilot(**settings), published.split("; ")
        rows.append(row(f"{name}, 3 passes", experiment.siva(pilot, 3, step_size=8 * PER_ETA), *figures[:2]))
        rows.append(row(f"{name}, 1 pass", experiment.siva(pilot, beta=0.5), *figures[2:]))
    return table(["Pilot", *COLUMNS], rows)


def rates_table(experiment: Experiment, pilot: torch.Tensor) -> str:
    rows = []
    for eta, published in PUBLISHED_RATES.items():
        score = experiment.siva(pilot, passes := 3 if eta < 10 else 1, step_size=eta * PER_ETA)
        rows.append([*row(f"{eta}, {passes}", score, *published), f"{score.seconds:.2f}"])
    return table(["Learning rate, passes", *COLUMNS, "Processor seconds a clip, batched"], rows)


def sweep(name: str, label: str, curves: dict[str, dict[float, Score]]) -> str:
    figure, ((gains, distortions),) = panels(1, 2)
    for curve, scores in curves.items():
        for configuration in (0, 1):
            for axes, measure in ((gains, "gain"), (distortions, "distortion")):
                means = [getattr(score, measure)[configuration].mean() for score in scores.values()]
                axes.plot(list(scores), means, marker="o", label=f"configuration {configuration + 1}{curve}")
    gains.set(xlabel=label, ylabel="SIR gain (dB)")
    distortions.set(xlabel=label, ylabel="Distortion index")
    distortions.legend(fontsize="small")
    return keep(__file__, figure, name, f"SIR gain and distortion against {label}")


def spectrograms(experiment: Experiment, source: int, civa: Score, informed: Score) -> str:
    figure, axes = panels(2, 2, sharex=True, sharey=True)
    shown = {
        "Mixture": experiment.x[1, 0, 0, 0],
        f"Source {source + 1} alone": experiment.clean[1, 0, source],
        "CIVA": civa.speech[1, source],
        "Informed IVA": informed.speech[1, source],
    }
    for panel, (title, x) in zip(axes.flat, shown.items(), strict=True):
        decibels, extent = 20 * (x.abs() / shown["Mixture"].abs().max() + 1e-9).log10(), (0, SECONDS, 0, RATE / 2000)
        panel.imshow(decibels, origin="lower", aspect="auto", extent=extent, vmin=-65, vmax=0, cmap="Greys")
        panel.set(title=title, xlabel="Time (s)", ylabel="kHz")
    return keep(__file__, figure, f"figure-5.{6 + source}.jpg", f"Source {source + 1} in configuration 2")


if __name__ == "__main__":
    parser = speech_parser(__doc__)
    parser.add_argument("--pairs", type=int, default=8)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    experiment = Experiment(args.speech, args.pairs)
    pilot = experiment.cnn_pilot()
    informed, civa = experiment.siva(pilot), experiment.civa()
    activations = {
        "Soft": ({"hard": False}, "6.64 / 0.17; 8.15 / 0.17; 5.71 / 0.19; 7.90 / 0.17"),
        "Hard": ({}, "6.65 / 0.17; 8.19 / 0.17; 5.73 / 0.19; 7.91 / 0.17"),
    }
    magnitudes = {
        "One microphone": ({"all_microphones": False}, "6.43 / 0.17; 8.10 / 0.17; 5.53 / 0.19; 7.93 / 0.17"),
        "All microphones": ({}, "6.62 / 0.17; 8.18 / 0.17; 5.71 / 0.19; 7.99 / 0.16"),
    }
    published = {"CIVA": ("5.92 / 0.37", "7.91 / 0.32", "4.57 / 0.38", "11.25 / 0.18")}
    published["Informed IVA"] = "6.99 / 0.17", "9.85 / 0.33", "4.46 / 0.02", "8.23 / 0.17"
    by_source = [
        [
            f"{name}, source {s + 1}",
            score.cell(0, s),
            published[name][2 * s],
            score.cell(1, s),
            published[name][2 * s + 1],
        ]
        for name, score in (("CIVA", civa), ("Informed IVA", informed))
        for s in (0, 1)
    ]
    betas = {
        f", rate {eta}": {
            beta: experiment.siva(pilot, beta=beta, step_size=eta * PER_ETA) for beta in (0, 0.3, 0.6, 0.9, 1)
        }
        for eta in (2, 10)
    }
    report(
        __file__,
        "# The thesis' experiments: results",
        f"Cells are SIR gain in dB / distortion index, as means over {args.pairs} speaker pairs and both targets. "
        f"Times are from {machine()}. See [the method and the differences](README.md).",
        "## Table 5.1: pilots",
        pilots_table(experiment, informed),
        "## Table 5.2: soft and hard activation",
        variants_table(experiment, activations),
        "## Table 5.3: one microphone or all",
        variants_table(experiment, magnitudes),
        "## Table 5.4: learning rate",
        rates_table(experiment, pilot),
        "## Table 5.5: CIVA and Informed IVA",
        table(["Method", *COLUMNS], [*by_source, row("CIVA, both", civa, "5.25 / 0.38", "9.58 / 0.25")]),
        "## Figures 5.2 and 5.3: gamma",
        sweep("figure-5.2.png", "gamma", {"": {g: experiment.siva(pilot, gamma=g) for g in (0, 0.2, 0.5, 1)}}),
        sweep("figure-5.3.png", "gamma", {"": {g: experiment.siva(pilot, gamma=g) for g in (2, 5, 10, 20)}}),
        "## Figure 5.4: beta",
        sweep("figure-5.4.png", "beta", betas),
        "## Figures 5.6 and 5.7: spectrograms",
        *(spectrograms(experiment, source, civa, informed) for source in (0, 1)),
    )
