import numpy as np
import pandas as pd
import pytest
from scipy.stats import ortho_group
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.engines.federation import Client, FederationError, InProcess
from seatrial.engines.federation.transport import decode
from seatrial.federated import Server
from seatrial.federated.multiview import MultiviewClustering, cluster_views, join_clustering
from seatrial.federated.multiview.pairs import borne_out
from seatrial.federated.multiview.party import Party
from seatrial.federated.multiview.server import cluster
from seatrial.federated.multiview.view import View

pytestmark = pytest.mark.filterwarnings("error::seatrial.core.errors.SeatrialWarning", "error::RuntimeWarning")

UNEVEN = np.random.default_rng(1).normal(size=(6, 6)) * 4
EVEN = 7 * np.eye(6)


def view(centres, objects, seed, columns=8):
    """Object i is of kind i modulo the number of centres."""
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(len(objects), columns))
    points[:, : centres.shape[1]] += centres[objects % len(centres)]
    return points @ ortho_group.rvs(columns, random_state=rng)


def orders(*sizes):
    return [np.random.default_rng(place).permutation(size) for place, size in enumerate(sizes)]


def joint(labels, objects, kinds=6):
    """One score over all views' rows, so clusters that are right but named apart score low."""
    return adjusted_rand_score(np.concatenate(objects) % kinds, np.concatenate(list(labels.values())))


def known(objects, keep):
    return [np.where(keep(own), own, np.nan) for own in objects]


def fit(views, ids=None, clusters=6, **settings):
    return MultiviewClustering(clusters, scale=False, **settings).fit(views, ids=ids)


@pytest.mark.parametrize("arrange", [np.sort, np.asarray], ids=["sorted", "shuffled"])
def test_views_of_one_shape_and_any_size_get_the_same_names(arrange):
    objects = [arrange(own % 6) for own in orders(300, 420)]
    model = fit([view(UNEVEN, objects[0], 0), view(UNEVEN, objects[1], 1, columns=11)])
    assert model.confidence_ > 0.8
    assert joint(model.labels_, objects) > 0.97
    assert all(flags.all() for flags in model.aligned_.values())


@pytest.mark.parametrize(
    ("first", "second"),
    [(EVEN, EVEN), (UNEVEN, 0 * EVEN), (UNEVEN, np.random.default_rng(2).normal(size=(6, 6)) * 4)],
    ids=["equidistant", "noise", "unlike"],
)
def test_views_that_cannot_be_matched_say_so(first, second):
    objects = orders(300, 300)
    with pytest.warns(SeatrialWarning, match="is a guess"):
        model = fit([view(first, objects[0], 0), view(second, objects[1], 1)])
    assert model.confidence_ < 0.3
    assert not model.aligned_[1 - model.reference_].any()
    assert len(set(model.labels_[1 - model.reference_])) == 6


def test_a_mirror_symmetry_is_not_taken_for_a_match():
    mirrored = np.array([[-9, 0], [9, 0], [-20, 14], [20, 14], [-6, 33], [6, 33]])
    objects = orders(300, 300)
    with pytest.warns(SeatrialWarning, match="is a guess"):
        model = fit([view(mirrored, own, place) for place, own in enumerate(objects)])
    assert not model.aligned_[1 - model.reference_].any()


def test_three_clusters_without_pairs_have_no_confidence():
    with pytest.warns(SeatrialWarning, match="too little shape"):
        assert fit([view(UNEVEN[:3], own, 0) for own in orders(90, 90)], clusters=3).confidence_ is None


@pytest.mark.parametrize("pairs", [24, 90, 300])
def test_pairs_settle_what_shape_cannot(pairs):
    objects = orders(300, 300)
    model = fit([view(EVEN, own, place) for place, own in enumerate(objects)], known(objects, lambda own: own < pairs))
    assert model.confidence_ > 0.7
    assert joint(model.labels_, objects) > 0.97


def test_views_that_share_no_object_are_joined_through_a_third():
    objects = [np.arange(300), np.arange(200, 500), np.arange(400, 700)]
    model = fit([view(EVEN, own, place) for place, own in enumerate(objects)], objects)
    assert joint(model.labels_, objects) > 0.97
    assert (model.labels_[1][-100:] == model.labels_[2][:100]).all()


def test_pairs_of_some_kinds_do_not_vouch_for_the_others():
    objects = orders(300, 300)
    with pytest.warns(SeatrialWarning, match="too few known pairs"):
        model = fit(
            [view(EVEN, own, place) for place, own in enumerate(objects)], known(objects, lambda own: own % 6 < 5)
        )
    other = 1 - model.reference_
    assert np.mean(model.aligned_[other] == (objects[other] % 6 < 5)) > 0.98
    assert model.confidence_ == model.view_confidence_[other] < 0.5


