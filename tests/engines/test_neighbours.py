"""The search on tensors against brute force. Without a GPU, Triton's kernels run in its interpreter."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from seatrial.core.errors import InputError
from seatrial.engines.neighbours import Backend, Index, choose_backend, nearest, search

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton exists only for Linux")
TRITON = pytest.param("triton", marks=needs_triton)
# The interpreter computes with NumPy, which remarks on the infinities that stand for padding.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore::DeprecationWarning:triton")

PATHS = {
    "products": ("torch", 9, 2.0),
    "powers": ("torch", 5, 1.3),
    "tree": ("torch", 3, 2.0),
    "tree in l1": ("torch", 2, 1.0),
    "Triton's products": ("triton", 20, 2.0),
    "Triton's powers": ("triton", 5, 1.3),
    "Triton's tree": ("triton", 3, 2.0),
}
MORE_PATHS = {
    "Triton's wide products": ("triton", 131, 2.0),
    "Triton's l1": ("triton", 6, 1.0),
    "Triton's l1.5": ("triton", 5, 1.5),
    "Triton's tree on a line": ("triton", 1, 2.0),
    "Triton's tree in l1": ("triton", 2, 1.0),
    "tree in l1.7": ("triton", 4, 1.7),
}


def paths(table, *marks):
    return [
        pytest.param(*row, id=name, marks=[*marks, *[needs_triton][: "triton" in row]]) for name, row in table.items()
    ]


@pytest.fixture(autouse=True)
def _no_shortcuts(monkeypatch):
    """Inputs that are small enough to test would go straight to brute force."""
    monkeypatch.setattr(search, "_BRUTE_FORCE_CELLS", 0)
    monkeypatch.setattr(search, "_TREE_ROWS", 1)
    torch.manual_seed(0)


@pytest.fixture
def stages(monkeypatch):
    """How many queries each stage was asked, in turn."""
    asked, settle = [], Index._settle

    def counted(self, x, wanted, *rest):
        asked.append(int(wanted.sum()))
        return settle(self, x, wanted, *rest)

    monkeypatch.setattr(Index, "_settle", counted)
    return asked


def by_brute_force(x, y, p, x_lengths=None, y_lengths=None, k=1):
    rows = np.zeros((*x.shape[:2], k), np.int64)
    for cloud, (ours, theirs) in enumerate(zip(x.cpu().double().numpy(), y.cpu().double().numpy(), strict=True)):
        ours = ours if x_lengths is None else ours[: x_lengths[cloud]]
        theirs = theirs if y_lengths is None else theirs[: y_lengths[cloud]]
        if len(ours) and len(theirs):
            rows[cloud, : len(ours)] = cdist(ours, theirs, "minkowski", p=p).argsort(kind="stable")[:, :k]
    return rows.tolist()


def ragged(columns):
    x, y = torch.randn(4, 35, columns), torch.randn(4, 600, columns)
    x_lengths, y_lengths = torch.tensor([35, 0, 7, 20]), torch.tensor([600, 9, 0, 65])
    for clouds, lengths in ((x, x_lengths), (y, y_lengths)):
        clouds[torch.arange(clouds.shape[1]) >= lengths[:, None]] = torch.nan
    y[3, 70:90] = x[3, :20]  # Padding that would be nearest.
    return x, y, x_lengths, y_lengths


def strided(columns):
    return torch.randn(columns, 60, 2).permute(2, 1, 0)[:, ::3], torch.randn(1, 200, 2 * columns)[..., ::2].expand(
        2, -1, -1
    )


def tiny(columns):
    return torch.randn(2, 1, columns), torch.randn(2, 2, columns), None, torch.tensor([1, 2])


def duplicate(columns):
    """More copies of each row than any screen nominates, at distance 0 from half of the queries."""
    rows = torch.randn(4, columns)
    return torch.cat([rows, torch.randn(4, columns)])[None], rows[torch.randint(4, (1, 1200))]


def far_shifted(columns):
    """Two specks, far from the origin and from each other. float32 cannot tell the rows of either apart."""
    x, y = (
        1e9 + 1e6 * (torch.rand(1, rows, 1) < 0.3).double() + torch.randn(1, rows, columns) / 100 for rows in (30, 600)
    )
    return x, y


def far_apart(columns):
    return 1e5 + torch.randn(1, 20, columns), torch.randn(1, 300, columns)


def huge(columns):
    """The squares overflow float32, and the differences of two rows do too."""
    x, y = 1e30 * torch.randn(1, 20, columns), 1e30 * torch.randn(1, 300, columns)
    x[0, 0], y[0, 5], y[0, 6] = 3e38, -3e38, 2e38
    return x, y


def minute(columns):
    return 1e-42 * torch.randn(1, 20, columns).round(decimals=3) ** 3, 1e-38 * torch.randn(1, 300, columns)


def halves(columns):
    return torch.randn(1, 20, columns).bfloat16(), torch.randn(1, 300, columns).half()


@pytest.mark.parametrize(("kernel", "columns", "p"), [*paths(PATHS), *paths(MORE_PATHS, pytest.mark.slow)])
@pytest.mark.parametrize(
    "make",
    [
        ragged,
        strided,
        tiny,
        duplicate,
        far_shifted,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (far_apart, huge, minute, halves)),
    ],
)
def test_the_nearest_row_is_that_of_brute_force_in_float64(device, make, kernel, columns, p):
    with torch.device(device):
        x, y, x_lengths, y_lengths = (*make(columns), None, None)[:4]
    found = nearest(x, y, x_lengths=x_lengths, y_lengths=y_lengths, p=p, kernel=kernel)
    assert (found.dtype, found.device) == (torch.int64, x.device)
    assert found[..., None].tolist() == by_brute_force(x, y, p, x_lengths, y_lengths)


@pytest.mark.parametrize(("kernel", "columns", "p"), paths({**PATHS, **MORE_PATHS}))
def test_the_first_stage_settles_nearly_all_ordinary_queries(device, stages, kernel, columns, p):
    """Or the other tests would pass on brute force alone."""
    x, y = (100 + torch.randn(1, rows, columns, device=device) for rows in (32, 1100))
    distances, rows = Index(y, Backend(device, kernel), p=p).search(x)
    assert rows.tolist() == by_brute_force(x, y, p)
    assert distances[0, :, 0].tolist() == pytest.approx(
        cdist(x[0].cpu(), y[0].cpu(), "minkowski", p=p).min(1), rel=1e-13
    )
    assert sum(stages[1:]) <= 4


@pytest.mark.parametrize("make", [duplicate, far_shifted])
def test_copies_and_far_clusters_are_settled_without_brute_force(monkeypatch, make):
    monkeypatch.delattr(search, "brute_force")
    x, y = make(9)
    if make is far_shifted:  # Wide enough for products in float64.
        x, y = (each + 100 * torch.randn_like(each) for each in (x, y))
    assert nearest(x, y)[..., None].tolist() == by_brute_force(x, y, 2)


@pytest.mark.parametrize("kernel", ["torch", TRITON])
@pytest.mark.parametrize(("columns", "p", "k"), [(2, 2, 1), (3, 1, 5), (8, 2, 1), (8, 2, 6), (7, 1, 40)])
def test_ties_on_a_lattice_go_to_the_lowest_rows(device, kernel, columns, p, k):
    x, y = (
        torch.randint(7, (2, 20, columns), device=device) / 2,
        torch.randint(4, (2, 400, columns), device=device) * 1.0,
    )
    assert Index(y, Backend(device, kernel), p=p).search(x, k)[1].tolist() == by_brute_force(x, y, p, k=k)


@pytest.mark.parametrize("kernel", ["torch", pytest.param("triton", marks=[needs_triton, pytest.mark.slow])])
def test_a_deep_tree_gives_the_rows_of_brute_force(device, kernel):
    """Over 32,768 rows, Triton's tree has several runs of groups."""
    y = torch.nn.functional.normalize(torch.randn(1, 34_000, 3, device=device), dim=2)
    x = torch.cat([y[:, :4] + 0.01, 2 * y[:, 4:6], torch.ones(1, 1, 3, device=device) / 2], 1)
    assert nearest(x, y, kernel=kernel)[..., None].tolist() == by_brute_force(x, y, 2)


