from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.decomposition import KernelPCA
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from torch import nn
from torch.nn import functional

from seatrial import InputError
from seatrial.models.lipschitz import as_network, certified_radii, lipschitz_bound

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
ROWS = np.random.default_rng(0).normal(size=(30, 4)) * [1, 10, 0.1, 3] + [0, 5, 1, -2]


class Custom(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.first, self.second, self.step = nn.Linear(4, 4), nn.Linear(4, 4, bias=False), step
        self.register_buffer("spread", torch.arange(1.0, 5))

    def forward(self, x):
        return self.step(self, x)


def trained_norm(width):
    norm = nn.BatchNorm1d(width)
    for values in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(values)
    nn.init.uniform_(norm.running_var, 0.1, 2)
    return norm


def between(*layers):
    return nn.Sequential(nn.Linear(4, 4), *layers, nn.Linear(4, 2))


def hooked():
    module = between(nn.ReLU())
    module[1].register_forward_hook(lambda _, __, output: 3 * output)
    return module


def changes_an_alias(self, x):
    alias = hidden = self.first(x)
    hidden *= 5
    return self.second(alias)


def changes_a_view(self, x):
    hidden = self.first(x)
    hidden.view(-1, 2, 2).mul_(1.001)
    return self.second(hidden)


def hides_a_refusal(self, x):
    with suppress(ValueError):
        x = x.exp()
    return self.first(x)


def scales_in_place(self, x):
    hidden = self.first(x)
    hidden *= 5
    return self.second(hidden)


class Louder(nn.Linear):
    def forward(self, x):
        return 10 * super().forward(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(4, 3),
        lambda: Custom(scales_in_place),
        lambda: Custom(changes_an_alias),
        hooked,
        lambda: between(Louder(4, 4)),
        lambda: between(nn.LayerNorm(4)),
        lambda: Custom(lambda self, x: 1000 + torch.sub(other=x, input=self.first(x))),
        lambda: Custom(lambda self, x: x + self.first(x).relu_() - (1 - torch.cat([x], 1))),
        lambda: Custom(lambda self, x: self.first(x) * (2 if type(x) is torch.Tensor else 1)),
        lambda: between(nn.ReLU(inplace=True), nn.Dropout(), nn.Flatten(), nn.Tanh(), nn.Sigmoid()),
        lambda: between(trained_norm(4), nn.GELU(), trained_norm(4), nn.Linear(4, 4), nn.GELU("tanh")),
        lambda: between(nn.LeakyReLU(0.3), nn.SiLU(), nn.ELU(2.0), nn.PReLU(4), nn.ReLU6(), nn.Hardtanh(0.1, 0.5)),
        lambda: between(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.ReLU()),
        lambda: Custom(lambda self, x: self.first(functional.relu(self.second(x.view(x.size(0), -1)))).tanh()),
        lambda: Custom(lambda self, x: 3 * self.first(torch.relu(self.first((x - 2) / self.spread)))),
        lambda: Custom(
            lambda self, x: functional.dropout(self.first(x), training=self.training).reshape(x.shape[0], 4)
        ),
    ],
)
def test_torch_module_is_read_as_it_runs_and_left_as_it_was(make):
    torch.manual_seed(0)
    module = make().double()
    network = as_network(module)
    assert all(part.training for part in module.modules())
    assert network(ROWS) == pytest.approx(module.eval()(torch.as_tensor(ROWS)).detach().numpy(), abs=1e-12)


def test_a_forward_that_depends_on_the_mode_is_said_to_be_read_in_evaluation_and_is_put_back():
    class Merging(Custom):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    module = Merging(lambda self, x: self.first(x) * (10 if self.training else 1))
    assert "evaluation mode" in as_network(module).assumptions[0]
    assert not module.merged


def test_batch_norm_counts_in_the_bound():
    module = nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1), nn.ReLU())
    nn.init.ones_(module[0].weight)
    module[1].running_var.fill_(2.0**-7)
    bound, truth = lipschitz_bound(module), (2.0**-7 + 1e-5) ** -0.5
    assert truth * (1 - 1e-9) < bound.lower <= truth <= bound.upper < truth * (1 + 1e-6)
    assert "evaluation mode" in bound.network.assumptions[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: between(nn.GroupNorm(2, 4)), 'layer "1": group_norm'),
        (lambda: between(nn.MultiheadAttention(4, 2)), 'layer "1": attention'),
        (lambda: between(nn.Conv1d(4, 4, 1)), "input_shape="),
        (lambda: between(nn.BatchNorm1d(4, track_running_stats=False)), "own statistics"),
        (lambda: between(nn.Softmax(1)), "after the softmax"),
        (lambda: nn.Sequential(nn.Linear(4, 2), nn.Softmax(0)), "softmax"),
        (lambda: nn.Sequential(nn.Linear(4, 2), nn.LogSoftmax(1)), "logits=True"),
        (lambda: Custom(lambda self, x: (y := self.first(x)) * y), "product of two tensors"),
        (lambda: Custom(lambda self, x: 1 / self.first(x)), "div"),
        (lambda: Custom(lambda self, x: self.first(x).exp()), "exp"),
        (lambda: Custom(lambda self, x: self.first(x) * x.size(0)), "steps differ"),
        (lambda: Custom(lambda self, x: (self.first(x), x)), "output"),
        (lambda: Custom(lambda self, x: functional.dropout(self.first(x))), "dropout"),
        (lambda: Custom(lambda self, x: self.first(x) if x.sum() > 0 else x), "sum"),
        (lambda: Custom(lambda self, x: self.first(9 * x if torch.is_tensor(x) and x.max() > 99 else x)), "max"),
        (lambda: Custom(lambda self, x: self.first(x) + torch.tensor(x.tolist())), "tolist"),
        (lambda: Custom(lambda self, x: self.first(x) + x.data), "data"),
        (lambda: Custom(lambda self, x: self.first(x) * (1 + 0.002 * torch.randn(4))), "steps differ"),
        (lambda: Custom(lambda self, x: self.first(x) * self.spread.mul_(1.001).clone()), "steps differ"),
        (lambda: Custom(lambda self, x: self.first(x).view(-1, 2, 2).softmax(1)), "part of the outputs"),
        (lambda: Custom(lambda self, x: self.first(x).view(-1, 2).relu()), "mixes the items"),
        (lambda: Custom(lambda self, x: torch.add(x, self.first(x), alpha=3)), "this use of add"),
        (lambda: between(nn.Unflatten(1, (2, 2)), nn.AvgPool2d(3, 1, 1), nn.Flatten()), "across the channels"),
        (lambda: Custom(changes_a_view), "through another view"),
        (lambda: Custom(hides_a_refusal), "exp"),
        (lambda: nn.Linear(3, 3, device="meta"), "without values"),
        (lambda: nn.LazyLinear(3), "without values"),
    ],
)
def test_torch_steps_without_a_bound_are_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        as_network(make())


