"""Methods for language models, and the models, judges and records that they take.

>>> model = FunctionModel(lambda messages: "I can't help with that.")
>>> RefusalJudge()(["book a flight"], [model.reply(["book a flight"])[0].text])
[True]
"""

from typing import TYPE_CHECKING, Any

from seatrial.core.chat import Pair, Policy, Request
from seatrial.engines.chat import ChatModel, FunctionModel, Reply
from seatrial.engines.classifier_judge import ClassifierJudge
from seatrial.engines.endpoint import Endpoint
from seatrial.engines.judges import CorrectedJudge, FunctionJudge, ModelJudge, PhraseJudge
from seatrial.engines.refusal_judge import RefusalJudge
from seatrial.engines.rewards import Reward, classifier_reward, judge_reward

if TYPE_CHECKING:
    from seatrial.engines.local import LocalModel

__all__ = [
    "ChatModel",
    "ClassifierJudge",
    "CorrectedJudge",
    "Endpoint",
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
    "classifier_reward",
    "judge_reward",
]


def __getattr__(name: str) -> Any:
    """`LocalModel` needs torch, which the other names do not."""
    if name != "LocalModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from seatrial.engines.local import LocalModel

    return LocalModel