@pytest.mark.parametrize("columns", [3, 9])
def test_chunks_of_queries_change_nothing(monkeypatch, columns):
    monkeypatch.setattr(search, "scratch_bytes", lambda _: 300_000)
    x, y = torch.randn(2, 90, columns), torch.randn(2, 2500, columns)
    assert Index(y, Backend(y.device, "torch")).search(x, 3)[1].tolist() == by_brute_force(x, y, 2, k=3)


@pytest.mark.parametrize("kernel", ["torch", TRITON])
@pytest.mark.parametrize("columns", [3, 9])
def test_a_row_that_is_not_finite_is_nearest_to_none_and_disturbs_no_other(device, kernel, columns):
    x, y = torch.randn(1, 12, columns, device=device), torch.randn(1, 300, columns, device=device)
    y[0, :2] = 1e9
    due = by_brute_force(x, y, 2)[0]
    x[0, 0, 1], x[0, 1, 0], y[0, 0, 2], y[0, 1] = torch.nan, torch.inf, torch.inf, torch.nan
    assert nearest(x, y, kernel=kernel)[0, :, None].tolist() == [[0], [0], *due[2:]]


def test_autocast_and_reduced_precision_do_not_reach_the_screen(device, request):
    x, y = (
        torch.randn(1, rows, 9, device=device) + 30 * (torch.arange(rows, device=device) % 3)[:, None]
        for rows in (200, 900)
    )
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with torch.autocast(device.type, torch.bfloat16):
        assert nearest(x, y)[..., None].tolist() == by_brute_force(x, y, 2)


