"""From a formula and data to rows that are ready to fit: find the columns, then learn."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np
import polars as pl

from betahat.data.block import Block, Kind, Labels
from betahat.data.columns import tidy_text
from betahat.data.levels import Levels, Tally, case_twins, text_to_numbers, united
from betahat.data.opening import Data, as_source
from betahat.data.source import ROW_NAMES, Source, block_size
from betahat.data.summaries import Passes, run, together
from betahat.errors import BetahatError, suggestion
from betahat.formula import functions
from betahat.formula.design import MOST_COLUMNS, Design, is_categorical
from betahat.formula.evaluate import evaluate, not_a_number
from betahat.formula.learn import learn, learners
from betahat.formula.parser import parse
from betahat.formula.syntax import PI, Node, column_node
from betahat.formula.terms import Formula, expand, sides
from betahat.model.frame import Census, Framing
from betahat.model.rows import Rows, framing_for, shifted_rows
from betahat.wording import listing

_MOST_SUGGESTED = 10_000


def prepare(
    formula: str | Formula,
    data: Data,
    *,
    weights: str | None = None,
    subset: str | None = None,
    groups: Sequence[str] = (),
    extra: Sequence[str] = (),
    like: Design | None = None,
    extending: Design | None = None,
    most_columns: int = MOST_COLUMNS,
) -> Rows:
    """The rows of a model, with everything that its terms learn fixed.

    Args:
        formula: The formula, as text or expanded.
        data: A file, a table or a source.
        weights: A column or an expression.
        subset: A condition.
        groups: Columns whose levels are counted, such as clusters. They are no part of `.`.
        extra: Other columns that a row must have in order to be used, such as a time.
        like: A design whose means and knots are reused.
        extending: A design whose means and knots are reused, and whose levels are kept too.
        most_columns: The limit on the model's columns.
    """
    source = as_source(data)
    weighting = None if weights is None else column_or_expression("weights", weights, source)
    condition = None if subset is None else column_or_expression("subset", subset, source)
    if not isinstance(formula, Formula):
        named = [weighting.value] if weighting and weighting.form == "name" else []
        formula = expand_on(formula, source, [*groups, *named])
    predictors = formula.variables
    variables = [_response(formula), *predictors, *formula.offsets]
    nodes = [*variables, *filter(None, (weighting, condition))]
    source = source.select([*columns_of(nodes, source), *groups, *extra])
    kinds = source.kinds
    factors = [variable for variable in predictors if is_categorical(variable, kinds)]
    learned = dict(earlier.learned) if (earlier := like or extending) else {}
    framing = framing_for(
        variables, set(factors).__contains__, weights=weighting, subset=condition, learned=learned
    )
    if groups or extra:
        required = (column_node(name) for name in (*groups, *extra))
        others = (*framing.others, *(node for node in required if node not in variables))
        framing = framing._replace(others=others)
    counted: dict[str, Levels] = {}
    if (calls := learners(nodes)) or factors or groups:
        wanted = list(dict.fromkeys([*factors, *map(column_node, groups)]))
        counted = run(_learn_all(calls, learned, framing, wanted, source), source)
    for node in factors:
        if extending and (known := extending.levels.get(node.code)):
            uncounted = Levels(known.values, 0 * known.counts, known.kind)
            counted[node.code] = united_levels(node, [uncounted, counted[node.code]])
    levels = {node.code: _factor_levels(node, counted[node.code], source) for node in factors}
    design = Design(formula, kinds, learned, levels, most_columns)
    by_group = {name: counted[column_node(name).code] for name in groups}
    return shifted_rows(source, framing, design, by_group)


def column_or_expression(option: str, text: str, source: Source) -> Node:
    """An option's value, where a column's bare name needs no backticks."""
    if not isinstance(text, str):
        raise BetahatError(
            f"`{option}` takes a column's name or an expression as text, not a "
            f"{type(text).__name__}. Add the values to the table as a column."
        )
    return column_node(text) if source.find(text) is not None else parse(text)


def columns_of(nodes: Iterable[Node], source: Source) -> list[str]:
    """The columns that `nodes` use. An unknown column or function is an error, with a caret."""
    names = []
    for node in nodes:
        for part in node.walk() if node.children else (node,):
            if part.form == "name":
                if source.find(part.value) is None:
                    raise part.span.error(source.no_column(part.value))
                names.append(part.value)
            elif part.form == "call" and part.value != "c":
                functions.arguments(part)
            elif part.code == PI and PI in source.names:
                raise part.span.error("This could be the number or the column. Rename the column.")
    return names


def expand_on(text: str, source: Source, aside: Sequence[str] = ()) -> Formula:
    """Expand a formula, with `.` standing for the columns not in the response or set `aside`."""
    tree = parse(text)
    mentioned, dotted = _mentions(tree.span.text)
    for node in mentioned:  # even one that is only taken away
        if source.find(node.value) is None:
            raise node.span.error(source.no_column(node.value))
    if not dotted:
        return expand(text)
    response = sides(tree)[0]
    taken = {ROW_NAMES, *map(source.resolve, [*aside, *(response.columns() if response else ())])}
    spelled = {source.resolve(node.value): node.value for node in mentioned}
    return expand(text, tuple(spelled.get(n, n) for n in source.names if n not in taken))


@lru_cache(maxsize=256)
def _mentions(text: str) -> tuple[list[Node], bool]:
    """The names in a formula, and whether it has a dot."""
    nodes = list(parse(text).walk())
    levels = {id(part) for node in nodes if (part := _reference(node))}
    names = [node for node in nodes if node.form == "name" and id(node) not in levels]
    return names, any(node.form == "dot" for node in nodes)


def _reference(node: Node) -> Node | None:
    """The `ref=` of a call of `factor`."""
    ref = functions.arguments(node).get("ref") if node.is_call(*functions.FACTORS) else None
    if ref is not None and ref.columns():
        raise ref.span.error("Put the reference level in quotes.")
    return ref


def _response(formula: Formula) -> Node:
    if formula.response is None:
        raise BetahatError(f"The formula needs a response before the ~, as in y {formula}.")
    if formula.response.is_call(*functions.FACTORS) or functions.basis_width(formula.response):
        raise formula.response.span.error("The response must be one column of numbers.")
    return formula.response


def _learn_all(
    calls: list[Node],
    learned: dict[str, tuple[float, ...]],
    framing: Framing,
    wanted: list[Node],
    source: Source,
) -> Passes[dict[str, Levels]]:
    """Learn the terms and count the levels, in shared passes unless the levels must wait."""
    learning = learn(calls, learned)
    if not wanted or learners([*wanted, *filter(None, (framing.weights, framing.subset))]):
        yield from learning
    else:
        # A learned term has a value wherever its columns do, so they can stand in for it.
        framing = _without_learning(framing)
    jobs: list[Passes[Any]] = [_count(framing, wanted, source.kinds), learning]
    counted, _ = yield from together(jobs)
    return counted


def _without_learning(framing: Framing) -> Framing:
    def stand_ins(node: Node) -> list[Node]:
        if not learners([node]):
            return [node]
        return [part for child in node.children if child.columns() for part in stand_ins(child)]

    numeric = [node for node in framing.numeric if not learners([node])]
    known = set(numeric)
    waiting = [node for node in (*framing.numeric, *framing.others) if node not in known]
    others = [part for node in waiting for part in stand_ins(node) if part not in known]
    return framing._replace(numeric=tuple(numeric), others=tuple(others))


def _count(
    framing: Framing, wanted: list[Node], kinds: Mapping[str, Kind]
) -> Passes[dict[str, Levels]]:
    if not wanted:
        return {}
    tallies, census = yield partial(_tally, framing, wanted)
    census.check_some_used()
    return {
        node.code: tally.levels(node.label, _kind(node, kinds))
        for node, tally in zip(wanted, tallies, strict=True)
    }


def _tally(framing: Framing, wanted: list[Node], block: Block) -> tuple[list[Tally], Census]:
    frame = framing.frame(block)
    for node in wanted:
        if getattr(frame.values[node.code], "ndim", 1) > 1:
            raise node.span.error("A factor must be made from one column.")
    return [Tally.of(frame.values[node.code]) for node in wanted], frame.census


def _kind(variable: Node, kinds: Mapping[str, Kind]) -> Kind:
    inner = variable.bare()
    inner = functions.arguments(inner)["x"].bare() if inner.is_call(*functions.FACTORS) else inner
    if inner.form == "name":
        return kinds[inner.value]
    logical = inner.is_call("is.na") or {inner.value, *inner.marks} & _LOGICAL_MARKS
    return "boolean" if logical else "number"


_LOGICAL_MARKS = {"==", "!=", "<", "<=", ">", ">=", "&", "|", "!", "%in%"}


def united_levels(variable: Node, each: Sequence[Levels]) -> Levels:
    """A factor's levels over several sets of rows."""
    if len({levels.kind == "text" for levels in each}) > 1:
        raise BetahatError(f"`{variable.label}` is text in only some of the rows. Store it alike.")
    return _with_reference(variable, united(each, _reference(variable.bare()) is not None))


