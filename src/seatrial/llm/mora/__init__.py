"""Multi-objective reward assimilation: find the prompts that force rewards to conflict, and rewrite them."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.engines.reward_rules import concise, contains, keeps_policy, matches, relevant
    from seatrial.llm.mora.alignment import align
    from seatrial.llm.mora.assimilation import Assimilation, assimilate
    from seatrial.llm.mora.evaluation import Alignment, hypervolume
    from seatrial.llm.mora.sampling import Settings

__all__ = [
    "Alignment",
    "Assimilation",
    "Settings",
    "align",
    "assimilate",
    "concise",
    "contains",
    "hypervolume",
    "keeps_policy",
    "matches",
    "relevant",
]
__getattr__, __dir__ = lazy_exports(__name__)
