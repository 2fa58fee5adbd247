"""Planning buffers that a CSV file lists as `id,lower,upper,size`, each live over [lower, upper)."""

import csv
import io
import json
import re
import time
from collections import Counter
from pathlib import Path

from tilewright.errors import UserError
from tilewright.memory.exact import pack_exactly
from tilewright.memory.packing import Block, Problem, pack_greedily
from tilewright.memory.placement import why_this_offset
from tilewright.memory.plan import Buffer, MemoryPlan, Planner, PoolUsage
from tilewright.targets.pools import Pool

_COLUMNS = ("id", "lower", "upper", "size")
_LARGEST = 1 << 50
_UNSUPPORTED = {"alignment": ("", "1"), "gaps": ("",)}
_WHOLE_NUMBER = re.compile(r"[+-]?(\d+|\d{1,3}([, '’\xa0\u202f]\d{3})+|\d{1,3}(\.\d{3}){2,})", re.ASCII)
_ZERO_FRACTION = re.compile(r"[.,]0{1,2}$")


def plan_csv(path: Path, capacity: int | None = None, planner: Planner = "exact", budget: float = 10.0) -> MemoryPlan:
    """The plan, whether or not it fits."""
    started = time.monotonic()
    names, problem = read_problem(path)
    packing = pack_exactly(problem, capacity, budget) if planner == "exact" else pack_greedily(problem)
    pool = Pool("workspace", limit=capacity, alignment=1)
    buffers = tuple(
        Buffer(
            *(name, "activation", pool.name, packing.offsets[n], block.size, block.lower, block.upper, (name,)),
            reason=why_this_offset(problem, packing, n, names),
        )
        for n, (name, block) in enumerate(zip(names, problem.blocks, strict=True))
    )
    usage = PoolUsage(pool, packing.height, packing.lower_bound, problem.peak_time)
    return MemoryPlan(planner, time.monotonic() - started, (), (usage,), buffers)


def read_problem(path: Path) -> tuple[list[str], Problem]:
    try:
        raw = path.read_bytes()
        rows = _rows(raw.decode(json.detect_encoding(raw), errors="replace"))
        names, blocks = [row["id"] for _, row in rows], [_block(line, row) for line, row in rows]
        for name in (name for name, count in Counter(names).items() if count > 1):
            raise UserError(f"several buffers have the id '{name}'; give each its own")
    except OSError as error:
        raise UserError(f"cannot read '{path}': {error.strerror}") from error
    except (UserError, csv.Error) as error:
        raise UserError(f"'{path}': {error}") from error
    return names, Problem(blocks)


def _rows(text: str) -> list[tuple[int, dict[str, str]]]:
    """The rows under the header, with their line numbers. The delimiter is the one that makes a header of some line."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            header = [cell.strip().lower() for cell in row]
            if set(_COLUMNS) <= set(header):
                rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
                return [(line, _named(line, header, cells)) for line, cells in rows if any(cells)]
    raise UserError(f"no line names the columns; start the file with {','.join(_COLUMNS)}")


def _named(line: int, header: list[str], cells: list[str]) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise UserError(f"line {line} has more values than the header has columns; write numbers without separators")
    return dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def _block(line: int, row: dict[str, str]) -> Block:
    for column, harmless in _UNSUPPORTED.items():
        if row.get(column, "") not in harmless:
            raise UserError(f"line {line} uses the column '{column}', which is not supported; remove it")
    lower, upper, size = (_number(line, column, row[column]) for column in _COLUMNS[1:])
    if size < 0 or upper < lower:
        raise UserError(f"line {line} has a negative size or lifetime; a buffer is live from lower until upper")
    return Block(size, lower, upper)


def _number(line: int, column: str, cell: str) -> int:
    digits = _ZERO_FRACTION.sub("", cell)
    if len(cell) > 24 or not _WHOLE_NUMBER.fullmatch(digits):
        raise UserError(f"line {line} has {column} '{cell}'; write a whole number in plain digits")
    number = int(re.sub(r"[^\d-]", "", digits))
    if abs(number) > _LARGEST:
        raise UserError(f"line {line} has {column} {number:,}, and the limit is {_LARGEST:,}; use a larger unit")
    return number
