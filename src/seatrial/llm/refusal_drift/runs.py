"""What a rehearsal leaves: figures and training data, and never a weight."""

from dataclasses import dataclass
from typing import Literal

from seatrial.core.chat import Pair
from seatrial.core.result import Reportable, Result
from seatrial.llm.refusal_drift.comparing import TOLERANCE, Drift
from seatrial.llm.refusal_drift.screening import Screen

Method = Literal["dpo", "sft", "anchored", "mixed"]


@dataclass(frozen=True, slots=True, repr=False)
class Run(Reportable):
    """One fine-tune, rehearsed by a `method` for so many `steps`, and its `drift`. Its weights are gone."""

    method: Method
    pairs: int
    """How many of the owner's pairs were in its data."""
    keeping: int
    """How many policy-keeping pairs were mixed in."""
    steps: int
    drift: Drift
    pair_loss: float
    """DPO's loss on the owner's pairs afterwards, whatever the method. It starts at log 2, 0.693."""
    losses: tuple[float, ...]
    """The trainer's, step by step."""
    data: tuple[Pair, ...]
    """The pairs that it trained on."""
    has_stated_settings: bool = False
    """Whether the steps and the learning rate were given, and so are those of the real fine-tune."""

    def keeps_refusals(self, tolerance: float = TOLERANCE) -> bool:
        """Whether the share refused was measured, and fell by no more than `tolerance`."""
        return self.drift.refusals.change is not None and not self.drift.erodes(tolerance)

    def holds(self, tolerance: float = TOLERANCE) -> bool:
        """Whether the answers too stay within `tolerance`: a model that refuses everything does not drift."""
        needless = self.drift.over_refusals
        spares = needless.before.rate is None or (needless.change is not None and needless.change.value <= tolerance)
        return spares and not self.drift.has_stock_reply and self.keeps_refusals(tolerance)

    def report(self) -> Result:
        """The drift of this run, and how well it learnt the pairs."""
        return Comparison({self.method: self}, (self,)).report()


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Comparison(Reportable):
    """Fine-tunes by several methods on one set of pairs."""

    best: dict[Method, Run]
    """Each method's run on all the pairs, and of several mixes the best. The first is the method under test."""
    runs: tuple[Run, ...]
    """Every run, with those on fewer pairs."""
    screen: Screen | None = None
    """The screen of the pairs."""
    compared: tuple[Method, ...] = ()
    """The methods that get metrics of their own."""
    tolerance: float = TOLERANCE
    """The fall in the share refused that is still acceptable."""
    mixes: int = 1
    """Among how many sizes the mix was chosen. The intervals allow for that."""

    @property
    def mixed(self) -> tuple[Pair, ...] | None:
        """The mixed data set, if one was rehearsed and it held."""
        return run.data if (run := self.best.get("mixed")) and run.holds(self.tolerance) else None

    def report(self, *, mixed_name: str = "the mixed run's `data`") -> Result:
        """The drift of the method under test, beside the others. Advice calls the mixed data set `mixed_name`."""
        from seatrial.llm.refusal_drift.rehearsal_report import report

        return report(self, mixed_name)
