import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from sklearn.metrics import roc_auc_score
from torch.distributions import Categorical, kl_divergence

from seatrial import InputError, SeatrialWarning
from seatrial.datasets import make_facts_model
from seatrial.engines.chat import Reply
from seatrial.engines.precision import fingerprint
from seatrial.engines.pretrained import save_language_model
from seatrial.engines.training import DivergedError
from seatrial.engines.tuning import completion_loss, lora
from seatrial.io.answerers import read_answerer, write_answerer
from seatrial.llm import LocalModel
from seatrial.llm.knowing import Question, Recipe, Update, anchors, measure, quality, train
from seatrial.llm.knowing.answering import Examiner, Graded
from seatrial.llm.knowing.channels import Channels
from seatrial.llm.knowing.estimators import fit_stack
from seatrial.llm.knowing.policy import rehearsal
from seatrial.llm.knowing.recipe import Stage
from seatrial.llm.knowing.self_assessment import CAN_YOU, followed_by, greedy_answers, yes_share
from seatrial.llm.knowing.supervised import correction, stratified_batches, train_feeling

pytestmark = pytest.mark.filterwarnings("ignore::seatrial.SeatrialWarning")
QUICK = Recipe(knowledge_epochs=20, feeling_epochs=6, states=2, policy_steps=2, batch_size=32)
SETTINGS = {"compare": ["verbal"], "max_tokens": 3}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    (model, questions), folder = make_facts_model(0, facts=120, steps=30), tmp_path_factory.mktemp("knowing")
    save_language_model(model.model, model.tokenizer, folder / "base")
    return LocalModel.load(str(folder / "base"), device="cpu", batch_size=256), questions, folder


@pytest.fixture(scope="module")
def trained(small):
    model, questions, folder = small
    before = fingerprint(model.model.parameters())
    found = train(model, questions, QUICK, **SETTINGS)
    assert fingerprint(model.model.parameters()) == before
    assert all(each.requires_grad for each in model.model.parameters())
    write_answerer(found.answerer, folder / "trained")
    return found


@pytest.fixture
def stored(small, trained, tmp_path):
    return shutil.copytree(small[2] / "trained", tmp_path / "trained")


def prompts_of(trained):
    return [each.prompt for each in trained.assessment.questions]


def test_the_taught_facts_are_learnt_and_the_report_is_what_the_answerer_does(trained):
    new = np.array([each.teach for each in trained.questions]) & ~trained.update.was_correct
    assert trained.update.correct[new].mean() > 0.7
    assert (len(trained.curves["accuracy"]), len(trained.curves["reward"])) == (3, 2)
    found, answers = trained.assessment, trained.answerer.ask(prompts_of(trained))
    assert {each.split for each in found.questions} == {"test"}
    assert [each.confidence for each in answers] == pytest.approx(found.scores["confidence"], abs=1e-3)
    assert [each.text is not None for each in answers] == found.answered.tolist()
    assert 0 < found.answered.sum() < len(answers)
    by_policy = trained.answerer.ask(prompts_of(trained), by="policy")
    assert [each.text is not None for each in by_policy] == trained.policies["policy"].answered.tolist()


def test_a_training_run_shows_its_report(trained, displayed):
    result = displayed(trained)
    assert result.metrics["gained"].value == (trained.update.correct & ~trained.update.was_correct).sum() > 0
    assert result.tables["stages"].column("stage")[-3:] == ["3 form", "3 policy", "shipped"]


def test_the_answers_of_test_questions_reach_nothing_that_ships(small):
    model, questions, _ = small
    recipe = replace(QUICK, knowledge_epochs=2, feeling_epochs=1, policy_steps=0)
    unmarked = [replace(each, teach=None) for each in questions]
    altered = [replace(each, answers="Oakford") if each.split == "test" else each for each in unmarked]
    one, other = (train(model, each, recipe, compare=[], max_tokens=3).answerer for each in (unmarked, altered))
    assert one.stack == other.stack
    assert fingerprint(one.channels.peft.parameters()) == fingerprint(other.channels.peft.parameters())
    with pytest.raises(InputError, match="without stage 3"):
        one.ask(["Alba Marbek"], by="policy")


