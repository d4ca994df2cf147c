"""The search for any model, which only ever asks it for predictions.

It finds the shortest working prefix of each ranking, then tries to do with one row fewer by
swapping rows and cells. Queries take turns, and what is tried for one is scored for all.
"""

import dataclasses
import math
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.core.threats import EVERY_THREAT
from iclaudit.audit.search.hill_climbing import HillClimb, take_turns
from iclaudit.audit.search.prefixes import PrefixBisection
from iclaudit.audit.search.probes import InfluenceProbes
from iclaudit.audit.search.rankings import Ranking, rankings
from iclaudit.audit.search.ridge import FitsRidge
from iclaudit.audit.search.surrogate import RidgeSurrogate
from iclaudit.tables.context import Floats

_MOST_REPEATS = 100  # Of edits that were tried before, in a row.
_EDITS_TOGETHER = 16

Attempts = Generator[Edit, Floats, None]
"""Yields edits, and is sent the prediction after each."""


class _Climber:
    """The search for one query."""

    def __init__(self, surrogate: RidgeSurrogate, query: int, ranked: Sequence[Ranking]) -> None:
        self._surrogate = surrogate
        self._question = surrogate.question
        self._query = query
        self._goal = self._question.goal[[query]]
        self._rankings = ranked
        self._random = np.random.default_rng(self._question.seed)
        # The edits that fell short since the last variation, each after its share of the way.
        self._misses: list[tuple[float, Ranking]] = []
        self._climb = HillClimb[Ranking]()

    @property
    def _most(self) -> int:
        return self._question.rows_to_try(self._query)

    @property
    def _best(self) -> Ranking | None:
        hits = self._question.trials.hits[self._query]
        bounds = self._question.bounds(self._query)
        edit, values = hits[-1] if hits else (bounds.edit, bounds.moved)
        if edit is None or values is None:
            return None
        lack = self._goal.side_margins(values)[0]
        sides = [ranking.side for ranking in self._rankings]
        return Ranking(min(sides, key=lambda side: lack[side.position]), edit)

    def steps(self) -> Attempts:
        for ranking in self._rankings:
            yield from self._shorten(ranking)
        for ranking in self._rankings:
            if ranking.uneven and self._best:
                yield from self._scan(ranking)
        while self._rankings and self._most:
            yield from self._gain(*self._variation()[:2])

    def _gain(self, side: Side, edit: Edit) -> Generator[Edit, Floats, float]:
        """The share of the way that an edit goes. It is 1 or more only if the goal is met."""
        edit = edit if len(edit) else self._rankings[0].edit[:1]
        values = (yield edit)[None]
        own = self._goal.shortfall(side, values[0])
        share = 1 - own / max(side.need, self._question.resolution, 1e-300)
        if not math.isfinite(share):
            return -math.inf
        if self._goal.margin(values)[0] <= 0 and self._most < len(edit):
            return max(share, 1.0)
        self._misses.append((share, Ranking(side, edit)))
        return min(share, 0.999)

    def _shorten(self, ranking: Ranking) -> Attempts:
        """Yield prefixes of a `ranking`, until the shortest that works is found."""
        side, edit, *_ = ranking
        # Once some edit works, a ranking that cannot beat it is ruled out in one trial.
        starts_long = self._best and not ranking.dilutes
        first = len(edit) if starts_long else 1 + len(self._question.context) // 50
        bisection = PrefixBisection(first=first, growth=3)
        while (length := bisection.next_length(min(self._most, len(edit)))) is not None:
            gain = yield from self._gain(side, edit[:length])
            can_retreat = bisection.enough is None and length > bisection.too_short + 1
            if gain == -math.inf and can_retreat:  # The refit failed, so take fewer rows.
                bisection.retreat(length)
            else:
                bisection.record(length, works=gain >= 1, progress=gain)

    def _scan(self, ranking: Ranking) -> Attempts:
        """Tries ever shorter prefixes while they come near. A forest does not respond smoothly."""
        for count in range(min(self._most, len(ranking.edit)), 0, -1):
            if (yield from self._gain(ranking.side, ranking.edit[:count])) < 0.6 and count > 4:
                return

    def _variation(self) -> Ranking:
        """A variation on the nearest miss that would beat the best edit."""
        best = self._best
        random = self._random
        climb = self._climb
        if climb.current and len(climb.current.edit) > self._most:
            climb.restart()
        short_enough = [each for each in self._misses if len(each[1].edit) <= self._most]
        improvements = [climb.offer(miss, -share) for share, miss in short_enough]
        climb.count_step(made_progress=any(improvements))
        self._misses = []
        if climb.stale_steps > 40 + 4 * self._most:
            climb = self._climb = HillClimb()
            best = None if random.random() < 0.5 else best
        if best and (not climb.current or random.random() < 0.2):
            # The best edit without one of its rows, most likely a late one.
            gone = int(len(best.edit) * random.random() ** 0.3)
            return Ranking(best.side, best.edit[np.arange(len(best.edit)) != gone])
        base = self._rankings[int(random.integers(len(self._rankings)))]
        base = climb.current or base._replace(edit=base.edit[: self._most])
        if self._question.threat.places_rows and random.random() < 0.7:
            return Ranking(base.side, self._retouched(base.edit))
        return Ranking(base.side, self._swapped(base))

    def _swapped(self, base: Ranking) -> Edit:
        """Swaps some late rows for early unused ones of a ranking. A stale search looks wider."""
        random = self._random
        edit = base.edit
        stale = self._climb.stale_steps
        alike = [each.edit for each in self._rankings if each.side.position == base.side.position]
        donor = alike[random.integers(len(alike))]
        count = int(random.integers(1, len(edit) // 5 + 2 + (stale > 20)))
        lateness = (np.arange(len(edit)) + 1 + stale) * random.random(len(edit))
        kept = edit[np.sort(np.argsort(lateness)[: max(len(edit) - count, 0)])]
        room = self._most - len(kept) if self._best else min(self._most - len(kept), count + 1)
        taken = kept.rows if stale > 10 else edit.rows
        unused = np.flatnonzero(~np.isin(donor.rows, taken))[: 2 * room + 1 + stale // 2]
        if not len(unused):
            return self._retouched(edit) if self._question.threat.places_rows else kept
        return kept + donor[np.sort(random.permutation(unused)[:room])]

    def _retouched(self, edit: Edit) -> Edit:
        """Shakes one editable column, in one row or in all."""
        random = self._random
        column = random.choice(np.flatnonzero(self._question.threat.limits.editable))
        rows = slice(None) if random.random() < 0.3 else random.integers(len(edit))
        cells = edit.cells.copy()
        cells[rows, column] += self._surrogate.spread[column] * random.standard_cauchy() * 1.5
        return self._question.threat.legal(dataclasses.replace(edit, cells=cells))


class RefitSearch(Search):
    cost = 4

    def applies(self, question: Question) -> bool:
        if (
            question.model.traits.rows_in_use
        ):  # No linear fit of a whole store says which rows matter.
            return False
        is_ours = type(question.threat) in EVERY_THREAT
        # For the labels of a linear fit, the searches that know their weights are enough.
        return not (
            isinstance(question.model, FitsRidge)
            and is_ours
            and question.threat.only_changes_labels
        )

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        surrogate = RidgeSurrogate(question)
        trials = question.trials
        measured = InfluenceProbes(surrogate)
        running = {
            query: _Climber(surrogate, query, rankings(surrogate, query, measured)).steps()
            for query in question.unsettled().tolist()
        }
        repeats = dict.fromkeys(running, 0)
        shares_work = question.model.traits.shares_work

        def run(edits: dict[int, Edit], waiting: list[int]) -> dict[int, Floats]:
            # Where work is shared, the queries that wait their turn are scored for free.
            asked = np.array([*edits, *waiting] if shares_work else list(edits))
            for query, edit in edits.items():
                repeats[query] = repeats[query] + 1 if trials.knows(edit, asked) else 0
            values = trials.run(list(edits.values()), asked).values
            return {
                query: values[place, place]
                for place, query in enumerate(edits)
                if repeats[query] <= _MOST_REPEATS
            }

        take_turns(question, running, run, _EDITS_TOGETHER if shares_work else 1)
        yield from trials.proposals()
