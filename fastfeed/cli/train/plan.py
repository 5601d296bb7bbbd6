"""Chooses the batch size, accumulation and checkpointing that fit the memory, or names the options that would."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from fastfeed.cli import sharding
from fastfeed.cli.settings import Settings
from fastfeed.cli.train.memory import GB, Machine, ModelSizes, Need, need_of

USABLE = 0.9  # of the free memory; the rest is for the allocator's gaps
ADVISED_RANK = 16
SHORTEST_ADVISED_ROW = 128
LARGEST_BATCH = 4096  # rows, in a plan that is chosen or advised


@dataclass(frozen=True)
class Planner:
    """A plan is a copy of the settings with a batch size, an accumulation, and whether to checkpoint and shard."""

    sizes: ModelSizes
    machine: Machine
    stated: Collection[str]  # the names of the settings that the user or a resumed run has set; a plan keeps them
    is_resumed: bool = False

    def need(self, plan: Settings) -> Need:
        return need_of(self.sizes, plan, self.machine)

    def room(self, plan: Settings) -> int:
        """Returns the bytes that are safely left beside a step."""
        return int(USABLE * self.machine.free) - self.need(plan).peak

    def fits(self, plan: Settings) -> bool:
        return self.need(plan).peak <= self.machine.free

    def cannot_fit(self, plan: Settings) -> bool:
        """Whether even the lower bound is too much. Since the estimate errs high, only such a plan is refused."""
        return self.need(plan).least > self.machine.free

    def choose(self, settings: Settings) -> Settings:
        """Returns the fastest plan that leaves room to spare, or else the smallest, which may not fit."""
        plans = self._plans(settings)
        if settings.shard is None and self._can_shard(settings):
            plans += self._plans(replace(settings, shard=True))
        smallest = min(plans, key=lambda plan: (self.cannot_fit(plan), self.need(plan).peak))
        return next((plan for plan in plans if self.room(plan) >= 0), smallest)

    def _can_shard(self, settings: Settings) -> bool:
        return self.machine.ranks > 1 and not sharding.obstacle(settings, self.sizes.is_quantized)

    def _copies_weights(self, settings: Settings) -> bool:
        """Whether backward needs copies of the weights: autocast's, or experts with their adapters added."""
        if settings.lora:
            return self.sizes.expert_weights > 0
        return settings.weights_dtype(self.machine.precision) != self.machine.precision

    def smaller(self, failed: Settings) -> Settings | None:
        """Returns the plan to try after one has run out of memory, if there is one."""
        too_much = self.need(failed).activations
        return next((plan for plan in self._plans(failed) if self.need(plan).activations < too_much), None)

    def _plans(self, settings: Settings) -> list[Settings]:
        """Lists the plans from the fastest. Smaller batches come before checkpointing, which repeats the forward."""
        if "checkpointing" in self.stated:
            choices = [settings.checkpointing]
        elif settings.shard and self.sizes.can_checkpoint and self._copies_weights(settings):
            choices = [True]  # or else a rank would round the blocks' norms too, or keep the copies of all experts
        else:
            choices = [False, True] if self.sizes.can_checkpoint else [False]
        if "batch_size" in self.stated:
            return [replace(settings, checkpointing=choice) for choice in choices]
        rows = settings.batch_size * settings.accumulate
        batches = [size for size in range(min(settings.batch_size, LARGEST_BATCH), 0, -1) if rows % size == 0]
        if "accumulate" in self.stated:  # a smaller batch then makes a smaller step, so it is the last resort
            return [replace(settings, batch_size=size, checkpointing=choice) for size in batches for choice in choices]
        plans = [
            replace(settings, batch_size=size, accumulate=rows // size, checkpointing=choice)
            for choice in choices
            for size in batches
        ]
        # Each batch of a sharded model gathers all weights again, which costs more than checkpointing does.
        return sorted(plans, key=lambda plan: plan.accumulate) if settings.shard else plans

    def describe(self, plan: Settings) -> str:
        need = self.need(plan)
        tokens = plan.batch_size * plan.accumulate * plan.seq_len * self.machine.ranks
        return (
            f"plan: {flags_of(plan)} --seq-len {plan.seq_len}, which is {tokens:,} tokens a step\n"
            f"memory: a predicted peak of {_in_gb(need.peak)}, of {_in_gb(self.machine.free)} free\n"
            f"  {', '.join(f'{part} {_in_gb(size)}' for part, size in need._asdict().items())}"
        )

    def shortage(self, plan: Settings) -> str:
        """Says how much a plan needs, and which options would make it fit."""
        needs = f"the run needs up to {_in_gb(self.need(plan).peak)} of memory, and {_in_gb(self.machine.free)} is free"
        if cures := list(self._cures(plan)):
            return f"{needs}; to make it fit, pass {', or '.join(cures)}"
        smallest = replace(self, stated=()).choose(plan)
        larger = f"a device with {math.ceil(10 * self.need(smallest).peak / GB) / 10:g} GB free"
        larger += "" if smallest == plan else f" and {flags_of(smallest)}"
        return f"{needs}; use {larger if self.is_resumed else f'a smaller --model, or {larger}'}"

    def _cures(self, plan: Settings) -> Iterator[str]:
        """Yields sets of options that are each enough: shorter rows, and then lighter weights with longer rows."""
        for added, lighter in [("", plan), *self._lighter(plan)]:
            if (flags := self._flags_that_fit(lighter)) is not None:
                yield f"{added} {flags}".strip()
                return
            seq_len = plan.seq_len
            while not self.is_resumed and (seq_len := seq_len // 2) >= SHORTEST_ADVISED_ROW:
                if (flags := self._flags_that_fit(replace(lighter, seq_len=seq_len))) is not None:
                    yield f"{added} --seq-len {seq_len} {flags}".strip()
                    break

    def _flags_that_fit(self, settings: Settings) -> str | None:
        """Returns the flags of a plan that fits: empty if the command finds it unasked, and None if there is none."""
        if self.fits(self.choose(settings)):
            return ""
        plan = replace(self, stated=()).choose(settings)
        return flags_of(plan) if self.fits(plan) else None

    def _lighter(self, settings: Settings) -> Iterator[tuple[str, Settings]]:
        """Yields the options that shrink the weights and the optimizer. A run cannot take up most halfway."""
        flags = ""
        if not settings.shard and self._can_shard(settings):
            yield "--shard", replace(settings, shard=True)
        if settings.fp8:
            flags, settings = "--no-fp8", replace(settings, fp8=False)
            yield flags, settings
        if self.is_resumed:
            return
        if not settings.lora or (settings.lora > ADVISED_RANK and not settings.first_adapters):
            flags = f"{flags} --lora {ADVISED_RANK}".strip()
            settings = replace(settings, lora=ADVISED_RANK, bf16_weights=False)
            yield flags, settings
        if not (settings.four_bit or self.sizes.stored_bits):
            flags += " --4bit --no-shard" if settings.shard else " --4bit"
            yield flags.strip(), replace(settings, four_bit=True, shard=False)

    def advice(self, failed: Settings, in_loading: bool = False) -> str:
        """Says what to change after the device has run out of memory, in a step or while the weights were loaded."""
        if not in_loading and (smaller := replace(self, stated=()).smaller(failed)):
            return f"pass {flags_of(smaller)}"
        cures = [] if in_loading or self.is_resumed else [f"lower --seq-len from {failed.seq_len}"]
        cures += [f"pass {flags}" for flags, _ in self._lighter(failed)]
        cures.append("free the device of other programs")
        return ", or ".join(cures if self.is_resumed else [*cures, "use a smaller --model"])


def flags_of(plan: Settings) -> str:
    checkpointing = "--checkpointing" if plan.checkpointing else "--no-checkpointing"
    shard = " --shard" if plan.shard else ""
    return f"--batch-size {plan.batch_size} --accumulate {plan.accumulate} {checkpointing}{shard}"


def _in_gb(size: float) -> str:
    return f"{size / GB:,.2f} GB" if size >= GB / 100 else f"{size / GB:.2g} GB"
