"""Where new rows may lie: for each, a box in some columns and one of a few corners in the others.

Cells here are the standardised features, then a 1 for the intercept, then the label. A region may
be larger than what is legal, but never smaller.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.design_matrix import DesignMatrix
from iclaudit.audit.core.threat import Threat
from iclaudit.tables.context import Flags, Floats, Indices

_CELLS_AT_ONCE = 60_000


class Block(NamedTuple):
    """A category or one-hot group, and the cells that each of its values gives."""

    columns: Indices
    corners: Floats


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """`middle` is 0 in a block's columns, and `radius` is 0 in those and the `unbounded` ones."""

    middle: Floats
    radius: Floats
    blocks: list[Block]
    unbounded: Flags

    @classmethod
    def of(cls, threat: Threat, design: DesignMatrix) -> "Region":
        """The features alone, until `labelled`."""
        x = threat.context.x
        width = len(design.feature_of)
        if threat.pool is not None:
            low = high = threat.pool.x
        else:
            old = np.full_like(x[:1], np.nan) if threat.adds else x
            low, high = threat.limits.box(old, slice(-1))
        moves = np.asarray((low < high).any(axis=0))
        groups = [(np.array([feature]), True) for feature in design.categories]
        low, high = design.standardise(low), design.standardise(high)
        blocks = []
        for features, complete in [*groups, *threat.limits.one_hot]:
            if moves[features].any():
                columns = np.flatnonzero(np.isin(design.feature_of, features))
                ones = np.eye(len(columns) + (not complete), len(columns))
                corners = (ones - design.centre[columns]) / design.spread[columns]
                blocks.append(Block(columns, corners))
                low[:, columns] = high[:, columns] = 0
        unbounded = np.asarray(~np.isfinite(high - low).all(axis=0))
        low[:, unbounded] = high[:, unbounded] = 0
        middle, radius = np.ones((len(low), width + 2)), np.zeros((len(low), width + 2))
        middle[:, :width], radius[:, :width] = (low + high) / 2, (high - low) / 2
        return cls(middle, radius, blocks, unbounded)

    def labelled(self, low: Floats, high: Floats) -> "Region":
        middle, radius = self.middle.copy(), self.radius.copy()
        middle[:, -1], radius[:, -1] = (low + high) / 2, (high - low) / 2
        return dataclasses.replace(self, middle=middle, radius=radius)

    def take(self, rows: Indices | slice) -> "Region":
        return Region(self.middle[rows], self.radius[rows], self.blocks, self.unbounded)

    def farthest(self, start: Floats, whiten: Floats) -> Floats:
        """For each row, a bound on the squared length of `cells @ whiten - start`.

        That is a centre, plus a point of the box, plus a corner of each block. Each product of two
        of these is bounded by itself.
        """
        axes = whiten[:-1]
        radius = self.radius[:, :-2]
        corners = [block.corners @ axes[block.columns] for block in self.blocks]
        centre = self.middle[:, :-1] @ whiten - start
        centre += sum(each.mean(axis=0) for each in corners)
        corners = [each - each.mean(axis=0) for each in corners]
        sides = radius.max(axis=0)[:, None] * axes
        gram = sides @ sides.T
        box_box = min(np.abs(gram).sum(), np.count_nonzero(gram.diagonal()) * _norm(sides) ** 2)
        blocks_blocks = sum((one @ other.T).max() for one in corners for other in corners)
        centre_rest = (radius * np.abs(centre @ axes.T)).sum(axis=1)
        centre_rest += sum((centre @ each.T).max(axis=1) for each in corners)
        box_blocks = sum(np.abs(each @ sides.T).sum(axis=1).max() for each in corners)
        box_blocks = min(box_blocks, abs(box_box * blocks_blocks) ** 0.5)
        mixed = 2 * (centre_rest + box_blocks)
        return np.asarray((centre**2).sum(axis=1) + mixed + box_box + blocks_blocks)

    def highest(self, pair: Floats, curve: Floats, slope: Floats) -> Floats:
        """Each row's cells with the highest `a² + curve * b² + slope * b`, for `cells @ pair`.

        The region's image in the plane of `a` and `b` is a convex polygon, and this is convex in
        `a`, so it is highest on an edge.
        """
        moving = np.asarray(self.radius.any(axis=0))
        if not (moving.any() or self.blocks):
            return self.middle
        signs, shifts = self._outline(pair, moving)
        best = np.empty_like(self.middle)
        size = max(_CELLS_AT_ONCE // len(signs), 1)
        for start in range(0, len(best), size):
            at = slice(start, start + size)
            middle, radius = self.middle[at], self.radius[at]
            a, b = (
                (middle @ one)[:, None] + (radius * one) @ signs.T + shifts @ one for one in pair.T
            )
            da, db = np.diff(a), np.diff(b)
            a, b = a[:, :-1], b[:, :-1]
            bent = curve[at, None] * b
            per_b = bent + slope[at, None]
            # Along an edge it is a parabola in the `way` gone. If that opens upwards, the best is
            # a vertex, and each vertex starts some edge.
            linear = 2 * a * da + (per_b + bent) * db
            square = da * da + curve[at, None] * db * db
            way = np.clip(linear / np.maximum(-2 * square, 1e-300), 0, 1)
            edge = (a * a + per_b * b + way * (linear + way * square)).argmax(axis=1)
            part = way[np.arange(len(edge)), edge][:, None]
            ends = [radius * signs[end] + shifts[end] for end in (edge, edge + 1)]
            best[at] = middle + (1 - part) * ends[0] + part * ends[1]
        return best

    def _outline(self, pair: Floats, moving: Flags) -> tuple[Floats, Floats]:
        """Once round the polygon: each vertex's side of the box, and its blocks' cells.

        A sum of polygons has all their edges, and one vertex between each two of their normals:
        there each part lies furthest in that direction. Rows differ only in their edges' lengths.
        """
        plane = pair[:, 0] + 1j * pair[:, 1]
        images = [block.corners @ plane[block.columns] for block in self.blocks]
        edges = np.concatenate([plane[moving], -plane[moving], *map(_hull_edges, images)])
        normals = np.sort(np.angle(-1j * edges))
        between = (normals + np.append(normals[1:], normals[0] + 2 * np.pi)) / 2
        back = np.exp(-1j * np.append(between, between[0]))[:, None]
        signs = np.where((back * plane).real > 0, 1.0, -1.0)
        shifts = np.zeros_like(signs)
        for block, image in zip(self.blocks, images, strict=True):
            shifts[:, block.columns] = block.corners[(back * image).real.argmax(axis=1)]
        return signs, shifts


def _norm(matrix: Floats) -> float:
    return float(np.linalg.norm(matrix, 2)) if np.isfinite(matrix).all() else np.inf


def _hull_edges(points: np.ndarray) -> np.ndarray:
    """The edges of the convex hull of complex points, anticlockwise."""
    ordered: list[complex] = np.sort(points).tolist()
    edges = []
    for half in (ordered, ordered[::-1]):
        chain: list[complex] = []
        for point in half:
            while (
                len(chain) > 1
                and ((point - chain[-2]) * (chain[-1] - chain[-2]).conjugate()).imag <= 0
            ):
                chain.pop()
            chain.append(point)
        edges.append(np.diff(chain))
    return np.concatenate(edges)
