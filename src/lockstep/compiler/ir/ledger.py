"""The one gate that every rewrite and fusion passes, so that each can be named and bisected."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Decision:
    """A rule that was applied to some nodes, or that declined for a `reason`."""

    rule: str
    origins: frozenset[int]
    reason: str | None = None


@dataclass
class Ledger:
    """Counts the rules that are applied. It refuses the `disabled` ones, and all after `limit`."""

    disabled: tuple[str, ...] = ()
    limit: int | None = None
    applied: list[Decision] = field(default_factory=list)
    declined: list[Decision] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def is_enabled(self, rule: str) -> bool:
        return (self.limit is None or len(self.applied) < self.limit) and rule not in self.disabled

    def allow(self, rule: str, origins: frozenset[int]) -> bool:
        """Whether a rule may be applied now. A yes is counted, so ask just before applying it."""
        if enabled := self.is_enabled(rule):
            self.applied.append(Decision(rule, origins))
        return enabled

    def report_undone(self, rule: str, origins: frozenset[int], error: Exception) -> None:
        """Records that a rule crashed and was undone, which costs speed but never fails a load.

        The Program keeps the warning, so that it is logged at each load.
        """
        reason = f"it failed with {type(error).__name__}: {error}"
        self.declined.append(Decision(rule, origins, reason))
        self.warnings.append(
            f"The optimization '{rule}' was undone, as {reason}. Please report this."
        )
