"""The online loop."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchiva.bss.block import Block, Inputs
from torchiva.bss.rule import Rule, Separation, offset_bins
from torchiva.bss.scaling import mixing_vectors, restore_scale
from torchiva.bss.state import OnlineState
from torchiva.channels.judge import channel_power, dead_channels, judge
from torchiva.core.checks import Lengths, may_hold_any
from torchiva.core.precision import full_precision
from torchiva.primitives import covariance, from_planes, matmul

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
        sources = self.rule.source_count(x.shape[-3])
        state = state or OnlineState.fresh(frames, sources, self.rule.reference)
        state.check(frames, sources, self.block)
        results, step = [], SEGMENT * self.block
        segments = zip(*(part.split(step, -1) for part in frames), strict=True) if x.shape[-1] > step else [frames]
        with full_precision(x):
            for segment in segments:
                result, state = self._segment(segment, inputs.steering, state, keep)
                results.append(result)
        joined = [_join(parts, -1) for parts in zip(*results, strict=True)]
        return [part.reshape(x.shape[:-3] + part.shape[1:]) for part in joined], state

    def _segment(
        self, frames: tuple[Tensor, ...], steering: Tensor | None, state: OnlineState, keep: int
    ) -> tuple[list[Tensor], OnlineState]:
        waited, count = state.waiting[0].shape[-1], frames[0].shape[-1]
        joined = [torch.cat(pair, -1) for pair in zip(state.waiting, frames, strict=True)] if waited else frames
        whole = (waited + count) // self.block * self.block
        filters, references = [state.restored[None]], [state.reference[None]]
        waiting = tuple(part[..., whole:].clone() for part in joined) if waited or whole < count else state.waiting
        if whole:
            blocks = [part.unfold(-1, self.block, self.block).movedim(3, 0) for part in joined]
            restored, chosen, state = self._learn(blocks, steering, state)
            if waited + count > self.block:  # some frames come after the first update
                filters, references = [*filters, restored], [*references, chosen]
        applied, reference = (self._each_frame(_join(parts), waited, count) for parts in (filters, references))
        columns = from_planes(frames[0]).permute(3, 0, 2, 1).unsqueeze(-1)  # (frame, batch, freq, mic, 1)
        sources = matmul(applied, columns).squeeze(-1).permute(1, 3, 2, 0)
        parts = [sources] if keep == 1 else [sources, applied.movedim(0, -1).clone(), reference.T.clone()]
        return parts, state._replace(waiting=waiting)

    def _each_frame(self, values: Tensor, waited: int, count: int) -> Tensor:
        """`values` (block, ...) for each of `count` frames, where `waited` frames of the first block came earlier."""
        if count == len(values) == 1:
            return values
        return values.index_select(0, torch.arange(waited, waited + count, device=values.device) // self.block)

    def _learn(
        self, blocks: list[Tensor], steering: Tensor | None, state: OnlineState
    ) -> tuple[Tensor, Tensor, OnlineState]:
        """Advance over whole blocks (block, batch, ...). Returns the filters and references after each.

        All that does not depend on the filters is done for every block at once, outside the loop.
        """
        count, batch, _, rows, _ = blocks[0].shape
        level = blocks[0].square().mean((2, 3, 4))
        peak = level.cummax(0).values.maximum(state.peak)
        audible = level > SILENCE * peak + 1e-30
        heard = state.heard + audible.cumsum(0)
        scale = (peak + peak).where(heard.bool(), 2).view(count, batch, 1, 1, 1)
        planes = (blocks[0] * scale.rsqrt()).contiguous()
        gram, usable, reference = self._judge_channels(planes.detach(), state.gram)
        # Where a CPU sees that every stream is under way, audible and sound, the steps for the rest are left out.
        is_irregular = may_hold_any(~(usable & (audible & state.heard.bool()).unsqueeze(-1)))
        filters, memory = state.filters, state.memory
        if is_irregular:
            planes = planes * usable.repeat(1, 1, 2)[:, :, None, :, None]
            first = usable[audible.int().argmax(0), torch.arange(batch, device=usable.device)]
            start = self.rule.initial_filters(first, steering).to(filters.dtype)
            filters = filters.where(state.heard[:, None, None, None] > 0, start)
        pilots = (blocks[1] / scale).unbind() if len(blocks) > 1 else [None] * count
        steerings = [None] * count if steering is None else (steering * usable[:, :, None]).unbind()

        # Averages are unbiased from the first block, and heavily loaded until they can have full rank.
        age = heard.clamp_min(1).to(planes.dtype)
        rates = ((1 - self.forget) / (1 - self.forget**age) * audible).view(scale.shape)
        loadings = LOADING + (-2 * self.block / rows * age).exp()

        share, history, mixtures = planes.new_full((batch, 1, 1, self.block), 1 / self.block), [], []
        for index, (frames, pilot, aim) in enumerate(zip(planes.unbind(), pilots, steerings, strict=True)):
            block = Block(frames, share, pilot, aim, loadings[index], dict(memory), rates[index])
            moved, memory = self.rule.advance(filters, block), block.memory
            filters = moved.where(audible[index].view(batch, 1, 1, 1), filters) if is_irregular else moved
            history.append(filters)
            if filters.shape[-2] < filters.shape[-1]:
                mixtures.append(block.mixture())

        learned = _join(history)
        restored = restore_scale(learned, mixing_vectors(learned, lambda: _join(mixtures)), reference.flatten())
        restored = restored.view(count, *filters.shape)
        if is_irregular:
            restored = _hold(restored.where(usable[:, :, None, None], 0), state.restored, audible)
            reference = _hold(reference, state.reference, audible)
        after = OnlineState(filters, restored[-1].clone(), reference[-1], memory, peak[-1], heard[-1], gram, ())
        return restored, reference, after

    def _judge_channels(self, planes: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The new `gram`, the usable channels (block, batch, mic), and the references (block, batch)."""
        cells = planes[:, :, offset_bins(planes.shape[2]) :].transpose(2, 3).flatten(3)
        latest = covariance(cells, cells.new_ones(len(cells), 1, 1, cells.shape[3]))[0]
        totals, dead_now = earlier + latest.cumsum(0), dead_channels(channel_power(latest))
        usable, reference, _ = judge(totals, self.rule.reference)
        if may_hold_any(dead_now):
            reference = judge(totals, self.rule.reference, dead_now).reference
        return totals[-1], usable, reference


def _hold(values: Tensor, earlier: Tensor, audible: Tensor) -> Tensor:
    """In `values` (block, batch, ...), a silent block keeps those of the last `audible` one, or the `earlier` ones."""
    numbers, items = (torch.arange(size, device=audible.device) for size in audible.shape)
    last = (audible * (numbers[:, None] + 1)).cummax(0).values
    return torch.cat([earlier[None], values])[last, items]


def _join(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)