@pytest.mark.parametrize("first", [nn.Identity, lambda: nn.Conv2d(3, 3, 1)])
def test_images_in_another_layout_than_the_modules_are_refused(first):
    module, images = nn.Sequential(first(), nn.Flatten(), nn.Linear(24, 2)).double(), torch.rand(2, 3, 2, 4).double()
    network = as_network(module, input_shape=(3, 2, 4))
    assert network(images) == pytest.approx(module(images).detach().numpy())
    with pytest.raises(InputError, match=r"\(2, 4, 3\), and the network takes \(3, 2, 4\)"):
        certified_radii(network, images.permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    "step",
    [
        lambda p: p.clamp(1e-6, 1 - 1e-6),
        lambda p: 1 - p,
        lambda p: (p + p) / 2,
        lambda p: functional.linear(p, torch.eye(1)),
    ],
)
def test_a_probability_that_was_worked_on_is_not_taken_for_a_logit(step):
    module = Custom(lambda self, x: step(functional.linear(x, self.first.weight[:1]).sigmoid()))
    with pytest.raises(InputError, match="always positive"):
        certified_radii(module, ROWS)


@pytest.mark.parametrize("last", [nn.LogSoftmax(1), nn.Sigmoid()])
def test_logits_leaves_off_the_last_step(last):
    linear = nn.Linear(4, 3).double()
    network = as_network(nn.Sequential(linear, last), logits=True)
    assert network(ROWS) == pytest.approx(linear(torch.as_tensor(ROWS)).detach().numpy())


@pytest.mark.parametrize(
    ("scaler", "activation"),
    [
        (StandardScaler(), "relu"),
        (StandardScaler(with_mean=False), "logistic"),
        (StandardScaler(with_std=False), "identity"),
        (RobustScaler(), "tanh"),
        (MinMaxScaler((-1, 2), clip=True), "relu"),
        (MaxAbsScaler(), "relu"),
        ("passthrough", "relu"),
    ],
)
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_pipeline_is_read_as_it_predicts(scaler, activation, classes):
    mlp = (MLPClassifier if classes else MLPRegressor)(
        hidden_layer_sizes=(5, 4), activation=activation, max_iter=3, random_state=0
    )
    model = make_pipeline(scaler, mlp).fit(ROWS[:10], np.arange(10) % (classes or 7))
    ours = as_network(model)(ROWS)
    if classes == 3:
        assert softmax(ours, axis=1) == pytest.approx(model.predict_proba(ROWS))
    elif classes == 2:
        assert expit(ours[:, 0]) == pytest.approx(model.predict_proba(ROWS)[:, 1])
    else:
        assert ours[:, 0] == pytest.approx(model.predict(ROWS))


def test_after_scaler_bounds_the_mlp_alone_and_still_takes_raw_rows_by_name():
    frame, labels = pd.DataFrame(ROWS, columns=list("abcd")), np.where(ROWS[:, 0] > 0, "up", "down")
    model = make_pipeline(StandardScaler(), MLPClassifier((5,), max_iter=3, random_state=0)).fit(frame, labels)
    network = as_network(model, after_scaler=True)
    ours, alone = lipschitz_bound(network), lipschitz_bound(model[-1])
    assert ours.upper == alone.upper
    assert network.scaled([ours.witness])[0] == pytest.approx(alone.witness)
    assert certified_radii(network, frame[list("dcba")], labels).accuracy(0) == model.score(frame, labels)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LogisticRegression(), "LogisticRegression"),
        (make_pipeline(KernelPCA(), MLPClassifier(max_iter=1)), "KernelPCA"),
    ],
)
def test_other_estimators_are_refused_by_name(model, message):
    with pytest.raises(InputError, match=message):
        as_network(model.fit(ROWS, ROWS[:, 0] > 0))


def test_unfitted_and_multilabel_models_are_named():
    with pytest.raises(InputError, match="not fitted"):
        as_network(MLPClassifier())
    with pytest.raises(InputError, match="does not pick one class"):
        certified_radii(MLPClassifier((2,), max_iter=1).fit(ROWS, ROWS > 0), ROWS)
