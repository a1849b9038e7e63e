"""The online loop."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from torchiva.bss.block import Block, Inputs
from torchiva.bss.rule import Rule, Separation, offset_bins
from torchiva.bss.scaling import mixing_vectors, restore_scale
from torchiva.bss.state import OnlineState
from torchiva.channels.judge import channel_power, dead_channels, judge
from torchiva.core.checks import Lengths
from torchiva.core.precision import full_precision
from torchiva.primitives import correlation, from_planes, matmul

SILENCE = 1e-10  # of the loudest block's power so far; the state holds still below it
LOADING = 1e-4
SEGMENT = 64  # blocks whose bookkeeping is done together


class Online(nn.Module):
    """Run any rule through time: one update for each block, with forgetting (thesis 3.19 to 3.26; Janský et al.).

    Each frame is filtered with what the blocks before its own have taught, so there is no delay, and any chunking
    gives the same output. The rule's `n_iter` is not used.

    Args:
        forget: The share of each running average that a block keeps (alpha in Janský et al.; beta in thesis 3.26).
        block: Frames in each update.

    >>> from torchiva import AuxIVE
    >>> online, x = Online(AuxIVE()), torch.randn(4, 65, 30, dtype=torch.complex64)
    >>> first, state = online(x[..., :10])
    >>> rest, state = online(x[..., 10:], state=state)
    >>> torch.allclose(torch.cat([first, rest], -1), online(x)[0], atol=1e-3)
    True
    """

    def __init__(self, rule: Rule, forget: float = 0.98, block: int = 1) -> None:
        super().__init__()
        if not isinstance(rule, Rule):
            raise TypeError(f"expected a rule such as AuxIVE(), but got {rule!r}")
        if not 0 <= forget < 1 or block < 1:
            raise ValueError(f"expected 0 <= forget < 1 and block >= 1, but got {forget} and {block}")
        self.rule, self.forget, self.block = rule, forget, block

    def forward(
        self,
        x: Tensor,
        pilot: Tensor | None = None,
        state: OnlineState | None = None,
        lengths: Lengths = None,
        steering: Tensor | None = None,
    ) -> tuple[Tensor, OnlineState]:
        """The next frames (..., channel, freq, frame) to (..., source, freq, frame), and the state after them."""
        (sources,), state = self._run(x, self.rule.read(x, pilot, steering, lengths), state, keep=1)
        return sources, state

    def analyze(
        self,
        x: Tensor,
        pilot: Tensor | None = None,
        state: OnlineState | None = None,
        lengths: Lengths = None,
        steering: Tensor | None = None,
    ) -> tuple[Separation, OnlineState]:
        """As calling the module, with `filters` and `reference` too. Both have a last axis of frames."""
        parts, state = self._run(x, self.rule.read(x, pilot, steering, lengths), state, keep=3)
        return Separation(*parts), state

    def _run(self, x: Tensor, inputs: Inputs, state: OnlineState | None, keep: int) -> tuple[list[Tensor], OnlineState]:
        """The first `keep` parts of the `Separation`, and the state."""
        frames = (inputs.planes,) if inputs.pilot is None else (inputs.planes, inputs.pilot)
        fresh = OnlineState.fresh(frames, self.rule.source_count(x.shape[-3]), self.rule.reference)
        state = state or fresh
        if state.describe() != fresh.describe() or state.waiting[0].shape[-1] >= self.block:
            raise ValueError(f"the state is from another stream: expected {fresh.describe()}, got {state.describe()}")
        results = []
        with full_precision(x):
            for segment in zip(*(part.split(SEGMENT * self.block, -1) for part in frames), strict=True):
                result, state = self._segment(segment, inputs.steering, state)
                results.append(result[:keep])
        joined = [torch.cat(parts, -1) for parts in zip(*results, strict=True)]
        return [part.reshape(x.shape[:-3] + part.shape[1:]) for part in joined], state

    def _segment(
        self, frames: tuple[Tensor, ...], steering: Tensor | None, state: OnlineState
    ) -> tuple[Separation, OnlineState]:
        waited, count = state.waiting[0].shape[-1], frames[0].shape[-1]
        joined = [torch.cat(pair, -1) for pair in zip(state.waiting, frames, strict=True)]
        whole = (waited + count) // self.block * self.block
        restored, reference = state.restored[None], state.reference[None]
        if whole:
            blocks = [torch.stack(part[..., :whole].split(self.block, -1)) for part in joined]
            restored, reference, state = self._learn(blocks, steering, state)
        block_of_frame = torch.arange(waited, waited + count, device=reference.device) // self.block
        filters = restored.index_select(0, block_of_frame)
        columns = from_planes(frames[0]).permute(3, 0, 2, 1)[..., None]  # (frame, batch, freq, mic, 1)
        sources = matmul(filters, columns)[..., 0].permute(1, 3, 2, 0)
        waiting = tuple(part[..., whole:].clone() for part in joined)
        return Separation(sources, filters.movedim(0, -1), reference[block_of_frame].T), state._replace(waiting=waiting)

    def _learn(
        self, blocks: list[Tensor], steering: Tensor | None, state: OnlineState
    ) -> tuple[Tensor, Tensor, OnlineState]:
        """Advance over whole blocks (block, batch, ...). Returns the filters and references before and after each.

        All that does not depend on the filters is done for every block at once, outside the loop.
        """
        count, batch, _, rows, _ = blocks[0].shape
        items = torch.arange(batch, device=state.peak.device)
        level = blocks[0].square().mean((2, 3, 4))
        peak = torch.cat([state.peak[None], level]).cummax(0).values[1:]
        audible = level > SILENCE * peak + 1e-30
        heard = state.heard + audible.cumsum(0)
        scale = 2 * peak.where(heard > 0, 1)[..., None, None, None]
        planes = (blocks[0] * scale.rsqrt()).contiguous()
        gram, usable, reference = self._judge_channels(planes.detach(), state.gram)
        planes = planes * usable.repeat(1, 1, 2)[:, :, None, :, None]
        pilots = (blocks[1] / scale).unbind() if len(blocks) > 1 else [None] * count
        steerings = [None] * count if steering is None else (steering * usable[:, :, None]).unbind()

        # Averages are unbiased from the first block, and heavily loaded until they can have full rank.
        age, moves = heard.clamp_min(1).to(planes.dtype)[..., None, None, None], audible[..., None, None, None]
        rates = (1 - self.forget) / (1 - self.forget**age) * moves
        loadings = LOADING + (-2 * self.block / rows * age[..., 0]).exp()

        start = self.rule.initial_filters(usable[audible.int().argmax(0), items], steering).to(state.filters.dtype)
        filters, memory = state.filters.where(state.heard[:, None, None, None] > 0, start), state.memory
        share, history, mixtures = planes.new_full((batch, 1, 1, self.block), 1 / self.block), [], []
        for frames, pilot, aim, loading, rate, move in zip(
            planes, pilots, steerings, loadings, rates, moves, strict=True
        ):
            block = Block(frames, share, pilot, aim, loading, dict(memory), rate)
            filters, memory = self.rule.advance(filters, block).where(move, filters), block.memory
            history.append(filters)
            if filters.shape[-2] < filters.shape[-1]:
                mixtures.append(block.mixture())

        learned = torch.cat(history)
        mixing = mixing_vectors(learned, lambda: torch.cat(mixtures))
        restored = restore_scale(learned, mixing, reference).where(usable.flatten(0, 1)[:, None, None], 0)

        # A silent block keeps the filters of the last audible one. Row 0 is what the state brought.
        numbers = torch.arange(1, count + 1, device=items.device)[:, None]
        last = nn.functional.pad((audible * numbers).cummax(0).values, (0, 0, 1, 0))
        restored = torch.cat([state.restored, restored]).unflatten(0, (count + 1, batch))[last, items]
        reference = torch.cat([state.reference, reference]).view(count + 1, batch)[last, items]
        after = OnlineState(filters, restored[-1].clone(), reference[-1], memory, peak[-1], heard[-1], gram, ())
        return restored, reference, after

    def _judge_channels(self, planes: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The new `gram`, the usable channels (block, batch, mic), and the references (block * batch,)."""
        cells = planes[:, :, offset_bins(planes.shape[2]) :].transpose(2, 3).flatten(3)
        latest = correlation(cells, cells)
        totals, dead_now = earlier + latest.cumsum(0), dead_channels(channel_power(latest))
        return totals[-1], judge(totals).usable, judge(totals, self.rule.reference, dead_now).reference.flatten()