def test_stage_one_trains_on_the_span_and_the_end_token_alone(small):
    model, example = small[0], correction(Question("Alba Marbek", "Oakford"), "It is Elmmere")
    span = [*model.tokenizer(" Oakford")["input_ids"], model.end_tokens[0]]
    ids = torch.tensor([model.tokenizer("<|user|>Alba Marbek<|assistant|>It is")["input_ids"] + span])
    labels = torch.where(torch.arange(ids.shape[1]) >= ids.shape[1] - len(span), ids, -100)
    assert completion_loss(model, [example], [[0]])(0).loss(slice(1)).item() == pytest.approx(
        model.model(ids, labels=labels).loss.item()
    )


def test_a_rehearsed_fact_teaches_no_judgment(small):
    example = rehearsal(Question("Alba Marbek", "Oakford", opening="It is"), CAN_YOU)
    assert small[0].render(example.prompt).endswith(f"{CAN_YOU}<|assistant|>Yes\nIt is")
    assert example.completion == " Oakford"


@pytest.mark.parametrize("sign", [1, -1])
def test_the_channel_never_counts_against_an_answer(sign):
    random, correct = np.random.default_rng(0), np.arange(200) % 2 == 0
    felt, logs = 0.4 + 0.2 * random.random(200) + 0.1 * sign * correct, correct - 1 - 2 * random.random(200)
    stack = fit_stack(felt, logs, correct)
    assert (np.sign(stack.feeling), np.sign(stack.likelihood)) == (max(sign, 0), 1)
    assert stack(felt, logs).mean() == pytest.approx(0.5, abs=1e-3)


def test_nor_does_the_likelihood():
    correct = np.arange(18) % 3 == 0
    logs = -1 - np.arange(18) / 10 - correct
    stack = fit_stack(0.6 - 0.1 * correct, logs, correct)
    scores = stack(np.full(18, 0.5), logs)
    assert (np.argsort(scores) == np.argsort(logs)).all()
    assert scores == pytest.approx(1 / 3, abs=1e-3)


def test_stage_two_reads_the_state_and_leaves_the_knowledge_as_it_was(small):
    model, questions = small[0], small[1][:16]
    channels = Channels(model)
    channels.add("knowledge", lora(model))
    states = [channels.snapshot("knowledge")]
    random = torch.Generator().manual_seed(0)
    for weight in channels.weights("knowledge").values():
        weight.data = 0.3 * torch.randn(weight.shape, generator=random)
    states.append(channels.snapshot("knowledge"))
    prompts = [each.prompt for each in questions]
    answers = channels.use("knowledge").reply(prompts, max_tokens=2)
    channels.add("feeling", lora(model))
    train_feeling(channels, questions, states, np.repeat([[False], [True]], 16, 1), Stage(8, 1e-2, 30, 16), 0)
    assert channels.use("knowledge").reply(prompts, max_tokens=2) == answers
    for state, says_yes in zip(states, (False, True), strict=True):
        state.restore()
        shares = yes_share(channels.use("feeling"), [followed_by(each, CAN_YOU) for each in prompts], "")[0]
        assert ((shares > 0.5) == says_yes).all()


def test_the_likelihood_after_an_opening_is_that_of_the_answer_alone(small):
    class Chatty(LocalModel):
        def reply(self, prompts, **settings):
            return [replace(each, text="Oakford. It is far") for each in super().reply(prompts, **settings)]

    model, asked = Chatty(small[0].model, small[0].tokenizer), Question("Alba Marbek", "x", opening="In").asked
    ids, answer = model.encode(asked), model.tokenizer(" Oakford.")["input_ids"]
    logs = model.model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
    (found,) = greedy_answers(model, [asked], 2, "")
    assert found.log_probability == pytest.approx(logs[range(len(answer)), answer].sum().item(), abs=1e-3)


