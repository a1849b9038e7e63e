"""Finding a recording's talkers, for `locate` and `separate`."""

from __future__ import annotations

from torch import Tensor

from torchiva.channels.repair import Health
from torchiva.channels.report import ChannelReport
from torchiva.cli.common import Progress, warn
from torchiva.core.spans import Audio
from torchiva.io.clip import Clip
from torchiva.localization.localizer import Localizer
from torchiva.localization.talkers import Talker
from torchiva.localization.tracks import TALKER


def listen(localizer: Localizer, clip: Clip, audio: Audio, count: int | None, least: float = TALKER) -> list[Talker]:
    """The talkers, with a warning for each fault in the channels."""
    report = ChannelReport(clip.channels, clip.sample_rate)
    with Progress(clip, "Listening") as progress:

        def note(recording: Tensor, health: Health, first: int) -> None:
            report.add(recording, health, first)
            progress.reach(first + recording.shape[1])

        talkers = localizer.talkers(audio, count, least, note)
    report.require_direction()
    warn(*report.faults())
    return talkers
