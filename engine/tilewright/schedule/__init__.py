"""The immutable loop state and the steps that transform it."""

from tilewright.schedule.affine import (
    Affine,
    AffineForms,
    Atom,
    Parameter,
    Product,
    Quotient,
    Remainder,
    atom_axes,
    atom_bounds,
    parameters_in,
)
from tilewright.schedule.nests import Access, Nest, NestLoop, Nests, nest_of
from tilewright.schedule.printing import Line, lines, state_text
from tilewright.schedule.schedule import Schedule, step_from_json, step_text
from tilewright.schedule.stage import Annotation, LoopKind, Role, Scope, Site, below, joined
from tilewright.schedule.state import Body, State, Step, bodies, reads_of
