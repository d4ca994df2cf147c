"""The black-box poisoning search, which needs nothing of a model but its predictions."""

import dataclasses
import math
from collections.abc import Generator, Iterator, Sequence

import numpy as np
from typing_extensions import override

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

# Repeated edits are free, so the budget would never stop a search that has run out of new ones.
_MAX_CONSECUTIVE_REPEATS = 100
_BATCH_SIZE = 16

Attempts = Generator[Edit, Floats, None]
"""A generator that yields edits to try, and is sent the query's prediction after each."""


class _QuerySearch:
    """The black-box search for one query: prefix bisection of each ranking, then hill climbing.

    It never runs the model itself. `attempts` yields each edit and is sent the result, so that the
    edits of several queries can be batched.

    Args:
        surrogate: The ridge fit that stands in for the model of its question.
        query: The query's index.
        ranked: The rankings of poisoned rows to start from.
    """

    def __init__(self, surrogate: RidgeSurrogate, query: int, ranked: Sequence[Ranking]) -> None:
        self._surrogate = surrogate
        self._question = surrogate.question
        self._query = query
        self._goal = self._question.goal[[query]]
        self._rankings = ranked
        self._random = np.random.default_rng(self._question.seed)
        # The edits that have failed since the last mutation, each with its progress.
        self._misses: list[tuple[float, Ranking]] = []
        self._climb = HillClimb[Ranking]()

    @property
    def _max_rows(self) -> int:
        """The length of the longest edit that would improve the query's upper bound."""
        return self._question.rows_to_try(self._query)

    @property
    def _best(self) -> Ranking | None:
        """The shortest successful edit so far, with the side that it meets, or None."""
        hits = self._question.trials.hits[self._query]
        bounds = self._question.bounds(self._query)
        edit, values = hits[-1] if hits else (bounds.edit, bounds.moved)
        if edit is None or values is None:
            return None
        margins = self._goal.side_margins(values)[0]
        sides = [ranking.side for ranking in self._rankings]
        return Ranking(min(sides, key=lambda side: margins[side.position]), edit)

    def attempts(self) -> Attempts:
        """Yield the edits to try on the query, until no shorter attack is possible."""
        for ranking in self._rankings:
            yield from self._bisect_prefixes(ranking)
        for ranking in self._rankings:
            if ranking.is_non_monotone and self._best:
                yield from self._scan_prefixes(ranking)
        while self._rankings and self._max_rows:
            mutant = self._next_mutation()
            yield from self._try_edit(mutant.side, mutant.edit)

    def _try_edit(self, side: Side, edit: Edit) -> Generator[Edit, Floats, float]:
        """Yield an `edit` to be run, and return the share of the way to the goal that it went.

        The share is measured along the `side`. It is at least 1 only if the edit succeeded, and is
        minus infinity if the refit failed. An empty edit is replaced by the top-ranked row.
        """
        if not len(edit):
            edit = self._rankings[0].edit[:1]
        values = (yield edit)[None]
        shortfall = self._goal.shortfall(side, values[0])
        progress = 1 - shortfall / max(side.need, self._question.resolution, 1e-300)
        if not math.isfinite(progress):
            return -math.inf
        # `_max_rows` falls below the edit's length once the trials have accepted it as a success.
        if self._goal.margin(values)[0] <= 0 and self._max_rows < len(edit):
            return max(progress, 1.0)
        self._misses.append((progress, Ranking(side, edit)))
        return min(progress, 0.999)

    def _bisect_prefixes(self, ranking: Ranking) -> Attempts:
        """Yield prefixes of a `ranking`, until the shortest that works is found."""
        side, edit = ranking.side, ranking.edit
        # Once some edit works, a ranking that cannot beat it is ruled out in one trial.
        starts_long = self._best is not None and not ranking.dilutes
        first = len(edit) if starts_long else 1 + len(self._question.context) // 50
        bisection = PrefixBisection(first=first, growth=3)
        while (length := bisection.next_length(min(self._max_rows, len(edit)))) is not None:
            progress = yield from self._try_edit(side, edit[:length])
            can_retreat = bisection.enough is None and length > bisection.too_short + 1
            if progress == -math.inf and can_retreat:  # The refit failed, so take fewer rows.
                bisection.retreat(length)
            else:
                bisection.record(length, works=progress >= 1, progress=progress)

    def _scan_prefixes(self, ranking: Ranking) -> Attempts:
        """Yield ever shorter prefixes of a `ranking`, for as long as they come near the goal.

        This finds what bisection misses on a model that does not respond smoothly, like a forest.
        """
        for length in range(min(self._max_rows, len(ranking.edit)), 0, -1):
            progress = yield from self._try_edit(ranking.side, ranking.edit[:length])
            if progress < 0.6 and length > 4:
                return

    def _next_mutation(self) -> Ranking:
        """Take a step of hill climbing, and return the next edit to try.

        The climb moves to the nearest miss that is shorter than the best attack, and restarts when
        it is stuck. The next edit is a random variation of that miss, or the best attack less a
        row.
        """
        best = self._best
        random = self._random
        climb = self._climb
        if climb.current and len(climb.current.edit) > self._max_rows:
            climb.restart()
        short_enough = [each for each in self._misses if len(each[1].edit) <= self._max_rows]
        improvements = [climb.offer(miss, -progress) for progress, miss in short_enough]
        climb.count_step(made_progress=any(improvements))
        self._misses = []
        if climb.stale_steps > 40 + 4 * self._max_rows:
            climb = self._climb = HillClimb()
            if random.random() < 0.5:  # Half of the restarts begin from a ranking.
                best = None
        if best and (not climb.current or random.random() < 0.2):
            # The power favours the late rows, which were ranked as the least useful.
            removed = int(len(best.edit) * random.random() ** 0.3)
            return Ranking(best.side, best.edit[np.arange(len(best.edit)) != removed])
        ranking = self._rankings[int(random.integers(len(self._rankings)))]
        base = climb.current
        if base is None:
            base = ranking._replace(edit=ranking.edit[: self._max_rows])
        if self._question.threat.places_rows and random.random() < 0.7:
            return Ranking(base.side, self._perturb_column(base.edit))
        return Ranking(base.side, self._swap_rows(base))

    def _swap_rows(self, base: Ranking) -> Edit:
        """Return the `base` edit with some late rows swapped for early unused rows of a ranking.

        The longer the climb has been stuck, the more rows are swapped, and the further down the
        ranking their replacements may come from.
        """
        random = self._random
        edit = base.edit
        stale = self._climb.stale_steps
        donors = [each.edit for each in self._rankings if each.side.position == base.side.position]
        donor = donors[random.integers(len(donors))]
        removals = int(random.integers(1, len(edit) // 5 + 2 + (stale > 20)))
        lateness = (np.arange(len(edit)) + 1 + stale) * random.random(len(edit))
        kept = edit[np.sort(np.argsort(lateness)[: max(len(edit) - removals, 0)])]
        additions = self._max_rows - len(kept)
        if self._best is None:  # Until some attack works, the edit grows by at most one row.
            additions = min(additions, removals + 1)
        taken = kept.rows if stale > 10 else edit.rows
        unused = np.flatnonzero(~np.isin(donor.rows, taken))[: 2 * additions + 1 + stale // 2]
        if not len(unused):
            return self._perturb_column(edit) if self._question.threat.places_rows else kept
        return kept + donor[np.sort(random.permutation(unused)[:additions])]

    def _perturb_column(self, edit: Edit) -> Edit:
        """Return the `edit` with Cauchy noise added to one editable column, in one row or all."""
        random = self._random
        column = random.choice(np.flatnonzero(self._question.threat.limits.editable))
        rows = slice(None) if random.random() < 0.3 else random.integers(len(edit))
        cells = edit.cells.copy()
        cells[rows, column] += self._surrogate.spread[column] * random.standard_cauchy() * 1.5
        return self._question.threat.legal(dataclasses.replace(edit, cells=cells))


class RefitSearch(Search):
    """A black-box attack by heuristic rankings, prefix bisection and randomised hill climbing.

    It ranks rows by their measured influence, by a ridge surrogate and by distance from the query,
    and finds the shortest prefix of each ranking that works. It then swaps rows and perturbs cells
    to do with one row fewer. The queries take turns, and if the model shares work between them, an
    edit that is tried for one is scored for all.
    """

    cost = 4

    @override
    def applies(self, question: Question) -> bool:
        # If each query uses only its nearest rows, a linear fit to all rows cannot say which.
        if question.model.traits.rows_in_use:
            return False
        # For the labels of a linear fit, the searches that know their weights are enough.
        is_built_in = type(question.threat) in EVERY_THREAT
        is_linear = isinstance(question.model, FitsRidge)
        return not (is_linear and is_built_in and question.threat.only_changes_labels)

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        surrogate = RidgeSurrogate(question)
        trials = question.trials
        probes = InfluenceProbes(surrogate)
        searches = {
            query: _QuerySearch(surrogate, query, rankings(surrogate, query, probes)).attempts()
            for query in question.unsettled().tolist()
        }
        repeats = dict.fromkeys(searches, 0)
        shares_work = question.model.traits.shares_work

        def run_batch(edits: dict[int, Edit], waiting: list[int]) -> dict[int, Floats]:
            """Run each query's edit, and return the predictions of the searches that may go on."""
            # Where work is shared, the queries that wait their turn are scored for free.
            queries = np.array([*edits, *waiting] if shares_work else list(edits))
            for query, edit in edits.items():
                repeats[query] = repeats[query] + 1 if trials.knows(edit, queries) else 0
            values = trials.run(list(edits.values()), queries).values
            return {
                query: values[index, index]
                for index, query in enumerate(edits)
                if repeats[query] <= _MAX_CONSECUTIVE_REPEATS
            }

        take_turns(question, searches, run_batch, _BATCH_SIZE if shares_work else 1)
        yield from trials.proposals()
