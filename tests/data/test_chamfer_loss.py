import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, directed_hausdorff

from seatrial import InputError
from seatrial.data.chamfer import chamfer, chamfer_loss, f_score, hausdorff


def clouds(*shapes, seed=0, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype) for shape in shapes]


def by_definition(x, y, x_lengths, y_lengths, x_normals, y_normals, p):
    """For each cloud: the distance terms and the normals' cosines of both directions, from the whole matrix."""
    for a, b, n, m, u, v in zip(x, y, x_lengths, y_lengths, x_normals, y_normals, strict=True):
        powers = cdist(a[:n], b[:m], "minkowski", p=p) ** p
        cosines = 1 - cdist(u[:n], v[:m], "cosine")
        rows, columns = powers.argmin(1), powers.argmin(0)
        yield (powers.min(1), powers.min(0)), (cosines[np.arange(n), rows], cosines[columns, np.arange(m)])


@pytest.mark.parametrize("norm", [1, 1.5, 2])
@pytest.mark.parametrize(("point", "batch"), list(itertools.product(["mean", "sum"], ["mean", "sum", None])))
def test_every_reduction_follows_the_definition_on_ragged_clouds(device, norm, point, batch):
    x, y, x_normals, y_normals = clouds((3, 9, 3), (3, 14, 3), (3, 9, 3), (3, 14, 3))
    lengths, weights = ([9, 1, 5], [3, 14, 7]), np.array([0.5, 2.0, 0.0])
    terms = list(by_definition(x, y, *lengths, x_normals, y_normals, norm))
    for single, absolute in itertools.product([False, True], repeat=2):
        over_points = getattr(np, point)
        distance = weights * [sum(map(over_points, each[: 2 - single])) for each, _ in terms]
        normal = weights * [
            sum(over_points(1 - (abs(c) if absolute else c)) for c in e[: 2 - single]) for _, e in terms
        ]
        over_batch = {"mean": lambda each: each.sum() / weights.sum(), "sum": np.sum, None: np.asarray}[batch]
        given = (torch.as_tensor(each).to(device) for each in (x, y, *lengths, x_normals, y_normals, weights))
        found = chamfer_loss(*given, batch, point, norm, single, absolute)
        np.testing.assert_allclose(found[0].cpu(), over_batch(distance), rtol=1e-12)
        np.testing.assert_allclose(found[1].cpu(), over_batch(normal), rtol=1e-12)


@pytest.mark.parametrize("norm", [1, 1.3, 2])
@pytest.mark.parametrize(("size", "columns"), [(1, 1), (40, 3), (700, 3), (300, 20)])
@pytest.mark.parametrize("kind", ["plain", "far", "repeated", "strided"])
def test_each_point_s_term_is_that_of_brute_force(device, norm, size, columns, kind):
    x, y = clouds((2, size, columns), (2, size + 7, columns), dtype=torch.float32, device=device)
    if kind == "far":
        x, y = x + 1e5, y + 1e5
    elif kind == "repeated":
        x, y = x.round(), y.round()
    elif kind == "strided":
        x, y = x.mT.contiguous().mT, y.repeat_interleave(2, 1)[:, ::2]
    terms, _ = chamfer_loss(x, y, batch_reduction=None, point_reduction=None, norm=norm, root=True)
    for cloud in range(2):
        matrix = cdist(x[cloud].cpu().double(), y[cloud].cpu().double(), "minkowski", p=norm)
        np.testing.assert_allclose(terms[0][cloud].cpu(), matrix.min(1), rtol=1e-5)
        np.testing.assert_allclose(terms[1][cloud].cpu(), matrix.min(0), rtol=1e-5)


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("columns", [3, 20])
def test_the_search_for_devices_gives_the_loss_of_the_compiled_trees(device, norm, columns):
    x, y = clouds((3, 70, columns), (3, 90, columns), dtype=torch.float16)
    how = {"x_lengths": [70, 5, 0], "y_lengths": [1, 90, 4], "norm": norm, "batch_reduction": None}
    found, _ = chamfer_loss(x.to(device), y.to(device), **how, kernel="torch")
    torch.testing.assert_close(found.cpu(), chamfer_loss(x, y, **how)[0])


def test_small_and_large_clouds_share_a_batch_on_any_number_of_threads():
    x, y = clouds((4, 900, 3), (4, 800, 3))
    lengths, before, found = ([900, 3, 700, 0], [800, 800, 500, 9]), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(chamfer_loss(x, y, *lengths, batch_reduction=None)[0])
    finally:
        torch.set_num_threads(before)
    parts = zip(x[:3], y[:3], *lengths, strict=False)
    wanted = [chamfer(a[:n], b[:m], symmetric=True, squared=True, exact=True, point_per="row") for a, b, n, m in parts]
    np.testing.assert_allclose(found[0], [*(each.mean.value for each in wanted), 0])
    assert torch.equal(*found)


