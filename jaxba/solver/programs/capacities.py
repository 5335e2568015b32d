"""The few sizes that problems are padded to."""

import dataclasses
import math
from typing import NamedTuple

from jaxba.solver.backend.tuning import tuning
from jaxba.solver.factors.layout import tile_size
from jaxba.solver.problem import Factor, Problem


class Rung(NamedTuple):
    """One size of program. Passes over the rows stop at the last chunk that holds any."""

    rows: int
    points: int  # the values of the eliminated variable or, if there is none, of any
    groups: int  # and the values of the other variables
    tile: int
    chunk: int  # in rows


RUNGS = (
    Rung(1024, 512, 16, 16, 512),
    Rung(10_000, 3584, 48, 64, 2560),
    Rung(40_000, 13_312, 128, 64, 6144),
    Rung(160_000, 53_248, 256, 128, 16_384),
    Rung(524_288, 180_224, 512, 128, 32_768),
)
# Beyond this many rows, shapes stay exact: padding would cost memory, and solving takes about as long as compiling.
MOST_ROWS = 2**22
FEW_GROUPS = RUNGS[0].groups
LAST_SMALL_RUNG = 1


def rounded_up(size: int, least: int) -> int:
    """The next of `least`, the powers of two above it, and from eight times `least` on the sizes halfway between.

    A size of 0 or 1 stays as it is, since such a dimension seldom varies.
    """
    if size <= least:
        return size if size <= 1 else least
    power = 1 << (size - 1).bit_length()
    return 3 * power // 4 if 8 * least < size <= 3 * power // 4 else power


class Room(NamedTuple):
    """The padded sizes of one factor."""

    rows: tuple[int, ...]
    groups: int
    tiles: tuple[int, int]  # how many, and the rows in each
    chunk: int  # in tiles, or 0 if a pass takes them all


@dataclasses.dataclass(frozen=True)
class Capacities:
    values: tuple[tuple[str, int], ...]
    factors: tuple[Room, ...]
    rung: int | None  # None if each size was rounded up by itself

    @property
    def is_small(self) -> bool:
        return self.rung is not None and self.rung <= LAST_SMALL_RUNG


def _lowest_rung(problem: Problem, rungs: list[Rung], least: int) -> int | None:
    rows = max((factor.row_shape[0] for factor in problem.factors), default=0)
    grouped = [problem.group_count(factor) for factor in problem.factors if factor.groups is not None]
    points, others = [0], [0, *grouped]
    for variable in problem.variables.values():
        (points if variable.eliminate or not problem.eliminated else others).append(len(variable))
    fits = (rows <= x.rows and max(points) <= x.points and max(others) <= x.groups for x in rungs)
    return next((number for number, fit in enumerate(fits) if fit and number >= least), None)


def capacities(problem: Problem, linear_solver: str, has_wide_rows: bool, least_rung: int = 0) -> Capacities:
    """The sizes of the lowest rung that holds the problem.

    Where padding is dear, each size is rounded up by itself: above the ladder, for grids, for wide factors, and for
    the unknowns of the dense solver.
    """
    rungs = list(RUNGS)
    if linear_solver == "sparse":  # sequences have many images with few observations each
        rungs = [x._replace(groups=4 * x.groups, tile=max(x.tile // 4, 16)) for x in rungs]
    is_plain = not has_wide_rows and not any(factor.grid for factor in problem.factors)
    number = _lowest_rung(problem, rungs, least_rung) if is_plain else None
    rung = None if number is None else rungs[number]

    def reduced(size: int) -> int:
        if not rung:
            return rounded_up(size, FEW_GROUPS // 2)
        if linear_solver == "dense" or size <= 1:
            return rounded_up(size, FEW_GROUPS)
        return rung.groups if problem.eliminated else rung.points

    def eliminated(size: int) -> int:
        runs = (f.row_shape[1] for f in problem.factors if f.grid and problem.eliminated_slot(f))
        block = math.lcm(*(run for run in runs if run < size))
        return rung.points if rung and size > 1 else block * rounded_up(size // block, 128 if block == 1 else 8)

    values = {name: (eliminated if v.eliminate else reduced)(len(v)) for name, v in problem.variables.items()}
    most_rows = max((math.prod(factor.row_shape) for factor in problem.factors), default=0)

    def room(factor: Factor) -> Room:
        count, run = (*factor.row_shape, 1)[:2]
        rows: tuple[int, ...]
        if factor.grid:
            groups = rounded_up(count, FEW_GROUPS // 2)
            tiles = rows = groups, values[str(problem.eliminated)] if problem.blocks_read(factor) == 1 else run
        else:
            sizes = () if not rung else (rung.rows,) if count == most_rows else (rung.groups, rung.points, rung.rows)
            groups = next((size for size in sizes if size >= count), rounded_up(count, 8))
            rows, tiles = (groups,), (groups, 1)
        if factor.groups is not None:
            groups = reduced(problem.group_count(factor))
            size = rung.tile if rung else tile_size(rows[0], groups)
            tiles = (rows[0] + groups * (size - 1)) // size, size
        # A GPU would wait for the host after each chunk.
        chunk = 0 if tuning().few_launches else max((rung or RUNGS[-1]).chunk // tiles[1], 1)
        if not 0 < chunk < tiles[0]:
            return Room(rows, groups, tiles, 0)
        tiles = tiles[0] + -tiles[0] % chunk, tiles[1]
        if factor.groups is None:  # each tile is a group
            rows, groups = (tiles[0], *rows[1:]), tiles[0]
        return Room(rows, groups, tiles, chunk)

    return Capacities(tuple(values.items()), tuple(map(room, problem.factors)), number)
