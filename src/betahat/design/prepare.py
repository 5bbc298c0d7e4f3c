"""From a formula and data to rows that are ready to fit: find the columns, then learn."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, cast

import polars as pl

from betahat.data.block import Labels
from betahat.data.columns import tidy_text
from betahat.data.levels import Levels
from betahat.data.opening import Data, as_source
from betahat.data.source import Source
from betahat.data.summaries import run
from betahat.design.binomial import event_coding, event_condition, refuse_cbind, times_trials
from betahat.design.factors import factor_levels, learn_all, reference, united_levels
from betahat.design.frame import frame_spec_for
from betahat.design.lagged import Lagged, Timeline, check_lags, with_lags
from betahat.design.rows import Rows, shifted_rows
from betahat.design.weights import FREQUENCY, PRECISION, WeightType
from betahat.errors import BetahatError, suggestion
from betahat.formula import functions
from betahat.formula.absorbed import at_the_bar, effects_of
from betahat.formula.categorical import codings, kinds_as_used, label_codes
from betahat.formula.date_checks import check_date_comparisons
from betahat.formula.design import MOST_COLUMNS, Design, is_categorical
from betahat.formula.evaluate import Learned
from betahat.formula.lags import lags_in
from betahat.formula.learn import learners
from betahat.formula.parser import parse
from betahat.formula.syntax import PI, Node, column_node
from betahat.formula.terms import Formula, expand, sides
from betahat.notes import Advice, Note, command
from betahat.wording import listing

_MOST_SUGGESTED = 10_000


def prepare(
    formula: str | Formula,
    data: Data,
    *,
    weights: str | None = None,
    weight_type: WeightType = PRECISION,
    subset: str | None = None,
    timeline: Timeline | None = None,
    groups: Sequence[str] = (),
    extra: Sequence[str] = (),
    like: Design | None = None,
    extending: Design | None = None,
    most_columns: int = MOST_COLUMNS,
    distribution: str | None = None,
    absorbs: bool = False,
) -> Rows:
    """The rows of a model, with everything that its terms learn fixed.

    Args:
        formula: The formula, as text or expanded.
        data: A file, a table or a source.
        weights: A column or an expression.
        weight_type: What the weights stand for.
        subset: A condition.
        timeline: The time and the groups by which lags are found.
        groups: Columns whose levels are counted, such as clusters. They are no part of `.`.
        extra: Other columns that a row must have in order to be used, such as a time.
        like: A design whose means and knots are reused.
        extending: A design whose means and knots are reused, and whose levels are kept too.
        most_columns: The limit on the model's columns.
        distribution: That of a generalised linear model, whose response is not shifted. A
            "binomial" one may be two labels, or `cbind(events, others)`.
        absorbs: Whether the caller will absorb the effects after a bar. If not, they are refused.
    """
    source, earlier = as_source(data).original, like or extending
    weighting = None if weights is None else column_or_expression("weights", weights, source)
    condition = None if subset is None else column_or_expression("subset", subset, source)
    if not isinstance(formula, Formula):
        named = [weighting.value] if weighting and weighting.form == "name" else []
        formula = expand_on(formula, source, [*groups, *named])
    if formula.random:
        raise formula.random[0].span.error(
            "This is a random term, which only " + command("lmm") + " fits. For a fixed effect "
            "add factor(g); for logic use I()."
        )
    if formula.absorbed and not absorbs:
        fitters = Advice("`lm`, `iv` and `glm`", "`betahat fit` and `betahat iv`")
        raise BetahatError(
            "Only " + fitters + " absorb the effects after a |. Here, add them as terms, such as "
            f"factor({column_node(formula.absorbed[0].columns[0]).code})."
        )
    groups = list(dict.fromkeys([*groups, *(n for e in formula.absorbed for n in e.columns)]))
    slopes = [node for effect in formula.absorbed for node in effect.slopes]
    predictors = formula.variables
    binomial = distribution == "binomial"
    if binomial and formula.response and formula.response.is_call(*functions.FACTORS):
        read = source.select(columns_of([formula.response, *filter(None, [condition])], source))
        formula = formula._replace(response=event_condition(formula.response, condition, read))
    variables = [_response(formula), *predictors, *formula.offsets, *slopes]
    refuse_cbind(variables[binomial and variables[0].is_call("cbind") :])
    counts, weighting = (weighting, None) if weight_type is FREQUENCY else (None, weighting)
    weighting = times_trials(weighting, variables[0])
    nodes = [*variables, *filter(None, (weighting, counts, condition))]
    names = [*columns_of(nodes, source), *groups, *extra]
    if lags := lags_in(nodes):
        timeline = check_lags(source, timeline or Timeline.of(earlier.learned if earlier else {}))
        names += timeline.columns
        if weight_type is FREQUENCY:
            raise BetahatError(
                "A row that is repeated has no single neighbour in time, so lags cannot have "
                "frequency weights. Add the lag to the table as a column."
            )
    source = source.select(names)
    # As labels, a file's 3.1 and 3.10 are two, though as numbers they are one.
    if twins := source.twinned([*_factor_columns(predictors), *groups]):
        source = source.with_labels(dict.fromkeys(twins, ())).select(names)
    timing: Learned = {}
    if lags and timeline:
        source = with_lags(source, lags, timeline)
        timing = source.timeline.as_learned()
    kinds = source.kinds
    check_date_comparisons(nodes, kinds)
    factors = [variable for variable in predictors if is_categorical(variable, kinds)]
    learned: dict[str, tuple[Any, ...]] = {**codings(nodes, source), **label_codes(nodes, source)}
    learned |= {**timing, **(earlier.learned if earlier else {})}
    if binomial and not earlier:
        learned |= event_coding(variables[0], condition, source)
    frame_spec = frame_spec_for(
        variables, set(factors).__contains__, weights=weighting, subset=condition, learned=learned
    )
    frame_spec = frame_spec._replace(
        weight_type=weight_type, frequencies=counts, counted=bool(counts) and not source.repeated
    )
    if groups or extra:
        required = (column_node(name) for name in (*groups, *extra))
        others = (*frame_spec.others, *(node for node in required if node not in variables))
        frame_spec = frame_spec._replace(others=others)
    counted: dict[str, Levels] = {}
    if (calls := learners(nodes)) or factors or groups:
        wanted = list(dict.fromkeys([*factors, *map(column_node, groups)]))
        counted = run(learn_all(calls, learned, frame_spec, wanted, source), source)
    for node in factors:
        if extending and (known := extending.levels.get(node.code)):
            uncounted = Levels(known.values, 0 * known.counts, known.kind)
            counted[node.code] = united_levels(node, [uncounted, counted[node.code]])
    levels = {node.code: factor_levels(node, counted[node.code], source) for node in factors}
    kinds = kinds_as_used(variables, factors, source)
    design = Design(formula, kinds, learned, levels, most_columns)
    by_group = {name: counted[column_node(name).code] for name in groups}
    rows = shifted_rows(source, frame_spec, design, by_group, shift_response=not distribution)
    if frame_spec.counted:  # so that a bad value is named by its row in the user's table
        rows.reduce(lambda batch: batch.frame.row_counts).check_some_used()
    return rows.repeated()


def _factor_columns(variables: Iterable[Node]) -> list[str]:
    """The columns that are given to `factor` as they are."""
    calls = (node.bare() for node in variables if node.bare().is_call(*functions.FACTORS))
    given = (functions.arguments(call)["x"].bare() for call in calls)
    return [node.value for node in given if node.form == "name"]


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
    response, right = sides(tree)
    bar = at_the_bar(right)[1]
    aside = [*aside, *(n for each in (effects_of(bar) if bar else ()) for n in each.columns)]
    taken = {
        *source.index,
        *map(source.resolve, [*aside, *(response.columns() if response else ())]),
    }
    spelled = {source.resolve(node.value): node.value for node in mentioned}
    return expand(text, tuple(spelled.get(n, n) for n in source.names if n not in taken))


@lru_cache(maxsize=256)
def _mentions(text: str) -> tuple[list[Node], bool]:
    """The names in a formula, and whether it has a dot."""
    nodes = list(parse(text).walk())
    levels = {id(part) for node in nodes if (part := reference(node))}
    names = [node for node in nodes if node.form == "name" and id(node) not in levels]
    return names, any(node.form == "dot" for node in nodes)


def _response(formula: Formula) -> Node:
    if formula.response is None:
        raise BetahatError(f"The formula needs a response before the ~, as in y {formula}.")
    if formula.response.is_call(*functions.FACTORS) or functions.basis_width(formula.response):
        raise formula.response.span.error("The response must be one column of numbers.")
    return formula.response


def reading_notes(rows: Rows) -> tuple[list[Note], list[Note]]:
    """Notes on how the request was read: those that are only for the record, and warnings."""
    source, design = rows.source, rows.design
    notes = list(source.notes)
    warnings = []
    if respelled := [f"`{n}` as `{found}`" for n in source.kinds if (found := source.find(n)) != n]:
        notes.append(Note("respelled", f"Read {listing(respelled, quote='')}."))
    notes += _unmatched_labels(rows)
    notes += [source.note] if isinstance(source, Lagged) else []
    for node, text in design.formula.cautions:
        if node.bare().code not in design.levels:
            warnings.append(Note("formula", text))
    return notes, warnings


def _unmatched_labels(rows: Rows) -> Iterator[Note]:
    """A misspelt label in `subset` would otherwise keep or drop rows without a sign."""
    if rows.frame_spec.subset is None or not rows.source.in_memory:
        return
    for test in rows.frame_spec.subset.walk():
        if test.marks not in (("==",), ("!=",), ("%in%",)):
            continue
        column, given = test.children
        if column.form != "name" or rows.source.kinds[column.value] != "text":
            continue
        labels = cast(Labels, rows.source.head(1).columns[column.value]).levels
        for text in (item.value for item in functions.listed(given) if item.form == "text"):
            if not (labels == tidy_text(pl.Series([text]))[0]).any():
                hint = suggestion(text, labels.head(_MOST_SUGGESTED))
                found = f"`subset` names {text!r}, which no row of `{column.label}` has."
                yield Note("unmatched_label", found, hint)