@pytest.mark.parametrize("norm", [1, 1.5, 2])
@pytest.mark.parametrize("root", [False, True])
def test_gradcheck(device, norm, root):
    given = clouds((2, 4, 2), (2, 3, 2), (2, 4, 2), (2, 3, 2), (2,), device=device)
    given = [each.requires_grad_() for each in (*given[:4], given[4].abs())]

    def loss(x, y, x_normals, y_normals, weights):
        return chamfer_loss(x, y, [4, 2], [3, 3], x_normals, y_normals, weights, norm=norm, root=root)

    assert torch.autograd.gradcheck(loss, given, fast_mode=True)


def test_second_derivatives_and_the_largest_term_pass_gradcheck(device):
    given = [each.requires_grad_() for each in clouds((2, 4, 2), (2, 3, 2), device=device)]
    assert torch.autograd.gradgradcheck(lambda x, y: chamfer_loss(x, y)[0], given, fast_mode=True)
    assert torch.autograd.gradcheck(lambda x, y: chamfer_loss(x, y, point_reduction="max")[0], given, fast_mode=True)
    assert torch.autograd.gradcheck(hausdorff, given, fast_mode=True)


@pytest.mark.parametrize("norm", [1, 1.5, 2])
@pytest.mark.parametrize("root", [False, True])
def test_the_gradient_is_zero_where_points_coincide(device, norm, root):
    x = clouds((1, 5, 3), dtype=torch.float32, device=device)[0].requires_grad_()
    chamfer_loss(x, x.detach().flip(1), norm=norm, root=root)[0].backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_the_gradient_is_the_same_on_every_run_though_many_points_share_a_neighbour(device):
    x, y = clouds((2, 4, 3), (2, 30_000, 3), dtype=torch.float32, device=device)
    gradients = [torch.autograd.grad(chamfer_loss(x.requires_grad_(), y)[0], x)[0] for _ in range(3)]
    assert all(torch.equal(each, gradients[0]) for each in gradients)


def test_padding_changes_neither_the_loss_nor_the_gradient(device):
    x, y = clouds((1, 6, 3), (1, 8, 3), device=device)
    padded = [torch.cat([each, torch.full_like(each, torch.nan)], 1).requires_grad_() for each in (x, y)]
    wanted = sum(chamfer_loss(x.requires_grad_(), y, None, None, x, y))
    found = sum(chamfer_loss(*padded, [6], [8], *padded))
    torch.testing.assert_close(found, wanted)
    wanted_gradient = torch.cat([torch.autograd.grad(wanted, x)[0], torch.zeros_like(x)], 1)
    torch.testing.assert_close(torch.autograd.grad(found, padded[0])[0], wanted_gradient)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_neither_overflows_nor_loses_digits(device, dtype):
    x, y = (1000 * each for each in clouds((2, 50, 3), (2, 60, 3), dtype=dtype, device=device))
    with torch.autocast(device.type, dtype):
        loss, _ = chamfer_loss(x.requires_grad_(), y)
    loss.backward()
    assert (loss.dtype, x.grad.dtype) == (torch.float32, dtype)
    assert loss.item() == pytest.approx(chamfer_loss(x.double(), y.double())[0].item(), rel=1e-6)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("size", [5, 600])
def test_a_point_that_is_not_finite_shows_even_where_it_is_nobody_s_neighbour(device, value, size):
    x, y = clouds((2, size, 3), (2, size, 3), device=device)
    y[1, 2, 0] = value
    loss, _ = chamfer_loss((x + 9).requires_grad_(), y, batch_reduction=None, single_directional=True)
    for each in (loss, hausdorff(x, y, single_directional=True), *f_score(x, y, 0.5)):
        assert each.isnan().tolist() == [False, True]


@pytest.mark.parametrize("shapes", [((2, 0, 3), (2, 4, 3)), ((2, 4, 3), (2, 0, 3)), ((0, 4, 3), (0, 4, 3))])
@pytest.mark.parametrize("point", ["mean", "max"])
def test_nothing_to_measure_is_a_loss_of_zero_that_can_be_differentiated(device, shapes, point):
    x, y = (each.requires_grad_() for each in clouds(*shapes, device=device))
    loss, _ = chamfer_loss(x, y, point_reduction=point)
    loss.backward()
    assert loss.item() == 0
    assert not x.grad.any()