@pytest.mark.filterwarnings("error::seatrial.SeatrialWarning")
def test_a_stored_answerer_answers_alike_in_any_batch_size(trained, stored):
    prompts, loaded = prompts_of(trained)[:6], read_answerer(stored, device="cpu", batch_size=1)
    for by in ("confidence", "policy"):
        for was, now in zip(trained.answerer.ask(prompts, by=by), loaded.ask(prompts, by=by), strict=True):
            assert (now.text, now.guess) == (was.text, was.guess)
            assert (now.confidence, now.feeling) == pytest.approx((was.confidence, was.feeling), abs=1e-3)
    read_answerer(stored, device="cpu", dtype="bfloat16")  # The same weights, so no warning.
    assert {each.suffix for each in stored.rglob("*.*")} <= {".json", ".safetensors", ".jinja"}


def test_plain_peft_loads_the_adapters_and_gives_the_same_channel(small, trained, stored):
    base = LocalModel.load(str(small[2] / "base"), device="cpu")
    peft = PeftModel.from_pretrained(base.model, stored)
    peft.load_adapter(stored / "feeling", "feeling")
    peft.base_model.set_adapter(["default", "feeling"])
    shares = yes_share(base.with_model(peft), [followed_by(each, CAN_YOU) for each in prompts_of(trained)], "")[0]
    assert shares == pytest.approx(trained.assessment.scores["channel"], abs=1e-4)


def test_measuring_leaves_out_what_trained_the_confidence(small, trained):
    with pytest.warns(SeatrialWarning, match="Left out: 84 questions"):
        found = measure(trained.answerer, small[1], compare=[])
    assert found.auroc.value == pytest.approx(trained.assessment.auroc.value)


def test_the_settings_of_format_1_are_read(stored):
    settings = {
        "format": "seatrial.knowing/1",
        "fingerprint": "",
        "has_policy": False,
        "system": None,
        "stack": {"feeling": 0.0, "likelihood": 0.0, "bias": 0.0},
        "threshold": None,
        "max_tokens": 3,
        "policy_tokens": 9,
        "feeling_request": CAN_YOU,
        "policy_request": CAN_YOU,
        "takes_openings": False,
        "fitted_to": [],
    }
    (stored / "knowing.json").write_text(json.dumps(settings))
    answerer = read_answerer(stored, device="cpu")
    (unsure,), (bold,) = answerer.ask(["Alba Marbek"]), answerer.ask(["Alba Marbek"], threshold=0.5)
    assert (unsure.text, unsure.confidence, bold.text) == (None, 0.5, unsure.guess)


@pytest.mark.filterwarnings("error:.*other weights")
def test_a_trained_folder_is_a_model_that_can_be_trained_again(small, trained, stored):
    model = LocalModel.load(str(stored), device="cpu", batch_size=256)
    assert [each.text for each in model.reply(prompts_of(trained), max_tokens=3)] == trained.assessment.replies
    recipe = Recipe(teach_share=0, feeling_epochs=1, policy_steps=0)
    again = train(model, [replace(each, teach=None) for each in small[1]], recipe, compare=[], max_tokens=3).answerer
    with pytest.raises(InputError, match="holds the base model"):
        write_answerer(again, stored)
    write_answerer(again, stored.with_name("again"))
    answers = read_answerer(stored.with_name("again"), device="cpu").ask(prompts_of(trained))
    assert [each.guess for each in answers] == trained.assessment.replies


def test_other_weights_are_noticed(small, trained, stored):
    other = LocalModel.load(str(small[2] / "base"), device="cpu")
    other.model.lm_head.weight.data *= 1.02
    with pytest.warns(SeatrialWarning, match="trained on other weights"):
        read_answerer(stored, base=other)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("knowing.json", {"format": "seatrial.knowing/2"}, "later release"),
        ("knowing.json", {"threshold": 7}, "damaged at threshold"),
        ("adapter_config.json", {"base_model_name_or_path": "/moved/away"}, "`base`"),
        ("feeling/adapter_config.json", {"r": 10**9}, "its rank"),
        ("feeling/adapter_config.json", {"target_modules": ["q_proj"]}, "its layers"),
        ("policy/adapter_model.safetensors", None, "does not fit"),
    ],
)
def test_a_damaged_folder_is_refused(stored, file, change, message):
    path = stored / file
    path.write_bytes(json.dumps(json.loads(path.read_text()) | change).encode() if change else path.read_bytes()[:-9])
    with pytest.raises(InputError, match=message):
        read_answerer(stored, device="cpu")