def _factor_levels(variable: Node, levels: Levels, source: Source) -> Levels:
    """A factor's levels in order. Text that was not meant as a factor is refused."""
    if len(levels) < 2:
        raise BetahatError(
            f"`{variable.label}` has only the level {levels.labels[0]!r} in the rows used, "
            "so there is nothing to compare. Remove it from the formula."
        )
    if not variable.bare().is_call(*functions.FACTORS):
        _check_text(variable, levels, source)
    return _with_reference(variable, levels)


def _with_reference(variable: Node, levels: Levels) -> Levels:
    """The levels with the variable's `ref=`, if it has one, moved to the front."""
    if (ref := _reference(variable.bare())) is None:
        return levels
    given = np.array([functions.literal(ref)]) if ref.form != "text" else Labels.of(ref.value)
    if (first := int(levels.codes(given)[0])) < 0:
        hint = suggestion(ref.value, levels.labels)
        raise ref.span.error(f"This is not a level of the rows used. {hint}")
    return levels.reordered([first, *(place for place in range(len(levels)) if place != first)])


def _check_text(variable: Node, levels: Levels, source: Source) -> None:
    head = evaluate(variable, source.head(1), {})
    if isinstance(head, Labels) and head.declared:
        return
    remedy = f"If they are meant as separate categories, write factor({variable.code})."
    numeric = ~np.isnan(text_to_numbers(levels.values))
    if not numeric.all() and levels.counts[numeric].sum() > levels.counts[~numeric].sum():
        errors = source.map(partial(_first_word, variable), block_size(1))
        raise BetahatError(f"{next(filter(None, errors))} {remedy.replace('they', 'its values')}")
    if twins := case_twins(levels):
        raise BetahatError(
            f"`{variable.label}` has the levels {listing(map(repr, twins), quote='')}, which "
            f"differ only in letter case or form. Spell them alike. {remedy}"
        )


