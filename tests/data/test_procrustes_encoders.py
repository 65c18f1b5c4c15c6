import numpy as np
import pandas as pd
import pytest
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.distance import cdist

from seatrial.core.errors import InputError
from seatrial.data.procrustes import align

pytestmark = pytest.mark.filterwarnings("ignore::seatrial.core.errors.SeatrialWarning")


def encoded(rows, widths=(72, 100), seed=0):
    """The same items under two encoders, which weigh their traits differently and each add some of their own."""
    random = np.random.default_rng(seed)
    traits = (random.exponential(size=(rows, 64)) - 1) * np.arange(1, 65) ** -0.4

    def encoder(width):
        axes = np.linalg.qr(random.normal(size=(width, 64))).Q.T
        return (traits * random.uniform(0.9, 1.1, 64)) @ axes + 0.08 * random.normal(size=(rows, width))

    return [encoder(width) for width in widths]


@pytest.mark.parametrize("widths", [(72, 100), (100, 72)])
def test_encoders_of_two_widths_are_matched_and_the_map_is_scipys(widths):
    x, y = encoded(300, widths)
    fit = align(x, y[::-1])
    assert fit.trusted
    assert fit.cautions == []
    assert fit.matching.tolist() == list(range(300))[::-1]
    padded = (np.pad(each - each.mean(axis=0), ((0, 0), (0, 100 - each.shape[1]))) for each in (x, y))
    rotation = orthogonal_procrustes(*padded)[0][: widths[0], : widths[1]]
    np.testing.assert_allclose(fit.transform.rotation, rotation, atol=1e-6)
    np.testing.assert_allclose(fit.distances, np.linalg.norm(fit.transform(x) - y, axis=1))
    assert (fit.runner_up > fit.distances).all()


def test_a_few_items_without_a_partner_are_outliers():
    x, y = encoded(308)
    fit = align(x[:300], y[8:])
    assert fit.trusted
    assert np.flatnonzero(fit.outliers).tolist() == list(range(8))
    assert fit.matching[8:].tolist() == list(range(292))


@pytest.mark.parametrize(("rows", "strays"), [(300, 45), (120, 120), (50, 50)])
def test_partly_or_wholly_different_items_are_not_trusted(rows, strays):
    x, y = encoded(rows + strays)
    assert not align(x[:rows], y[strays:]).trusted


@pytest.mark.parametrize("rows", [6, 10, 20])
def test_a_few_unrelated_rows_are_not_confirmed_by_elimination(rows):
    for x, y in np.random.default_rng(0).normal(size=(5, 2, rows, 100)):
        assert align(x, y, pairs=[[0, 0]]).doubt == "few_rows"


def test_encoders_of_different_lengths_are_trusted_only_with_a_scale():
    x, y = encoded(200)
    fixed, scaled = align(3 * x, y), align(3 * x, y, scale=True)
    assert not fixed.trusted
    assert "other units" in fixed.cautions[0]
    assert scaled.trusted
    assert scaled.matching.tolist() == list(range(200))
    assert scaled.transform.scale == pytest.approx(1 / 3, rel=0.1)


@pytest.mark.parametrize(
    ("widths", "options", "message"),
    [((72, 73), {}, "Only embeddings may differ"), ((72, 100), {"reflection": False}, "a mirror image is just a turn")],
)
def test_widths_that_make_no_sense_are_refused(widths, options, message):
    with pytest.raises(InputError, match=message):
        align(*encoded(100, widths), **options)


def test_the_command_maps_new_rows_into_the_wider_space(cli):
    x, y = encoded(350)
    pd.DataFrame({"embedding": list(x[:300])}).to_parquet("old.parquet")
    np.save("new.npy", y[:300])
    np.save("more.npy", x[300:])
    run = cli("procrustes", "old.parquet", "new.npy", "--apply", "more.npy", "--out", "out", "--json")
    assert run.value("trusted") == 1
    assert "from 72 to 100 dimensions" in run.json["headline"]
    assert cdist(np.load("out/applied.npy"), y[300:]).argmin(axis=1).tolist() == list(range(50))
    assert np.load("out/map.npz")["rotation"].shape == (72, 100)
