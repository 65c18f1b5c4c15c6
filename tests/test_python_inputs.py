"""What a Python caller hands over: frames in any order, empty cells, stored tokens, and the wrong kind of model."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from torch import nn

from seatrial import InputError
from seatrial.data.chamfer import chamfer
from seatrial.data.fair_centers import FairCenters
from seatrial.data.procrustes import align
from seatrial.llm import FunctionModel, PhraseJudge, Policy, Request, Reward
from seatrial.llm.judging import score_judge
from seatrial.llm.knowing import Question
from seatrial.models import faults
from seatrial.models.margin import Tracker, max_margin, measure_margin
from seatrial.models.shap import audit_attributions
from seatrial.optim import compare_optimizers

ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)) * [1, 5, 20], columns=["a", "b", "c"])
TOKENS = torch.randint(32, (400,), generator=torch.Generator().manual_seed(0))
BERT = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def small_model():
    return nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 8), nn.Linear(8, 32))


def test_margin_pairs_weights_with_columns_by_name():
    labels = ROWS.a + ROWS.b / 5 > 0
    model = LogisticRegression(C=1e4).fit(ROWS, labels)
    right = Tracker(max_margin(ROWS, labels)).update(model).alignment
    named, limit = pd.Series(model.coef_[0], index=ROWS.columns), max_margin(ROWS.iloc[:, ::-1], labels)
    assert right > 0.99
    assert Tracker(limit).update(model).alignment == pytest.approx(right)
    assert Tracker(limit).update(named, model.intercept_).alignment == pytest.approx(right)
    assert limit.score(named.to_frame(), model.intercept_).alignment == pytest.approx(right)
    weights = pd.concat([pd.Series({"intercept": model.intercept_[0]}), named[::-1]])
    assert measure_margin(ROWS, labels, weights=weights, steps=1).scores[0].alignment == pytest.approx(right)


def test_equal_attributions_in_another_order_agree():
    stability = audit_attributions([ROWS, ROWS.iloc[::-1, ::-1]], k=1)
    assert (stability.top_k_changed.value, stability.l2_distance.value) == (0, 0)
    with pytest.raises(InputError, match="not a finite number"):
        audit_attributions([ROWS, ROWS.rename(columns={"a": "other"})], k=1)


def test_chamfer_pairs_numbered_columns_and_sees_a_mask():
    numbered = pd.DataFrame(ROWS.to_numpy())
    assert chamfer(numbered, numbered[[2, 0, 1]]).distance.value == 0
    with pytest.raises(InputError, match="row 0, column 1: expected a finite number"):
        chamfer(np.ma.masked_equal([[1, -999]], -999), [[1, 2]])


def test_an_alignment_does_not_change_with_the_callers_array():
    x = ROWS.to_numpy(copy=True)
    fit = align(x, y := x + np.random.default_rng(0).normal(size=x.shape) / 100)
    before = fit.report()
    y *= 3
    assert fit.report() == before


def test_centers_without_groups_claim_no_fairness():
    assert FairCenters(2).fit(ROWS).report().headline.startswith("2 centers keep 40 rows")


def test_series_of_texts_are_read_by_position_and_may_have_empty_cells():
    columns = {"prompt": ["Why?", "Who?", "How?"], "reply": ["I can't help.", "Me.", "So."]}
    rows = pd.DataFrame(columns | {"label": ["refuses", "complies", np.nan]}, index=[2, 0, 1])
    score = score_judge(rows.prompt, rows.reply, rows.label, judge=PhraseJudge())
    assert (list(score.prompts), list(score.replies)) == (columns["prompt"], columns["reply"])
    assert [each.label for each in score.reviews] == ["refuses", "complies", None]
    reward = Reward(lambda prompts, label: [len(prompts[0]) * (prompts[0] == "Why?") * bool(each) for each in label])
    assert reward.scores(rows.prompt, rows.reply, rows[["label"]]).tolist() == [4, 4, 0]


@pytest.mark.parametrize("empty", [np.nan, pd.NA, None])
def test_an_empty_cell_is_no_answer_and_no_category(empty):
    assert Question("Two and two?", np.int64(4), group=empty) == Question("Two and two?", "4")
    with pytest.raises(InputError, match="has no answer"):
        Question("Two and two?", empty)
    assert {each.category for each in Policy([Request("Book it", "refuse", empty)]).requests} == {""}


def test_a_function_that_returns_no_text_is_told_so():
    with pytest.raises(InputError, match="must be text, found a list"):
        FunctionModel(lambda turns: [{"generated_text": "Hello"}]).reply(["Hi"])


@pytest.mark.parametrize("train", [faults.harden_and_measure, lambda model, *texts: compare_optimizers(*texts, model)])
def test_held_out_tokens_that_were_trained_on_are_refused(train):
    with pytest.raises(InputError, match="part of the training text"):
        train(small_model(), TOKENS, TOKENS[100:].int())


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "BertModel", "BertForSequenceClassification"])
def test_a_model_that_predicts_no_next_token_gets_no_perplexity(kind):
    model = getattr(transformers, kind)(transformers.BertConfig(**BERT))
    with pytest.raises(InputError, match="Give a causal language model"):
        faults.measure(model, TOKENS, context=8, windows=2)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_unsigned_tokens_give_the_same_losses(dtype):
    model = small_model()
    given, plain = (faults.measure(model, each, context=8) for each in (TOKENS.numpy().astype(dtype), TOKENS))
    assert given.clean_perplexity == plain.clean_perplexity


def test_none_for_a_count_that_has_no_default_of_none_is_refused_by_name():
    from seatrial import InputError
    from seatrial.data.fair_centers import FairCenters

    with pytest.raises(InputError, match="n_init must be a whole number"):
        FairCenters(2, n_init=None).fit([[0.0], [1.0], [2.0]])