def test_torch_func_finds_the_derivatives_of_autograd(device):
    x, y, weights = clouds((2, 4, 2), (2, 3, 2), (2,), device=device)
    given = x, y, weights.abs()

    def loss(x, y, weights):
        return sum(chamfer_loss(x, y, [4, 2], None, x, y, weights))

    wanted = torch.autograd.functional.jacobian(loss, given)
    for transform in (torch.func.grad, torch.func.jacfwd):
        torch.testing.assert_close(transform(loss, (0, 1, 2))(*given), wanted)


def test_vmap_gives_each_sample_s_gradient_from_one_search(device, capfd):
    xs, y = clouds((2, 3, 5, 2), (2, 4, 2), device=device)
    lengths = torch.tensor([[5, 1, 3], [2, 5, 4]])
    gradient = torch.func.grad(lambda x, lengths: chamfer_loss(x, y, lengths)[0])
    wanted = torch.stack([gradient(xs[:, each], lengths[:, each]) for each in range(3)])
    torch.testing.assert_close(torch.vmap(gradient, 1)(xs, lengths), wanted)
    assert "batching rule" not in capfd.readouterr().err
    with pytest.raises(InputError, match=r"x_lengths\[1\] is 6"):
        torch.vmap(gradient, 1)(xs, lengths + torch.tensor([[0], [1]]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_coordinates_keep_their_digits(device, dtype):
    millimetres = torch.tensor([[[500_000_001, 400_000_000, 3]]], dtype=dtype, device=device)
    moved = millimetres + millimetres.new_tensor([3, 4, 0])
    assert (chamfer_loss(millimetres, moved)[0].item(), hausdorff(millimetres, moved).item()) == (50, 5)
    assert f_score(millimetres, moved, 1).f_score.item() == 0


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_distance_that_float32_holds_is_found_though_its_square_is_out_of_range(device, scale):
    x = torch.tensor([[[3 * scale, 4 * scale]]], device=device, requires_grad=True)
    for found in (hausdorff(x, 0 * x), chamfer_loss(x, 0 * x, root=True, single_directional=True)[0]):
        assert found.item() == pytest.approx(5 * scale, abs=0, rel=1e-6)
        assert torch.autograd.grad(found, x)[0].flatten().tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
def test_lengths_may_have_any_integer_type(dtype):
    x, y = clouds((1, 300, 3), (1, 9, 3))
    torch.testing.assert_close(chamfer_loss(x, y, np.array([200], dtype)), chamfer_loss(x[:, :200], y))


def test_weights_in_a_list_are_not_rounded_to_float32():
    x, y = clouds((1, 4, 3), (1, 4, 3))
    assert chamfer_loss(x, y, weights=[0.1], batch_reduction="sum")[0].item() == pytest.approx(
        0.1 * chamfer_loss(x, y)[0].item(), rel=1e-14
    )


def test_f_score_asks_for_one_threshold():
    with pytest.raises(InputError, match="one number"):
        f_score(*clouds((1, 4, 3), (1, 4, 3)), [0.1, 0.2])


@pytest.mark.slow
def test_compiled_torch_func_finds_the_derivative_too(device):
    x, y, step = clouds((2, 4, 3), (2, 5, 3), (2, 4, 3), device=device)

    def slope(x):
        return torch.func.jvp(lambda x: chamfer_loss(x, y)[0], (x,), (step,))[1]

    torch.testing.assert_close(torch.compile(slope, fullgraph=True, backend="aot_eager")(x), slope(x))


@pytest.mark.slow
def test_steps_that_wait_for_the_device_stay_out_of_cuda_graphs():
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    called = set()

    def recorded(graph, _):
        called.update(node.target for node in graph.graph.nodes if str(node.target).startswith("seatrial."))
        return make_boxed_func(graph)

    x, y = clouds((2, 4, 3), (2, 5, 3))
    compiled = torch.compile(chamfer_loss, fullgraph=True, backend=aot_autograd(fw_compiler=recorded))
    compiled(x.requires_grad_(), y, torch.tensor([4, 2]))[0].backward()
    assert len(called) == 4
    assert [str(op) for op in called if torch.Tag.cudagraph_unsafe not in op.tags] == ["seatrial.take_rows.default"]


def test_weights_of_zero_give_zero():
    assert chamfer_loss(*clouds((2, 3, 3), (2, 3, 3)), weights=torch.zeros(2))[0].item() == 0


def test_pytorch3d_s_clouds_bring_their_lengths_and_normals():
    class Pointclouds:
        def __init__(self, points, lengths):
            self.points_padded = self.normals_padded = lambda: points
            self.num_points_per_cloud = lambda: torch.tensor(lengths)

    x, y = clouds((2, 5, 3), (2, 6, 3))
    found = chamfer_loss(Pointclouds(x, [5, 2]), Pointclouds(y, [1, 6]))
    assert found == chamfer_loss(x, y, [5, 2], [1, 6], x, y)


@pytest.mark.slow
def test_it_compiles_to_one_graph_for_any_size(device):
    compiled = torch.compile(chamfer_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (5, 9):
        x, y = clouds((2, size, 3), (2, 7, 3), device=device)
        given = (x.requires_grad_(), y, torch.tensor([size, 2]), None, x, y, torch.tensor([1.0, 3.0]))
        found, wanted = sum(compiled(*given)), sum(chamfer_loss(*given))
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(wanted, x))
    with pytest.raises(InputError, match=r"x_lengths\[0\] is 10"):
        compiled(x, y, torch.tensor([10, 2]), *given[3:])


def test_the_scores_equal_scipy_s_and_the_definition(device):
    x, y = clouds((3, 40, 3), (3, 50, 3))
    lengths = [40, 10, 1], [50, 50, 20]
    given = x.to(device), y.to(device)
    scores, farthest = f_score(*given, 0.6, *lengths), hausdorff(*given, *lengths)
    squared, _ = chamfer_loss(*given, *lengths, batch_reduction=None, point_reduction="max")
    for cloud, (n, m) in enumerate(zip(*lengths, strict=True)):
        a, b = x[cloud, :n].numpy(), y[cloud, :m].numpy()
        wanted = max(directed_hausdorff(a, b)[0], directed_hausdorff(b, a)[0])
        assert (farthest[cloud].item(), squared[cloud].item()) == pytest.approx((wanted, wanted**2))
        precision, recall = (cdist(a, b).min(1) < 0.6).mean(), (cdist(a, b).min(0) < 0.6).mean()
        harmonic = 2 * precision * recall / (precision + recall or 1)
        assert [each[cloud].item() for each in scores] == pytest.approx([harmonic, precision, recall])


def test_predicting_nothing_is_the_worst_score():
    x, y = clouds((2, 4, 3), (2, 4, 3))
    assert hausdorff(x, y, [0, 0], [4, 0]).tolist() == [torch.inf, 0]
    assert f_score(x, y, 100.0, [0, 4]).f_score.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x": torch.zeros(4, 3)}, r"x\[None\]"),
        ({"x": np.zeros((2, 4, 3))}, "as_tensor"),
        ({"x": torch.zeros(2, 3, 4)}, "Transpose"),
        ({"y": torch.zeros(1, 5, 3)}, "as many clouds"),
        ({"x_lengths": [4, 5]}, r"x_lengths\[1\] is 5"),
        ({"y_lengths": [-1, 5]}, r"y_lengths\[0\] is -1"),
        ({"y_lengths": [1.5, 2]}, "whole numbers"),
        ({"x_lengths": [4]}, "each of 2 clouds"),
        ({"weights": [1.0, -1.0]}, r"weights\[1\]"),
        ({"weights": [torch.nan, 1.0]}, r"weights\[0\]"),
        ({"x_normals": torch.zeros(2, 5, 3)}, "a normal for each point"),
        ({"x_normals": np.zeros((2, 4, 3))}, r"as_tensor\(x_normals\)"),
        ({"x_normals": torch.zeros(2, 4, 3, device="meta")}, "one device"),
        ({"x": [torch.zeros(3, 3), torch.zeros(4, 3)]}, "pad_sequence"),
        ({"x": torch.zeros(2, 4, 3, dtype=torch.complex64)}, "real numbers"),
        ({"norm": 3}, "from 1 to 2"),
        ({"kernel": "cuda"}, "triton"),
        ({"point_reduction": None}, "batch_reduction=None too"),
        ({"point_reduction": "max", "x_normals": torch.zeros(2, 4, 3)}, "no term for normals"),
        ({"batch_reduction": "none"}, "unknown batch_reduction"),
    ],
)
def test_bad_arguments_are_named(changed, message):
    with pytest.raises(InputError, match=message):
        chamfer_loss(**{"x": torch.zeros(2, 4, 3), "y": torch.zeros(2, 5, 3)} | changed)


@pytest.mark.slow
def test_the_example_fits_a_sphere_to_a_shape(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "fit_shape.py"
    words = [sys.executable, script, "--steps", "150"]
    lines = subprocess.run(words, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.splitlines()
    first, last = (float(line.split("F-score ")[1].split(",")[0]) for line in (lines[0], lines[-2]))
    assert first < 0.3 < 0.8 < last
    assert (tmp_path / "fit.png").exists()
