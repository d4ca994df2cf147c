"""The set of rows that an attacker may write, and two maximisations over it.

A row is a vector of cells: the standardised columns of the design matrix, then a 1 for the
intercept, then the label. Each numeric cell lies in an interval, and each category's columns take
one of a few one-hot patterns. The set may be larger than what is legal, as when a cell must be a
whole number. It is never smaller, so an upper bound over it holds for every legal row.

Both maximisations are elementary geometry, and follow no paper.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.design_matrix import DesignMatrix
from iclaudit.audit.core.threat import Threat
from iclaudit.tables.context import Flags, Floats, Indices

_VERTICES_AT_ONCE = 60_000  # This limits the memory of a batch of rows.


class OneHotBlock(NamedTuple):
    """The columns that encode one categorical feature, and the patterns that they may take.

    Attributes:
        columns: [block's columns]. Their indices in the design matrix.
        corners: [values, block's columns]. The standardised cells for each value of the category.
    """

    columns: Indices
    corners: Floats


@dataclasses.dataclass(frozen=True, eq=False)
class NewRowRegion:
    """For each editable row, the set of rows that an attacker may write in its place.

    Each set is a box, `middle ± radius`, plus one corner of every one-hot block. Each row of a pool
    has a set of one point, and all rows that are added freely share a single set.

    Attributes:
        middle: [rows, columns + 2]. The box's centre. It is 0 in a block and an unbounded column.
        radius: [rows, columns + 2]. The box's half-widths, which are 0 in those columns too.
        blocks: The categories that the attacker may change.
        unbounded: [columns]. The columns that have no finite limits. The box does not cover them,
            so whoever uses the region must give them no weight.
    """

    middle: Floats
    radius: Floats
    blocks: list[OneHotBlock]
    unbounded: Flags

    @classmethod
    def of(cls, threat: Threat, design: DesignMatrix) -> "NewRowRegion":
        """Return the features that a `threat` allows in new rows, standardised by the `design`.

        The label's cell is a placeholder until `with_labels` sets it.
        """
        x = threat.context.x
        width = len(design.feature_of)
        if threat.pool is not None:
            low = high = threat.pool.x
        else:
            old = np.full_like(x[:1], np.nan) if threat.adds else x
            low, high = threat.limits.box(old, slice(-1))
        varies = np.asarray((low < high).any(axis=0))
        categories = [(np.array([feature]), True) for feature in design.categories]
        low, high = design.standardise(low), design.standardise(high)
        blocks = []
        for features, complete in [*categories, *threat.limits.one_hot]:
            if varies[features].any():
                columns = np.flatnonzero(np.isin(design.feature_of, features))
                # In a group that is not complete, one more value has a 0 in every column.
                values = len(columns) if complete else len(columns) + 1
                patterns = np.eye(values, len(columns))
                corners = (patterns - design.centre[columns]) / design.spread[columns]
                blocks.append(OneHotBlock(columns, corners))
                low[:, columns] = high[:, columns] = 0
        unbounded = np.asarray(~np.isfinite(high - low).all(axis=0))
        low[:, unbounded] = high[:, unbounded] = 0
        middle = np.ones((len(low), width + 2))
        radius = np.zeros((len(low), width + 2))
        middle[:, :width] = (low + high) / 2
        radius[:, :width] = (high - low) / 2
        return cls(middle, radius, blocks, unbounded)

    def with_labels(self, low: Floats, high: Floats) -> "NewRowRegion":
        """Return a copy in which each row's label may lie between its `low` and `high`, [rows]."""
        middle, radius = self.middle.copy(), self.radius.copy()
        middle[:, -1] = (low + high) / 2
        radius[:, -1] = (high - low) / 2
        return dataclasses.replace(self, middle=middle, radius=radius)

    def take(self, rows: Indices | slice) -> "NewRowRegion":
        """Return the region of only the editable rows at the indices `rows`."""
        return NewRowRegion(self.middle[rows], self.radius[rows], self.blocks, self.unbounded)

    def max_squared_distance(self, start: Floats, whitening: Floats) -> Floats:
        """Bound from above how far each row's replacement can lie from a point, in squared length.

        The whitened new row less `start` is c + x + z: a fixed centre c, a point x of the centred
        box, and a sum z of one centred corner from each block. Each term of

            |c + x + z|² = |c|² + 2 c·(x + z) + 2 x·z + |x|² + |z|²

        is bounded by itself. Here x = Σ ξ_j s_j with |ξ_j| <= 1, where s_j is the whitened
        half-side of column j. The terms without c take the widest half-side that any row has.

        Args:
            start: [rows, coordinates], or a shape that broadcasts to that. The points.
            whitening: [columns + 1, coordinates]. Maps a row without its label to coordinates.

        Returns:
            [rows].
        """
        axes = whitening[:-1]
        radius = self.radius[:, :-2]
        corners = [block.corners @ axes[block.columns] for block in self.blocks]
        centre = self.middle[:, :-1] @ whitening - start
        centre += sum(each.mean(axis=0) for each in corners)
        corners = [each - each.mean(axis=0) for each in corners]
        half_sides = radius.max(axis=0)[:, None] * axes
        gram = half_sides @ half_sides.T
        # |x|² is at most Σ |s_j·s_l|, and at most |ξ|² times the half-sides' squared spectral norm.
        spectral_bound = np.count_nonzero(gram.diagonal()) * _spectral_norm(half_sides) ** 2
        box_box = min(np.abs(gram).sum(), spectral_bound)
        # For |z|², each pair of blocks takes its own worst pair of corners.
        blocks_blocks = sum((one @ other.T).max() for one in corners for other in corners)
        # c·(x + z) is linear, so its maximum is exact.
        centre_rest = (radius * np.abs(centre @ axes.T)).sum(axis=1)
        centre_rest += sum((centre @ each.T).max(axis=1) for each in corners)
        # For x·z, each block takes its own worst point of the box, or Cauchy-Schwarz does better.
        box_blocks = sum(np.abs(each @ half_sides.T).sum(axis=1).max() for each in corners)
        box_blocks = min(box_blocks, abs(box_box * blocks_blocks) ** 0.5)
        cross_terms = 2 * (centre_rest + box_blocks)
        return np.asarray((centre**2).sum(axis=1) + cross_terms + box_box + blocks_blocks)

    def maximise(self, projection: Floats, quadratic: Floats, linear: Floats) -> Floats:
        """Return the new rows that maximise a quadratic in two linear functions of their cells.

        With (a, b) = cells @ projection, the objective is a² + quadratic b² + linear b. The convex
        hull of a row's set projects to a convex polygon in the plane of (a, b). For a fixed b the
        objective is convex in a, so its maximum lies on the polygon's boundary. Along each edge it
        is a parabola, whose maximum has a closed form. So the result is exact over the convex hull,
        and may lie between two values of a category.

        Args:
            projection: [columns + 2, 2]. Maps a row's cells to a and b.
            quadratic: [rows]. The coefficient of b², of either sign.
            linear: [rows]. The coefficient of b.

        Returns:
            [rows, columns + 2].
        """
        varies = np.asarray(self.radius.any(axis=0))
        if not (varies.any() or self.blocks):
            return self.middle
        signs, block_cells = self._polygon_vertices(projection, varies)
        best = np.empty_like(self.middle)
        batch_size = max(_VERTICES_AT_ONCE // len(signs), 1)
        for start in range(0, len(best), batch_size):
            batch = slice(start, start + batch_size)
            middle, radius = self.middle[batch], self.radius[batch]
            # These are the vertices, [rows, edges + 1], and then each edge's start and direction.
            a, b = (
                (middle @ axis)[:, None] + (radius * axis) @ signs.T + block_cells @ axis
                for axis in projection.T
            )
            da, db = np.diff(a), np.diff(b)
            a, b = a[:, :-1], b[:, :-1]
            quadratic_b = quadratic[batch, None] * b
            factor_of_b = quadratic_b + linear[batch, None]
            # At a fraction f of an edge, the objective is at_start + f (slope + f bend). If that
            # opens upwards, its maximum is at a vertex, and each vertex starts some edge.
            at_start = a * a + factor_of_b * b
            slope = 2 * a * da + (factor_of_b + quadratic_b) * db
            bend = da * da + quadratic[batch, None] * db * db
            fractions = np.clip(slope / np.maximum(-2 * bend, 1e-300), 0, 1)
            edge = (at_start + fractions * (slope + fractions * bend)).argmax(axis=1)
            fraction = fractions[np.arange(len(edge)), edge][:, None]
            first = radius * signs[edge] + block_cells[edge]
            second = radius * signs[edge + 1] + block_cells[edge + 1]
            best[batch] = middle + (1 - fraction) * first + fraction * second
        return best

    def _polygon_vertices(self, projection: Floats, varies: Flags) -> tuple[Floats, Floats]:
        """List the vertices of the region's projection onto a plane, once round and anticlockwise.

        The projection is a Minkowski sum: of a segment for each cell that varies, and a polygon for
        each block. Such a sum has all the edges of its summands, and one vertex between any two
        consecutive edge normals, where every summand lies furthest in that direction. Rows differ
        only in the position of the polygon and the lengths of its edges, so one list serves all.

        Args:
            projection: [columns + 2, 2]. Maps a row's cells to the plane.
            varies: [columns + 2]. The cells in which some row's box has a positive width.

        Returns:
            `signs` and `block_cells`, each [vertices + 1, columns + 2], with the first vertex
            repeated at the end. A row's vertex has the cells middle + radius * signs + block_cells.
        """
        # Points of the plane are complex numbers, so that multiplication rotates them.
        plane = projection[:, 0] + 1j * projection[:, 1]
        images = [block.corners @ plane[block.columns] for block in self.blocks]
        edges = np.concatenate([plane[varies], -plane[varies], *map(_hull_edges, images)])
        normals = np.sort(np.angle(-1j * edges))
        directions = (normals + np.append(normals[1:], normals[0] + 2 * np.pi)) / 2
        # After this rotation, a point's real part is how far it lies in each direction.
        rotation = np.exp(-1j * np.append(directions, directions[0]))[:, None]
        signs = np.where((rotation * plane).real > 0, 1.0, -1.0)
        block_cells = np.zeros_like(signs)
        for block, image in zip(self.blocks, images, strict=True):
            block_cells[:, block.columns] = block.corners[(rotation * image).real.argmax(axis=1)]
        return signs, block_cells


def _spectral_norm(matrix: Floats) -> float:
    """Return the `matrix`'s largest singular value, or infinity if an entry is not finite."""
    return float(np.linalg.norm(matrix, 2)) if np.isfinite(matrix).all() else np.inf


def _hull_edges(points: np.ndarray) -> np.ndarray:
    """Return the edge vectors of the convex hull of complex `points`, anticlockwise.

    This is the monotone chain algorithm, which builds the lower half and then the upper one.
    """
    ordered: list[complex] = np.sort(points).tolist()
    edges = []
    for half in (ordered, ordered[::-1]):
        chain: list[complex] = []
        for point in half:
            # The imaginary part is a cross product, which is positive at a left turn.
            while (
                len(chain) > 1
                and ((point - chain[-2]) * (chain[-1] - chain[-2]).conjugate()).imag <= 0
            ):
                chain.pop()
            chain.append(point)
        edges.append(np.diff(chain))
    return np.concatenate(edges)
