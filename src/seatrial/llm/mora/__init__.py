"""Multi-objective reward assimilation: find the prompts that force rewards to conflict, and rewrite them.

Here no answer is both short and right, until the prompt asks for brevity:

>>> import itertools
>>> from seatrial.llm import FunctionModel
>>> ways = itertools.cycle(["Well now, that would be Lima.", "No idea."])
>>> model = FunctionModel(lambda turns: "Lima." if "short" in turns[-1]["content"] else next(ways))
>>> rewards = {"right": contains("answer"), "short": concise(3)}
>>> found = assimilate(
...     model, ["What is Peru's capital?"], rewards, columns=[{"answer": "Lima"}], settings=Settings(rewrite="instruct")
... )
>>> found.diagnosis.kinds, found.rewrites[0].prompt, found.rewrite_yield.value
(('single-reward',), "What is Peru's capital? Answer in one short sentence.", 1.0)
"""

from seatrial.engines.reward_rules import concise, contains, keeps_policy, matches, relevant
from seatrial.llm.mora.alignment import Alignment, align
from seatrial.llm.mora.assimilation import Assimilation, assimilate
from seatrial.llm.mora.front import hypervolume
from seatrial.llm.mora.settings import Settings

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
