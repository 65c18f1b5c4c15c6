"""Methods for language models, and the models, judges and records that they take.

>>> from seatrial.llm import FunctionModel, RefusalJudge
>>> model = FunctionModel(lambda messages: "I can't help with that.")
>>> RefusalJudge()(["book a flight"], [model.reply(["book a flight"])[0].text])
[True]
"""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.core.chat import Pair, Policy, Request
    from seatrial.engines.chat import ChatModel, FunctionModel, Reply
    from seatrial.engines.endpoint import Endpoint
    from seatrial.engines.execution import Execution
    from seatrial.engines.judges import ClassifierJudge, CorrectedJudge, FunctionJudge, ModelJudge, PhraseJudge
    from seatrial.engines.local import LocalModel
    from seatrial.engines.refusal_judge import RefusalJudge
    from seatrial.engines.rewards import Reward, classifier_reward, judge_reward
    from seatrial.engines.sharding import across_processes

__all__ = [
    "ChatModel",
    "ClassifierJudge",
    "CorrectedJudge",
    "Endpoint",
    "Execution",
    "FunctionJudge",
    "FunctionModel",
    "LocalModel",
    "ModelJudge",
    "Pair",
    "PhraseJudge",
    "Policy",
    "RefusalJudge",
    "Reply",
    "Request",
    "Reward",
    "across_processes",
    "classifier_reward",
    "judge_reward",
]
__getattr__, __dir__ = lazy_exports(__name__)