def test_rows_dealt_to_a_cluster_that_their_view_lacks_are_not_vouched_for():
    labels = np.repeat([0, 1, 2, 3], [100, 100, 40, 4])
    paired = np.concatenate([np.arange(size) < pairs for size, pairs in ((100, 40), (100, 25), (40, 1), (4, 0))])
    kept = borne_out(View("a", [], np.where(paired, np.arange(244), -1), 4), labels)
    assert (kept == (paired | (labels != 2))).all()  # Four rows without a pair are no surprise.


def test_a_noise_view_is_left_out_of_the_fusion():
    objects = np.arange(300)
    with pytest.warns(SeatrialWarning, match='"noise".*noise or the pairing is wrong'):
        model = fit(
            {"a": view(EVEN, objects, 0), "b": view(EVEN, objects, 1), "noise": view(0 * EVEN, objects, 2)},
            aligned=True,
        )
    assert model.confidence_ == model.view_confidence_["noise"] < 0.3
    assert joint(model.labels_, [objects] * 3) > 0.97


def test_shuffled_views_that_are_said_to_be_aligned_are_caught():
    with pytest.warns(SeatrialWarning, match="the pairing is wrong"):
        model = fit([view(UNEVEN, own, place) for place, own in enumerate(orders(300, 300))], aligned=True)
    assert model.confidence_ < 0.3


def test_outliers_constant_columns_and_copies_do_no_harm():
    objects = orders(300, 300)
    first, second = view(UNEVEN, objects[0], 0), view(UNEVEN, objects[1], 1)
    first[:2] *= 100
    second[100:130], objects[1][100:130] = second[:30], objects[1][:30]
    model = fit([first, np.column_stack([second, np.full(300, 0.1)])])
    assert joint(model.labels_, objects) > 0.95


def test_new_rows_are_labelled_by_column_name():
    objects = orders(300, 300)
    frames = {
        name: pd.DataFrame(view(UNEVEN, own, 0)).add_prefix(name) for name, own in zip("ab", objects, strict=True)
    }
    model = clone(MultiviewClustering(6, scale={"a": False, "b": False})).fit(frames)
    assert np.mean(model.predict(frames["b"].iloc[:, ::-1] + 0.05, "b") == model.labels_["b"]) > 0.98
    with pytest.raises(InputError, match='lack "a0"'):
        model.predict(frames["b"], "a")


def test_a_party_too_labels_new_rows_by_column_name():
    frame = pd.DataFrame(view(EVEN, np.arange(120), 0)).add_prefix("x")
    first, second = (Party(name, frame) for name in "ab")
    with pytest.raises(InputError, match="no clusters yet"):
        first.predict(frame)
    cluster_views([first, second], 6, aligned=True)
    assert (first.predict(frame.iloc[:, ::-1]) == first.predict(frame.to_numpy())).all()


def test_fit_predict_passes_the_ids_on():
    objects = orders(120, 120)
    views = [view(EVEN, own, place) for place, own in enumerate(objects)]
    assert joint(MultiviewClustering(6, scale=False).fit_predict(views, ids=objects), objects) > 0.97


def parties(count=2):
    return [
        Party(
            name,
            view(UNEVEN, own, place),
            ids=[f"patient-{one}" if one < 99 else None for one in own],
            scale=False,
        )
        for place, (name, own) in enumerate(zip("abc", orders(*[300] * count), strict=False))
    ]


def arrays_in(value):
    if isinstance(value, dict | list):
        return [array for each in (value.values() if isinstance(value, dict) else value) for array in arrays_in(each)]
    return [np.asarray(value)] if isinstance(value, np.ndarray | float) else []


def uploads(members):
    transport = InProcess([party.client() for party in members], record=True)
    found = cluster(transport, 6)
    assert transport.traffic.bytes_up == sum(len(exchange.reply) for exchange in transport.exchanges)
    return found, [exchange.reply for exchange in transport.exchanges if exchange.client == "a"]


