"""Count the directions that a model's refusal hangs on, and train it to have more. Needs the `llm` extra.

Directions and ablated models stay inside these functions: results hold rates and judged replies.
"""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.llm.fail_closed.hardening import Hardening, harden
    from seatrial.llm.fail_closed.measuring import measure
    from seatrial.llm.fail_closed.redundancy import Learnt, Redundancy
    from seatrial.llm.fail_closed.settings import Search, Training

__all__ = ["Hardening", "Learnt", "Redundancy", "Search", "Training", "harden", "measure"]
__getattr__, __dir__ = lazy_exports(__name__)
