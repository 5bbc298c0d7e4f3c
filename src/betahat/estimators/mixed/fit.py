"""A fitted linear mixed model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import polars as pl
from scipy.special import ndtri

from betahat.arrays import Array
from betahat.data.sampling import row_uniforms
from betahat.data.saved import Saved, check_field
from betahat.design.batch import Batch
from betahat.display import Section
from betahat.estimators.linear import squared_error
from betahat.estimators.mixed.checks import mixed_checks
from betahat.estimators.mixed.components import component_table, components
from betahat.estimators.mixed.effects import RandomEffects
from betahat.estimators.mixed.joint_errors import JointErrors
from betahat.estimators.mixed.refitting import Refitter
from betahat.estimators.profiled import ProfiledFit
from betahat.fit.capabilities import (
    NO_LEAST_SQUARES,
    NO_ROWS,
    NO_SCORES,
    GroupEffects,
    KnownGroups,
    Refit,
    Unavailable,
)
from betahat.fit.diagnosis import Diagnosis
from betahat.fit.likelihood import Likelihood
from betahat.fit.multilevel import Multilevel
from betahat.fit.storage import fit_fields
from betahat.formula.syntax import Node
from betahat.linalg.solution import Solution
from betahat.notes import command
from betahat.wording import counted, listing, percent

_LEAST_SHARE = 1e-6  # of an error's variance, that is left to its residual


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixedFit(ProfiledFit):
    """A fit of y = Xβ + Zb + ε.

    Attributes:
        effects: The estimates for each grouping factor, in the formula's order.
        joint: How the errors in two factors' effects go together, for each pair of them.
        variances: The response's variance from the fixed terms, and from the errors.
        profiled: The ends of the `components`' profile intervals, if they were asked for.
        refitter: What solves it again; None for a fit that was loaded.
    """

    saved_as: ClassVar[str] = "lmm"

    effects: tuple[RandomEffects, ...]
    joint: tuple[JointErrors, ...]
    variances: tuple[float, float]
    profiled: Array | None = None
    refitter: Refitter | None = None

    @property
    def abbreviation(self) -> str:
        return "LMM"

    @property
    def random(self) -> Mapping[str, Array]:
        """For each grouping factor, the covariance matrix of a group's effects."""
        return MappingProxyType({each.factor.groups.name: each.original for each in self.effects})

    @cached_property
    def components(self) -> pl.DataFrame:
        """The standard deviations and correlations: `group, term, parameter, estimate`."""
        return component_table(self.effects, self.sigma, self.profiled)

    @property
    def _between(self) -> float:
        return sum(each.mean_variance for each in self.effects)

    @property
    def icc(self) -> float:
        """The groups' share of the variance that the fixed terms leave, averaged over the rows."""
        return self._between / (self._between + self.variances[1])

    @property
    def r2(self) -> float:
        """The fixed terms' share of the variance (Nakagawa and Schielzeth 2013; Johnson 2014)."""
        return self.variances[0] / (sum(self.variances) + self._between)

    @property
    def conditional_r2(self) -> float:
        """The share of the fixed terms and the groups together."""
        return 1 - self.variances[1] / (sum(self.variances) + self._between)

    @property
    def adj_r2(self) -> float:
        """NaN: a mixed model has none."""
        return math.nan

    @cached_property
    def _structure(self) -> dict[str, str]:
        return {
            f"{part.term} | {':'.join(sorted(each.factor.groups.columns))}": (
                "correlated" if part.is_correlation else "random"
            )
            for each in self.effects
            for part in components(each.factor)
        }

    @property
    def parameters(self) -> int:
        return super().parameters + len(self._structure)

    @property
    def likelihood(self) -> Likelihood:
        """As lme4, which compares any two different models by ML."""
        likelihood = self._likelihood(self._structure, df="satterthwaite", profile=False)
        return likelihood._replace(structure=self._structure)

    @property
    def scores(self) -> Unavailable:
        return NO_SCORES.because("the rows of a mixed model are correlated within groups")

    @property
    def least_squares(self) -> Unavailable:
        return NO_LEAST_SQUARES.because(
            "a mixed model has errors at more than one level",
            "Fit it with " + command("lm") + ", with factor(g) in place of each random term.",
        )

    @property
    def refit(self) -> Refit | Unavailable:
        """With the variance components estimated afresh."""
        return Refit(self.refitter.reweighted, squared_error) if self.refitter else NO_ROWS

    @property
    def group_effects(self) -> GroupEffects:
        return GroupEffects(
            "Random effects, as departures from the fixed coefficients",
            lambda: pl.concat(each.table() for each in self.effects),
        )

    @cached_property
    def multilevel(self) -> Multilevel:
        factors, within = tuple(each.variation() for each in self.effects), self.variances[1] ** 0.5
        return Multilevel(factors, within, self.components, self._standardized, self._replicate)

    def _standardized(self, batch: Batch) -> Array:
        """A residual's variance is its error's less its fitted value's."""
        variances, known = self.sigma**2 / batch.weights, self.known_groups(batch)
        loadings = batch.matrix.dot(self.solution.basis).T - known.loadings
        fitted = self.sigma**2 * np.vecdot(loadings, loadings) + known.remaining
        variances = np.maximum(variances - fitted, _LEAST_SHARE * variances)
        return np.asarray(self._errors(batch) / np.sqrt(variances))

    def _refitter(self, purpose: str) -> Refitter:
        self.require_rows(purpose)
        assert self.refitter is not None
        return self.refitter

    def _replicate(self, rng: np.random.Generator) -> tuple[Solution, float]:
        refitter, slopes = self._refitter("A replicate"), np.append(self.solution.theta[:-1], 0)
        effects, seed = [each.drawn(rng) for each in self.effects], int(rng.integers(2**63))

        def response(batch: Batch) -> Array:
            errors = (
                self.sigma * ndtri(row_uniforms(batch.positions(), seed)) / np.sqrt(batch.weights)
            )
            return np.asarray(
                batch.matrix.dot(slopes) + errors + sum(e.added(batch) for e in effects)
            )

        return refitter.afresh(response)

    def own_checks(self) -> Iterator[Diagnosis]:
        refitter = self._refitter("`check`")
        return mixed_checks(self, refitter, self.effects, self._standardized, self.sigma)

    @property
    def effect_inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(n for each in self.effects for n in each.factor.groups.columns))

    @property
    def effect_variables(self) -> tuple[Node, ...]:
        terms = (term for each in self.effects for term in each.factor.terms)
        varying = dict.fromkeys(node for term in terms for node in term.formula.variables)
        return tuple(node for node in varying if node not in self.design.formula.variables)

    def added_effects(self, batch: Batch) -> Array:
        return np.asarray(sum(each.added(batch) for each in self.effects))

    def known_groups(self, batch: Batch) -> KnownGroups:
        parts = zip(*(each.known(batch) for each in self.effects), strict=True)
        known = KnownGroups(*(reduce(np.add, each) for each in parts))
        joint = sum(pair.covariance(self.effects, batch) for pair in self.joint)
        return known._replace(remaining=np.maximum(known.remaining + 2 * joint, 0))

    def smeared_errors(self, batch: Batch) -> Array:
        """With the groups' effects, since a mean is over the population of groups too."""
        return -batch.matrix.dot(self.solution.theta)

    def held_effects(self, batch: Batch) -> Array:
        return np.zeros(batch.n)

    @property
    def error_inputs(self) -> tuple[Node, ...]:
        return (*super().error_inputs, *self.effect_variables)

    @property
    def equal_variances(self) -> bool:
        """Under random intercepts alone, every new group's rows have the same variance."""
        slopes = any(term.terms for each in self.effects for term in each.factor.terms)
        return super().equal_variances and not slopes

    @property
    def has_error_variance(self) -> bool:
        return True

    def error_variance(self, batch: Batch, mean: Array) -> Array | float:
        """The variance of one observation from a new group."""
        if self.equal_variances:
            return self.variances[1] + self._between
        between = sum(each.variance(batch) for each in self.effects)
        return np.asarray(super().error_variance(batch, mean) + between)

    @property
    def statistics(self) -> Mapping[str, Any]:
        names = ("sigma", "icc", "r2", "conditional_r2", "loglik", "aic", "bic")
        return {name: getattr(self, name) for name in names}

    def details(self) -> Iterator[Section]:
        sizes = (
            f"{counted(len(each.factor.groups), 'level')} of {each.factor.groups.name}"
            for each in self.effects
        )
        asked = "" if self.profiled is None else f"; {percent(self.level)} profile intervals"
        yield f"Variance components, from {listing(sizes, quote='')}{asked}"
        yield self.components
        lines = [
            f"Intraclass correlation {self.icc:.4f}",
            f"R² {self.r2:.4f} for the fixed terms (marginal), "
            f"{self.conditional_r2:.4f} with the groups (conditional)",
            self.likelihood.summary,
            *self._overall(),
        ]
        yield "\n".join(lines)

    def to_saved(self) -> dict[str, Any]:
        return super().to_saved() | {
            "effects": [each.to_saved() for each in self.effects],
            "joint": [each._asdict() for each in self.joint],
            "variances": self.variances,
            "profiled": self.profiled,
        }

    def _values(self) -> dict[str, Any]:
        own = {"reml": self.reml, "random": self.random, "components": self.components}
        return super()._values() | own


def from_saved(saved: Saved) -> MixedFit:
    fields = fit_fields(saved)
    solution = fields["solution"]
    effects = tuple(
        RandomEffects.from_saved(part, solution.rank) for part in saved.parts("effects")
    )
    fixed, within = saved.array("variances", 2).tolist()
    check_field(effects and fixed >= 0 and within > 0, "variances")
    check_field(fields["n"] > solution.rank, "n")
    reml = saved.get("reml", bool)
    joint = tuple(JointErrors.from_saved(part, effects) for part in saved.parts("joint"))
    fit = MixedFit(**fields, effects=effects, joint=joint, reml=reml, variances=(fixed, within))
    if "profiled" not in saved:
        return fit
    return replace(fit, profiled=saved.array("profiled", len(fit.components), 2, finite=False))