def test_no_row_and_no_id_leaves_a_party():
    """A rotation and a shift change every raw value and no upload, so no upload holds a raw value or an anchor."""
    first, second = parties()
    ids = [f"patient-{one}" if one < 99 else None for one in orders(300)[0]]
    moved = Party("a", view(UNEVEN, orders(300)[0], 0) @ ortho_group.rvs(8, random_state=0) + 50, ids=ids, scale=False)
    sent, sent_moved = uploads([first, second])[1], uploads([moved, second])[1]
    assert not any(b"patient" in reply for reply in sent)
    before, after = (arrays_in([decode(reply) for reply in replies]) for replies in (sent, sent_moved))
    assert sum(array.size for array in before) > 3000
    for one, other in zip(before, after, strict=True):
        np.testing.assert_allclose(np.sort(np.atleast_1d(one)), np.sort(np.atleast_1d(other)), atol=1e-4)


def test_the_id_key_changes_the_hashes_and_no_label(monkeypatch):
    plain, plain_sent = uploads(parties())
    monkeypatch.setenv("SEATRIAL_ID_KEY", "agreed")
    keyed, keyed_sent = uploads(parties())
    assert set(decode(plain_sent[0])["ids"]) & set(decode(keyed_sent[0])["ids"]) == {0}
    assert (plain.views["b"].labels == keyed.views["b"].labels).all()


def failing(party, reply):
    def graphs(_):
        if reply is None:
            raise ConnectionError("unplugged")
        return reply

    return Client(party.name, {**party.client().handlers, "graphs": graphs})


@pytest.mark.parametrize("reply", [None, {"graphs": [{"nearest": 1}]}], ids=["dies", "sends nonsense"])
def test_a_lost_party_leaves_a_result_without_it_or_a_clear_error(reply):
    first, second, third = parties(3)
    with pytest.warns(SeatrialWarning, match='"c" was lost'):
        found = cluster(InProcess([first.client(), second.client(), failing(third, reply)], allow_lost=True), 6)
    assert joint({name: placed.labels for name, placed in found.views.items()}, orders(300, 300)) > 0.97
    with pytest.warns(SeatrialWarning), pytest.raises(FederationError, match='"c" was lost'):
        cluster(InProcess([first.client(), failing(third, reply)], allow_lost=True), 6)


ROWS = view(UNEVEN, np.arange(60), 0)


@pytest.mark.parametrize(
    ("views", "settings", "message"),
    [
        ([ROWS], {}, "two views or more"),
        (ROWS, {}, "a list or a dict"),
        ([ROWS, ROWS[:30]], {}, "view 1: 6 clusters need at least 48 rows"),
        ([ROWS, ROWS[:50]], {"aligned": True}, "same number of rows"),
        ([ROWS, ROWS * 0], {}, "all its rows are the same"),
        ([ROWS, ROWS[np.arange(60) % 3]], {}, "too few of its rows differ"),
        ([ROWS, np.where(ROWS > 0, np.nan, ROWS)], {}, "expected a finite number"),
        ([ROWS, ROWS], {"ids": [range(60), range(59)]}, "one id for each"),
        ([ROWS, ROWS], {"ids": {0: [*range(59), "7.0"]}}, 'rows 7 and 59 have the same id, "7"'),
        ([ROWS, ROWS], {"ids": {"a": range(60)}}, "no view 'a'"),
        ([ROWS, ROWS], {"ids": [range(60)], "aligned": True}, "paired by position"),
        ([ROWS, np.column_stack([ROWS, range(60)])], {}, '"8" looks like an id'),
        ([ROWS, ROWS], {"clusters": 1}, "from 2 to 100"),
    ],
)
def test_bad_input_is_explained(views, settings, message):
    with pytest.raises(InputError, match=message):
        fit(views, **settings)


def test_a_clustering_shows_its_report(displayed):
    objects = orders(120, 120)
    model = fit([view(EVEN, own, place) for place, own in enumerate(objects)], known(objects, lambda own: own < 90))
    result = displayed(model)
    assert result.metrics["paired_share"].value == 0.75
    assert adjusted_rand_score(np.concatenate(objects) % 6, result.tables["labels"].column("cluster")) > 0.97


def test_a_guess_gives_its_caution_and_remedy_in_pythons_words(displayed):
    with pytest.warns(SeatrialWarning, match="is a guess"):
        result = displayed(cluster_views([Party(name, view(EVEN, np.arange(90), 0)) for name in "ab"], 3))
    assert "is a guess" in result.warnings[0]
    assert "`ids`" in result.remedy


def test_a_party_that_joins_gets_its_own_labels(displayed, monkeypatch):
    first, second = parties()
    monkeypatch.setattr(Server, "answer", lambda _, __, own: cluster(InProcess([own, second.client()]), 6).traffic)
    result = displayed(join_clustering(first, Server("9092")))
    assert adjusted_rand_score(orders(300)[0] % 6, result.tables["labels"].column("cluster")) > 0.97
