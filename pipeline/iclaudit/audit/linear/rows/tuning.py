"""Looks for the settings and shares with which a certificate rules out the most rows.

Nothing here needs to be right for the proof to hold: only `Certificate.check` is believed.
"""

import dataclasses
import functools
import math

import numpy as np

from iclaudit.audit.linear.rows.certificate import Certificate, Scores, Sites
from iclaudit.audit.linear.rows.descent import descend
from iclaudit.tables.context import Floats

_PASSES = 6
_CALLS = 30
_PRECISION = 0.02
_LOGITS = (-7.0, -1.5)


class Tuner:
    def __init__(self, certificate: Certificate) -> None:
        self._certificate, self._base = certificate, certificate.base
        self._threat, self._settings = certificate.threat, certificate.start()
        self._weights = np.ones(len(certificate.sites.count))
        self._scores: Scores | None = None
        scales = np.append(np.full(len(self._settings) - 1, self._settings[-2]), 10)
        self._fresh = np.diag(scales**2) / (30 * certificate.need)
        self._inverse = self._fresh

    def too_few(self, known: int, most: int, start: int) -> int:
        """The most rows that are proved too few, from `known` to `most`."""
        failed, rows = most + 1, min(max(start, known + 1), most)
        while failed - known > max(1, _PRECISION * known):
            state, shown = (self._weights, self._scores), self._try(rows)
            if shown < rows and known:  # What suits too many rows is a poor start for fewer.
                self._weights, self._scores = state
            known = max(known, int(min(shown, rows)))
            failed = rows if shown < rows else failed
            if failed > most:
                rows = int(min(max(2 * rows, math.sqrt(rows * min(shown, most))), most))
            else:
                rows = max(round(math.sqrt(max(known, 0.5) * failed)), known + 1)
        return known

    def _try(self, rows: int) -> float:
        certificate, shown, before = self._certificate, 0.0, math.inf
        self._inverse = self._inverse + 0.01 * self._fresh
        for passes_left in range(_PASSES)[::-1]:
            sites = self._with_shares(rows, is_new=math.isinf(before))
            scores, bound, count = certificate.check(self._settings, sites, rows)
            shown, self._scores = max(shown, count), scores
            is_slow = (before - bound) * min(passes_left, 3) < bound - certificate.need
            # The shares take a pass to catch up with the settings, so the first may lose ground.
            is_warm = passes_left < _PASSES - (1 if self._threat.adds or rows == 1 else 2)
            if shown >= rows or (is_warm and (is_slow or math.isinf(bound))):
                break
            before = bound
            function = functools.partial(certificate.bound, sites=self._sample(sites), rows=rows)
            self._settings, self._inverse = descend(
                function, self._settings, self._inverse, _CALLS, 0.98 * certificate.need
            )
        return shown

    def _sample(self, sites: Sites) -> Sites:
        """The sites with the highest scores, and ever fewer to stand for those further down."""
        size = 250 if self._threat.places_rows else 1500
        if len(sites.count) <= size:
            return sites
        even = self._scores is None
        order = np.argsort(-sites.share if self._scores is None else -self._scores.value)
        shares = np.linspace(0, 1, size) if even else np.geomspace(0.01, 1.01, size) - 0.01
        edges = np.unique(np.maximum(shares * len(order), np.arange(size)).round().astype(np.intp))
        chosen = np.append(order[(edges[:-1] + edges[1:]) // 2], sites.share.argmax())
        return sites.take(chosen, np.append(np.diff(edges), 1e-9))

    def _with_shares(self, rows: int, *, is_new: bool) -> Sites:
        """The sites with whichever shares give the lowest bound. A new try also picks the logit."""
        sites, margin = self._certificate.sites, self._certificate.tolerance
        if self._threat.places_rows:
            sites = dataclasses.replace(
                sites, new_share=rows * self._base.travel * (1 + margin) + margin
            )
            if self._threat.adds:
                return sites
        even = np.full(len(sites.count), self._base.crowding.even_share(rows))
        choices = [(share + margin) * (1 + margin) for share in (self._reweighed(rows), even)]
        if not self._threat.adds:
            options = [dataclasses.replace(sites, share=s * self._base.kept) for s in choices]
        else:
            outside = 0 if self._base.holds_region else np.inf
            options = [dataclasses.replace(sites, new_share=s + outside) for s in choices]
        logits = [
            self._settings[-1],
            *(_LOGITS if is_new and self._threat.changes_features else ()),
        ]
        trials = [
            (self._certificate.bound(settings, sample, rows)[0], option, settings)
            for option, sample in zip(options, map(self._sample, options), strict=True)
            for settings in (np.append(self._settings[:-1], logit) for logit in logits)
        ]
        _, sites, self._settings = min(trials, key=lambda trial: trial[0])
        return sites

    def _reweighed(self, rows: int) -> Floats:
        """Gershgorin's shares, small for rows with high scores at the cost of the others."""
        crowding, scores, weights = self._base.crowding, self._scores, self._weights
        own = crowding.leverage
        if scores is not None and rows > 1:
            value = np.where(np.isfinite(scores.value), scores.value, 0)
            cut = max(np.partition(value, -rows)[-rows], 0)
            if self._threat.adds:
                weights = np.clip(1 - cut / scores.new_miss**2, 1e-3, 1)
            else:
                lever = np.abs(np.nan_to_num(scores.lever))
                spare = cut - value + np.nan_to_num(scores.gain, posinf=0) * lever**2
                affordable = np.minimum(spare / (spare + lever**2), 0.99) - own
                affordable[~((spare > 0) & (affordable > 0))] = 0
                for _ in range(2):
                    others = crowding.neighbours(weights, rows)
                    chosen = (lever + others) / np.maximum(1 - own, 1e-6)
                    weights = np.fmin(chosen, others / affordable)
        self._weights = weights = np.clip(np.nan_to_num(weights, nan=1.0), 1e-9, 1e9)
        return np.asarray(own + crowding.neighbours(weights, rows) / weights)
