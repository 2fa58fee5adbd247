"""Loop IR as text."""

from collections.abc import Iterator, Sequence

from tilewright.lowering import ir
from tilewright.schedule import Annotation, Line
from tilewright.tensor import Expr, expression_text


def function_lines(function: ir.Function) -> tuple[Line, ...]:
    """Each line names the innermost loop that it is, or is in."""
    lines = [Line(0, "", None, f"kernel({', '.join(map(_declared, function.parameters))}):")]
    if function.detour:
        lines.append(Line(1, "", None, "if the data is too uneven for these tiles: run the direct variant, and return"))
    for launch in function.launches:
        blocks, threads = (" × ".join(map(str, sizes)) for sizes in (launch.blocks, launch.threads))
        lines.append(Line(1, launch.stage, None, f"launch {blocks} blocks of {threads} threads:"))
        lines += _lines(launch.body, 2, launch.stage, None)
    return tuple(lines) if function.launches else (*lines, *_lines(function.body, 1, "", None))


def _lines(block: ir.Block, depth: int, stage: str, loop: str | None) -> Iterator[Line]:
    for statement in block:
        match statement:
            case ir.For(var, start, stop, annotation, body, owner, name, limits):
                word = "for" if annotation is Annotation.NONE else annotation
                end = f"min({', '.join(map(str, (stop, *limits)))})" if limits else stop
                yield Line(depth, owner, name, f"{word} {var.name} in {start}..{end}:")
                yield from _lines(body, depth + 1, owner, name)
            case ir.If(condition, then, otherwise):
                yield Line(depth, stage, loop, f"if {condition} >= 0:")
                yield from _lines(then, depth + 1, stage, loop)
                if otherwise:
                    yield Line(depth, stage, loop, "else:")
                    yield from _lines(otherwise, depth + 1, stage, loop)
            case ir.Allocate(buffers, body):
                yield Line(depth, stage, loop, f"allocate {', '.join(map(_declared, buffers))}")
                yield from _lines(body, depth, stage, loop)
            case ir.Prefetch(buffer, byte):
                yield Line(depth, stage, loop, f"prefetch {buffer.name} at byte {byte}")
            case ir.Barrier():
                yield Line(depth, stage, loop, "barrier")
            case ir.Store(targets, values, owner):
                text = f"{loop_expression_text(targets)} = {loop_expression_text(values)}"
                yield Line(depth, owner, loop if owner == stage else None, text)


def loop_expression_text(roots: Sequence[Expr]) -> str:
    return expression_text(roots, _describe)


def _declared(buffer: ir.Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}[{buffer.size}]"


def _describe(node: Expr, children: Sequence[str]) -> str:
    match node:
        case ir.Read(buffer, offset):
            return f"{buffer.name}[{' + '.join([repr(offset), *children])}]"
        case ir.Collective(name, _, number):
            return f"{name}({', '.join([*children, str(number)])})"
        case ir.Index(affine):
            return f"({affine})"
        case ir.Holds(affine):
            return f"({affine} >= 0)"
    raise TypeError(f"{node!r} is not loop IR")