def _first_word(variable: Node, block: Block) -> BetahatError | None:
    values = evaluate(variable, block, {})
    return not_a_number(variable.label, values, block.start) if isinstance(values, Labels) else None


def reading_notes(rows: Rows) -> tuple[list[str], list[str]]:
    """Notes on how the request was read: those that are only for the record, and warnings."""
    source, design = rows.source, rows.design
    warnings = list(source.cautions)
    notes = [note for note in source.notes if note not in warnings]
    if respelled := [f"`{n}` as `{found}`" for n in source.kinds if (found := source.find(n)) != n]:
        notes.append(f"Read {listing(respelled, quote='')}.")
    notes += _unmatched_labels(rows)
    cautions = design.formula.cautions
    return notes, warnings + [t for node, t in cautions if node.bare().code not in design.levels]


def _unmatched_labels(rows: Rows) -> Iterator[str]:
    """A misspelt label in `subset` would otherwise keep or drop rows without a sign."""
    if rows.framing.subset is None or not rows.source.in_memory:
        return
    for test in rows.framing.subset.walk():
        if test.marks not in (("==",), ("!=",), ("%in%",)):
            continue
        column, given = test.children
        if column.form != "name" or rows.source.kinds[column.value] != "text":
            continue
        labels = cast(Labels, rows.source.head(1).columns[column.value]).levels
        for text in (item.value for item in functions.listed(given) if item.form == "text"):
            if not (labels == tidy_text(pl.Series([text]))[0]).any():
                hint = suggestion(text, labels.head(_MOST_SUGGESTED))
                yield f"`subset` names {text!r}, which no row of `{column.label}` has. {hint}"
