"""Which terms are endogenous, and which are instruments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from betahat.data.source import Source, as_names
from betahat.design.prepare import expand_on
from betahat.errors import BetahatError, suggestion
from betahat.formula.lags import Lag, inputs
from betahat.formula.syntax import column_node
from betahat.formula.terms import Formula, Term, term_name
from betahat.notes import Note, command, option
from betahat.wording import listing


class Roles(NamedTuple):
    """The formula's terms in two parts, and the instruments that it lacks."""

    exogenous: list[Term]
    endogenous: list[Term]
    excluded: list[Term]

    @property
    def of_z(self) -> list[Term]:
        return self.exogenous + self.excluded


def listed_terms(name: str, given: str | Sequence[str], source: Source) -> list[Term]:
    """The terms that an option lists. A column's bare name needs no backticks."""
    terms: list[Term] = []
    for text in as_names(given):
        if source.find(text) is not None:
            terms.append((column_node(text),))
            continue
        formula = expand_on(text if "~" in text else f"~ {text}", source)
        if formula.response or formula.offsets or not formula.intercept or text.strip() == ".":
            raise BetahatError(
                option(name) + f" takes terms such as z or log(z), and not `{text}`."
            )
        terms += formula.terms
    if not terms:
        raise BetahatError(
            option(name) + " needs at least one term. Without any, use " + command("lm") + "."
        )
    return list({frozenset(term): term for term in terms}.values())


def columns_in(term: Term) -> set[str]:
    return {name for variable in term for name in variable.columns()}


def _made_from(term: Term, others: Sequence[Term]) -> bool:
    """Whether a term uses all the columns of one of the others, at the same times."""

    def read(each: Term) -> set[Lag]:
        return {lag for variable in each for lag in inputs(variable)}

    return any(read(other) <= read(term) for other in others)


def sort_terms(formula: Formula, endogenous: list[Term], instruments: list[Term]) -> Roles:
    """Each term's role, once the options agree with the formula."""
    in_formula = {frozenset(term): term for term in formula.terms}
    inner = set(map(frozenset, endogenous))
    responses = [(formula.response,)] if formula.response else []
    for term in endogenous:
        if frozenset(term) not in in_formula:
            raise BetahatError(
                f"The endogenous `{term_name(term)}` is not a term of the formula. "
                + suggestion(term_name(term), map(term_name, formula.terms))
            )
    for term in instruments:
        if frozenset(term) in inner or _made_from(term, responses):
            role = "endogenous" if frozenset(term) in inner else "made from the response"
            raise BetahatError(
                f"`{term_name(term)}` is {role}, so it cannot be an instrument. Remove it."
            )
    if not (outer := [term for term in instruments if frozenset(term) not in in_formula]):
        raise BetahatError(
            f"There are too few instruments: the formula already has "
            f"{listing(map(term_name, instruments))}. An instrument must be left out of it."
        )
    exogenous = [term for key, term in in_formula.items() if key not in inner]
    return Roles(exogenous, [term for key, term in in_formula.items() if key in inner], outer)


def overlooked(roles: Roles) -> Iterator[Note]:
    """A function of an endogenous term is seldom exogenous."""
    if made := [term_name(term) for term in roles.of_z if _made_from(term, roles.endogenous)]:
        yield Note(
            "made_from_endogenous",
            f"Made from an endogenous term, yet taken as exogenous: {listing(made)}.",
            "Unless that is meant, move each to "
            + option("endogenous")
            + " with an instrument of its own, or remove it.",
        )