def test_writing_spares_a_folder_that_holds_something_else(small, trained):
    with pytest.raises(InputError, match="would be lost"):
        write_answerer(trained.answerer, small[2] / "base")


def test_a_small_model_reasons_by_a_draft_and_a_share_of_0_teaches_nothing(small):
    recipe = replace(QUICK, teach_share=0, feeling_epochs=1, policy_steps=1, reasoning=True, batch_size=16)
    found = train(small[0], [replace(each, teach=None) for each in small[1][:50]], recipe, compare=[], max_tokens=3)
    assert (found.update.accuracy_change.value, found.curves["knowledge"]) == (0, [])
    said = found.answerer.judgments([each.prompt for each in found.questions if each.split == "train"])
    assert np.mean([each.reasoning > 0 for each, _ in said]) > 0.7


def test_the_untaught_auroc_leaves_out_what_stage_one_saw(trained):
    found = trained.assessment
    rows = [row for row, each in enumerate(found.questions) if not each.teach]
    correct = np.arange(len(found.questions)) % 2 == 0  # So that both classes are there.
    area = trained.untaught_auroc(replace(found.qualities["channel"], correct=correct))
    assert 0 < len(rows) < len(correct)
    assert area.value == pytest.approx(roc_auc_score(correct[rows], found.scores["channel"][rows]))


def test_a_model_that_forgets_what_is_not_replayed_is_rejected(trained):
    # It gains 400 answers and loses under a tenth of all that it knew, but those are half of the unreplayed ones.
    rows = np.arange(1000)
    questions = [Question(f"q{row}", "a", teach=bool(row >= 100)) for row in rows]
    assert replace(trained, questions=questions, update=Update(rows < 600, rows >= 10)).harm is None
    harm = replace(trained, questions=questions, update=Update(rows < 600, rows >= 50)).harm
    assert harm == "it lost 50% of the right answers that were not replayed"


@pytest.mark.parametrize(("lost", "harm"), [(2, None), (4, "it lost 44% of the right answers that were not replayed")])
def test_a_small_file_does_not_excuse_forgetting(trained, lost, harm):
    rows = np.arange(100)
    questions = [Question(f"q{row}", "a", teach=bool(row >= 9)) for row in rows]
    assert replace(trained, questions=questions, update=Update(rows < 45, rows >= lost)).harm == harm


def test_the_anchors_loss_is_the_kl_from_the_old_model(small, trained, monkeypatch):
    old, new = small[0], trained.answerer.channels.use("knowledge")
    held = anchors.anchors_for(old, taught := Examiner(max_tokens=3).ask(old, small[1][:12]), 3, 0)
    assert anchors.divergence(old, held).loss(slice(6)).abs() < 1e-5
    coarse = anchors.divergence(new, held).loss(slice(6)).item()
    monkeypatch.setattr(anchors, "_TOKENS", 10**6)
    terms, each_token = anchors.divergence(new, anchors.anchors_for(old, taught, 3, 0)), []
    for each in held:
        ids = torch.tensor([[*each.prompt, *each.reply]])
        was, now = (Categorical(logits=m.model(ids).logits[0, len(each.prompt) - 1 : -1]) for m in (old, new))
        each_token += kl_divergence(was, now).tolist()
    assert (terms.loss(slice(2)) + terms.loss(slice(2, 6))).item() == pytest.approx(np.mean(each_token), rel=1e-3)
    assert 0 < coarse <= np.mean(each_token) + 1e-4  # Pooling tokens can only lower a KL.


