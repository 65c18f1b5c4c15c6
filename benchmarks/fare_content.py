"""Audits whose content was not enrolled.

The rule was set on other crops of the small decoder's photographs, and on other folds of Stable Diffusion's.
"""

import numpy as np
from fare_generators import decoded, published, stable_diffusion, tiles
from harness import print_table

from seatrial.core.intervals import share_interval
from seatrial.models.fare import Detector


def _cases(data):
    """Each case's name and its enrolments: the images, the period, and pairs of honest and swapped audits."""

    def small(known, unseen):
        audits = [(decoded("certified", 100, 130, each), decoded("6-bit", 100, 131, each)) for each in unseen]
        return decoded("certified", 1000, 110, known), 4, audits

    yield "small decoder, 2 photographs enrolled", [small("01", "2")]
    yield "small decoder, 3 enrolled", [small("012", "345678")]
    yield "small decoder, 6 enrolled", [small("012345", "678"), small("012678", "345")]
    yield "small decoder, 6 enrolled, and one of them audited", [small("012345", "2345"), small("012678", "678")]
    own, period, audits = small("012", "345678")
    usual = decoded("certified", 2000, 100), decoded("6-bit", 300, 104)
    for new, familiar in ((10, 190), (100, 50)):
        mixed = [
            [np.concatenate([each[:new], pool[:familiar]]) for each, pool in zip(pair, usual, strict=True)]
            for pair in audits
        ]
        yield f"small decoder, 3 enrolled, {new} new images among {familiar} others", [(own, period, mixed)]
    certified, other = stable_diffusion()
    folds = np.arange(9).reshape(3, 3).T
    yield (
        "Stable Diffusion's decoder, 6 enrolled",
        [
            (
                tiles(np.delete(certified, fold, 0)),
                8,
                [(tiles(certified[[each]]), tiles(other[[each]])) for each in fold],
            )
            for fold in folds
        ],
    )
    # The DDPM's samples have no labels, so they are split by colour and by brightness.
    ddpm, gan, splits = published(data, "ddpm"), published(data, "wgan_gp"), []
    for direction in ([-1, 0, 1], [1, 0, -1], [-1, 2, -1], [1, -2, 1], [1, 1, 1], [-1, -1, -1]):
        own, swapped = (each.mean(axis=(1, 2)) @ direction for each in (ddpm, gan))
        line = np.quantile(own, 0.75)
        splits.append((ddpm[own <= line], 4, [(ddpm[own > line], gan[swapped > line])]))
    yield "the DDPM, without a quarter of its colours", splits


def _outcome(audit):
    return "pass" if audit.alarm_after is None else "no verdict" if audit.content_explains_alarm else "swap"


def content(data):
    """Each audit has a new subject, or one enrolled one. The intervals are over images, for these subjects."""
    rows = []
    for name, enrolments in _cases(data):
        audits = []
        for images, period, pairs in enrolments:
            detector = Detector(period=period, n_jobs=1).fit(images)
            audits += [[*map(detector.verify, pair)] for pair in pairs]
        honest, swapped = zip(*audits, strict=True)
        failed = np.mean([np.mean(each.scores[each.order] > each.threshold) for each in honest])
        rejected = [each.verdicts.count("rejected") / len(each.order) for each in honest]
        share = share_interval(
            sum(each.verdicts.count("rejected") for each in honest), sum(len(each.order) for each in honest)
        )
        tallies = [
            ", ".join(str([*map(_outcome, group)].count(outcome)) for outcome in ("pass", "no verdict", "swap"))
            for group in (honest, swapped)
        ]
        cells = (
            f"{100 * share.value:.1f} ({100 * share.low:.1f} to {100 * share.high:.1f})",
            f"{100 * max(rejected):.0f}",
        )
        rows.append([name, f"{100 * failed:.1f}", *cells, *tallies])
    columns = "past the threshold", "rejected", "at worst", "honest: pass, no verdict, swap", "swapped: the same"
    print_table(["case", *columns], rows)