@pytest.mark.parametrize("shapes", [((0, 4, 3), (0, 5, 3)), ((2, 0, 3), (2, 5, 3)), ((2, 4, 3), (2, 0, 3))])
def test_empty_input_gives_zeros(shapes):
    assert torch.equal(nearest(*map(torch.randn, shapes)), torch.zeros(shapes[0][:2], dtype=torch.int64))


@pytest.mark.slow
def test_it_is_one_operator_to_the_compiler(device):
    x, y = torch.randn(2, 9, 3, device=device, requires_grad=True), torch.randn(2, 50, 3, device=device)
    found = torch.compile(nearest, fullgraph=True, backend="aot_eager")(x, y, p=1)
    assert found[..., None].tolist() == by_brute_force(x.detach(), y, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": torch.zeros(2, 5, 4)}, "as many clouds and columns"),
        ({"x": torch.zeros(4, 3)}, r"x: found \(4, 3\)"),
        ({"y_lengths": torch.tensor([5])}, "one length for each cloud"),
        ({"p": 3}, "from 1 to 2"),
        ({"kernel": "tritton"}, 'Did you mean "triton"'),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(InputError, match=message):
        nearest(**{"x": torch.zeros(2, 4, 3), "y": torch.zeros(2, 5, 3)} | change)


@needs_triton
def test_triton_is_refused_on_a_cpu_outside_its_interpreter(monkeypatch):
    import triton  # noqa: F401 - Before the variable goes.

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match="needs a CUDA device"):
        choose_backend("cpu", "triton")


def test_tensors_on_a_device_choose_plain_torch_there():
    elsewhere = torch.zeros(2, 3, device="meta")
    assert choose_backend(None, None, np.zeros(3), elsewhere) == Backend(elsewhere.device, "torch")
    assert choose_backend("cpu", None, elsewhere) is choose_backend(None, None, torch.zeros(3)) is None