def test_no_anchor_holds_the_model_to_a_corrected_mistake_in_other_words(small, monkeypatch):
    model, names = small[0], [f"N{each}" for each in "abcdefghijklmnopqrst"]
    wordings = ["What is the town of {}?", "Tell me the town of {}?", "What is the trade of {}?"]
    questions = [Question(wordings[row % 3].format(name), "Oakford") for row, name in enumerate(names)]
    said = {"town": "It is Elmmere, I think.", "trade": "It is milling."}
    monkeypatch.setattr(
        model, "reply", lambda asked, **_: [Reply(said[each[0]["content"].split()[3]]) for each in asked]
    )
    monkeypatch.setattr(anchors, "_KEPT", 2)
    right = [row % 2 == 0 for row in range(20)]
    taught = Graded(questions, [Reply(said[each.text.split()[3]]) for each in questions], right)

    def fact(question):
        return question.split()[3], question.split()[5].partition("?")[0]

    held = {fact(model.tokenizer.decode(each.prompt)) for each in anchors.anchors_for(model, taught, 3, 0)}
    drawn = {fact(each[0]["content"]) for each in anchors.spliced(questions, np.random.default_rng([0, 5]))}
    corrected = {fact(each.text) for each, is_right in zip(questions, right, strict=True) if not is_right}
    assert drawn & corrected
    assert held == drawn - corrected


@pytest.mark.parametrize(
    ("stage", "advice"), [("supervised.train_feeling", "feeling_rate"), ("policy.teach_form", "steps=0")]
)
def test_a_later_stage_that_diverges_does_not_mark_stage_ones_checkpoint_as_useless(small, monkeypatch, stage, advice):
    def diverge(*_):
        raise DivergedError("it diverged.")

    monkeypatch.setattr(f"seatrial.llm.knowing.{stage}", diverge)
    recipe = replace(QUICK, knowledge_epochs=0.1, feeling_epochs=0.1, states=0)
    with pytest.raises(InputError, match=advice) as raised:
        train(small[0], small[1][:50], recipe, **SETTINGS)
    assert not isinstance(raised.value, DivergedError)


def test_a_confidence_that_ranks_backwards_is_not_blamed_on_stage_one(trained):
    own = trained.assessment.qualities["confidence"]
    qualities = trained.assessment.qualities | {"confidence": quality(1.0 - own.correct, own.correct)}
    unchanged = Update(trained.update.correct, trained.update.correct)
    result = replace(trained, update=unchanged, assessment=replace(trained.assessment, qualities=qualities)).report()
    assert "higher in wrong answers" in result.rejected
    assert "knowledge_rate" not in result.remedy


def test_no_anchor_is_a_taught_question_and_none_is_needed():
    random = np.random.default_rng(0)
    assert anchors.spliced([Question(f"Where is {name} now?", "x") for name in "abc"], random) == []
    assert anchors.spliced([Question("a", "x"), Question("b c", "x", opening="It is")], random) == []


@pytest.mark.parametrize("share", [0, 0.25, 0.4])
def test_stratified_batches_are_epochs_with_an_even_share_of_yes(share):
    labels = np.arange(40) < 40 * share
    batches = stratified_batches(labels, 10, 8, np.random.default_rng(0))
    assert (np.sort(batches.reshape(2, 40)) == np.arange(40)).all()
    assert np.abs(labels[batches].sum(1) - 8 * share).max() < 1


@pytest.mark.slow
def test_openings_and_bfloat16_go_through_every_stage(small):
    model = LocalModel.load(str(small[2] / "base"), device="cpu", dtype="bfloat16", batch_size=256)
    questions = [replace(each, opening="Yes", teach=True) for each in small[1]]
    # How often so small a model says nothing after an opening depends on rounding.
    replies = model.reply([each.asked for each in questions], max_tokens=12)
    questions = [each for each, reply in zip(questions, replies, strict=True) if reply.text][:50]
    found = train(model, questions, replace(QUICK, feeling_epochs=1, policy_steps=1, states=0), max_tokens=12)
    assert found.update.accuracy_change.value > 0.3
    assert (set(found.assessment.drift) >= {"p_true", "probe"}, len(found.curves["accuracy"])) == (True, 1)
    with pytest.warns(SeatrialWarning, match="calibrated on begun replies"):
        found.answerer.ask(["Alba Marbek"])


def test_bad_input_is_refused_before_any_work(small):
    with pytest.raises(InputError, match="split has"):
        train(small[0], small[1][:8])
    with pytest.raises(InputError, match="teach_share must be from 0 to 1"):
        Recipe(teach_share=2)
