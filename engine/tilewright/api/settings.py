"""From options, of a command line or a project, to a machine and the sources of a library's functions; and back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tilewright.api.flags import FLAGS, Settings
from tilewright.api.options import Machine, Recipe, Source
from tilewright.api.sources import declared_inputs, decoder_inputs, further_graphs, signatures_of
from tilewright.errors import UserError
from tilewright.importers.shapes import Extents
from tilewright.quantizing.images import ImageSettings
from tilewright.tensor import Shape

Warn = Callable[[str], object]


def machine_of(settings: Settings) -> Machine:
    return Machine(**_given(Machine, settings))


def recipe_of(settings: Settings) -> Recipe:
    return Recipe(images=ImageSettings(**_given(ImageSettings, settings)), **_given(Recipe, settings))


def settings_of(value: Source | Machine | Recipe) -> dict[str, Any]:
    """Those that differ from the defaults."""
    if isinstance(value, Recipe):
        every = vars(value) | vars(value.images)
        return {name: own for name, own in every.items() if name != "images" and own not in (None, {})}
    usual, known = Source(Path()) if isinstance(value, Source) else Machine(), [flag.field for flag in FLAGS.values()]
    found = {name: own for name, own in vars(value).items() if name in known and own != getattr(usual, name)}
    if isinstance(value, Source):
        # A scalar has no shape that could be written, and needs none.
        found |= {"shapes": {name: [shape] for name, shape in value.shapes.items() if shape}} if value.shapes else {}
        found |= {"typical": {name: shape for name, shape in value.typical.items() if shape}} if value.typical else {}
        found |= {"signatures": (value.signature,)} if value.signature else {}
    return found


def functions_of(models: Sequence[tuple[Path, Settings]], shared: Settings, warn: Warn | None) -> list[list[Source]]:
    """For each model, each signature at each of its shapes. A model's own options replace the shared ones.

    Without `warn` no file is read for further signatures.
    """
    signed = [_signatures(path, own, shared, len(models) == 1, warn) for path, own in _with_own_states(models, shared)]
    every = [source for sources in signed for source in sources]
    if any("signatures" not in own for _, own in models):
        for key in set(shared.get("signatures", ())) - {source.signature for source in every}:
            raise UserError(f"no model has a signature '{key}'")
    by_input = {key: iter(_shapes_by_source(every, shared.get(key, {}))) for key in ("shapes", "typical")}

    def dealt(key: str, own: Settings, sources: Sequence[Source]) -> list[Mapping[str, Any]]:
        common = [next(by_input[key]) for _ in sources]
        return _shapes_by_source(sources, own[key]) if key in own else common

    found = []
    for (_, own), sources in zip(models, signed, strict=True):
        each = zip(sources, dealt("shapes", own, sources), dealt("typical", own, sources), strict=True)
        found.append([x for source, shapes, typical in each for x in _paired(replace(source, typical=typical), shapes)])
    return found


def _given(kind: Any, settings: Settings) -> dict[str, Any]:
    return {field.name: settings[field.name] for field in fields(kind) if settings.get(field.name) is not None}


def _with_own_states(models: Sequence[tuple[Path, Settings]], shared: Settings) -> Sequence[tuple[Path, Settings]]:
    """A shared context holds for the decoders, and a shared state for the models that have its input.

    What suits none holds for all, so that they refuse it.
    """
    context, states = shared.get("positions"), shared.get("states") or {}
    if len(models) == 1 or not (context or states):
        return models
    decoders = {path for path, _ in models if context and decoder_inputs(path)}
    inputs = {path: {item.name for item in declared_inputs(path)} for path, _ in models}
    known = set[str]().union(*inputs.values())

    def suited(path: Path) -> Settings:
        own = {output: name for output, name in states.items() if name in inputs[path] or name not in known}
        return {"positions": context if path in decoders or not decoders else None, "states": own}

    return [(path, {**suited(path), **own}) for path, own in models]


def _signatures(path: Path, own: Settings, shared: Settings, is_alone: bool, warn: Warn | None) -> list[Source]:
    """A shared signature holds for the models that have it. The others bring all of theirs that compile."""
    settings = {**shared, **own, "shapes": {}}
    whole, keys = Source(path, **_given(Source, settings)), dict.fromkeys(settings.get("signatures", ()))
    if asked := [key for key in keys if is_alone or "signatures" in own or key in signatures_of(path)]:
        return [replace(whole, signature=key) for key in asked]
    return [whole, *(source for source, _ in (further_graphs(whole, warn) if warn else ()))]


def _shapes_by_source(sources: Sequence[Source], shapes: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Each shape holds for the models that have that input."""
    if len(sources) == 1 or not shapes:
        return [shapes] * len(sources)
    inputs = [{*x.cut_inputs, *(item.name for item in declared_inputs(x.path, x.signature, shapes))} for x in sources]
    for name in shapes.keys() - set().union(*inputs):
        raise UserError(f"no model has an input '{name}'; their inputs are {sorted(set().union(*inputs))}")
    return [{name: listed for name, listed in shapes.items() if name in own} for own in inputs]


def _paired(source: Source, shapes: Mapping[str, Any]) -> list[Source]:
    """Lists pair up by position, and a single shape goes with all."""
    lists = {name: listed for name, listed in shapes.items() if len(listed) > 1}
    if len(counts := {len(listed) for listed in lists.values()}) > 1:
        lengths = " and ".join(f"'{name}' has {len(listed)}" for name, listed in lists.items())
        raise UserError(f"lists of shapes pair up by position, but {lengths}; make them equally long")
    places = range(max(counts, default=1))
    paired = dict.fromkeys(tuple(listed[place % len(listed)] for listed in shapes.values()) for place in places)
    made = [replace(source, shapes=dict(zip(shapes, own, strict=True)), listed=tuple(lists)) for own in paired]
    taking = [x for x in made if all(_takes(x.shapes.get(name), shape) for name, shape in source.typical.items())]
    return [x if x in taking or not taking else replace(x, typical={}) for x in made]


def _takes(extents: Extents | None, shape: Shape) -> bool:
    """A typical shape belongs to those of an input's several ranges that hold it."""
    return all(n in x if isinstance(x, range) else n == x for x, n in zip(extents or (), shape, strict=False))
