"""A fit's smearing from its residuals: by group where their spread differs, or not at all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter, itemgetter, methodcaller
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Array, Indices
from betahat.covariance.covariance import Covariance
from betahat.data.summaries import Moments
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.fit.links import Link
from betahat.fit.smearing import MOST_GROUPS, Smearing, sampling_errors
from betahat.fit.support import Extent, two_values
from betahat.formula.design import CodedTerm
from betahat.linalg.groups import GroupSums
from betahat.linalg.solution import Solution

LEAST_ROWS = 5
# Smearing by group does no harm, so it takes less evidence than a refusal does.
_GROUPING_LEVEL, _REFUSAL_LEVEL = 0.05, 0.001
# The bias that matters: in standard errors and, for a refusal, also as a share of the mean.
_BIAS_IN_ERRORS, _BIAS_SHARE = 0.5, 0.05
# This many standard deviations to either side of the mean cut a normal variable into thirds.
_TERCILE = 0.43


class RowPartition(NamedTuple):
    """A division of the rows, within whose parts the residuals' spread is compared."""

    name: str
    parts: int
    codes: Callable[[Batch], Indices]
    membership: Array | None = None


class _Sums(NamedTuple):
    """By part of a split: the rows, Σ|e|, Σe², and two sums of r = y/(its smeared mean) − 1.

    Attributes:
        bias: Σr, less the part that is linear in e: that shows a wrong mean, not a wrong spread.
        noise: Σr².
    """

    n: Array
    size: Array
    square: Array
    bias: Array
    noise: Array

    def p_value(self, design_effect: float) -> float:
        """Levene's (1960) test of equal spread."""
        n, size, square = (each[self.n >= LEAST_ROWS] for each in self[:3])
        if len(n) < 2 or not (within := (square - size**2 / n).sum()) > 0:
            return 1.0
        between, df = (size**2 / n).sum() - size.sum() ** 2 / n.sum(), n.sum() - len(n)
        statistic = max(between, 0) / (len(n) - 1) / (within / df) / design_effect
        return float(special.fdtrc(len(n) - 1, df, statistic))

    def biased(self, share: float) -> bool:
        """Whether smearing moves some part's mean by enough to matter."""
        harmless = np.maximum(_BIAS_IN_ERRORS * np.sqrt(self.noise), share * self.n)
        return bool((abs(self.bias) > harmless)[self.n >= LEAST_ROWS].any())


@dataclass(frozen=True)
class SpreadCheck:
    """A model's residuals, and what their spread is compared across.

    Attributes:
        of: A batch's residuals, on the model's scale.
    """

    rows: Rows
    of: Callable[[Batch], Array]
    link: Link
    terms: Sequence[CodedTerm]
    extents: Mapping[str, Extent]

    def grouping(self, inflation: float = 1.0, perfect: bool = False) -> tuple[RowPartition, str]:
        """The rows that are smeared together, and why no smearing holds, if none does.

        They are all the rows, or each level of the term that their spread differs with most.
        Dependence multiplies the tests' variances by `inflation`.
        """
        fitted, weights, spread, _ = self._overview
        whole = np.append(np.zeros(len(self.rows.shift.by)), 1)[:, None]
        chosen = RowPartition("", 1, lambda batch: np.zeros(batch.n, np.intp), whole)
        if self.link.function == "power" and self.rows.reduce(self._negative):
            return chosen, "a power of a negative value cannot be undone"
        if perfect:
            return chosen, ""
        splits = [*self._terms(), *self._thirds(fitted, weights, spread)]
        tests = self._tests(splits, chosen, np.ones(1), inflation)
        for p_value, split, sums in tests:
            sizeable = split.parts <= MOST_GROUPS and (sums.n[sums.n > 0] >= LEAST_ROWS).all()
            groupable = split.membership is not None and sizeable
            if groupable and p_value < _GROUPING_LEVEL and sums.biased(0):
                chosen = split
                tests = self._tests(splits, split, sums.size / np.maximum(sums.n, 1), inflation)
                break
        for p_value, split, sums in tests:
            if p_value < _REFUSAL_LEVEL and sums.biased(_BIAS_SHARE):
                return chosen, f"their spread differs with {split.name}"
        return chosen, ""

    def means(self, split: RowPartition) -> Array:
        """The means of the link's residual terms: parts × terms."""

        def measure(batch: Batch) -> Array:
            codes, w = split.codes(batch), self.rows.averaging_weights(batch)
            terms = (1, *self.link.residual_terms(self.of(batch)))
            return np.array([np.bincount(codes, row * w, split.parts) for row in terms], float)

        sizes, *sums = self.rows.reduce(measure)
        return np.asarray((sums / np.where(sizes > 0, sizes, 1)).T)

    def _fitted(self, batch: Batch) -> Array:
        return np.asarray(self.rows.response(batch) - self.of(batch))

    def _negative(self, batch: Batch) -> int:
        """The rows in which what is raised to a power is negative."""
        link = self.link
        if link.name not in batch.block.columns:
            return 0
        return int(((batch.column(link.name) - link.origin) / link.unit < 0).sum())

    @cached_property
    def _overview(self) -> tuple[Moments, Moments, Moments, Array]:
        """The fitted values, the weights, the residuals, and the columns' totals."""

        def measure(batch: Batch) -> tuple[Moments, Moments, Moments, Array]:
            totals = batch.matrix.transposed_dot(np.ones(batch.n))
            return (
                Moments(self._fitted(batch)),
                Moments(batch.weights),
                Moments(self.of(batch)),
                totals,
            )

        return self.rows.reduce(measure)

    def _terms(self) -> Iterator[RowPartition]:
        """The terms whose columns mark groups of rows: factors, and numbers with two values."""
        design, shift = self.rows.design, self.rows.shift.by
        n = self._overview[0].n
        for term in self.terms:
            low, high = 0.0, 1.0
            numbers = [node for node in term.variables if node.code not in design.levels]
            if numbers:
                extent = self.extents.get(numbers[0].code)
                if len(term.variables) > 1 or not (extent and two_values(extent, n)):
                    continue
                low, high = extent[:2]
            columns, count = np.array(term.columns), len(term.columns) + 1
            code, membership = np.zeros(len(shift)), None
            code[columns] = np.arange(1, count) / (high - low)
            offsets = (shift[columns] - low) / (high - low)
            if count <= MOST_GROUPS:
                membership = np.zeros((len(shift) + 1, count))
                membership[columns, np.arange(1, count)] = 1 / (high - low)
                membership[-1, 1:] = offsets
                membership[:, 0] = -membership.sum(axis=1)
                membership[-1, 0] += 1
            codes = partial(_level_codes, code, offsets @ np.arange(1, count))
            yield RowPartition(f"`{term.name}`", count, codes, membership)

    def _thirds(self, fitted: Moments, weights: Moments, errors: Moments) -> Iterator[RowPartition]:
        """The low, middle and high values of the fitted value, the weights and each number."""
        numbers: list[tuple[str, Callable[[Batch], Array], Moments | Extent]] = [
            ("the weights", attrgetter("weights"), weights)
        ]
        if fitted.sd > 1e-6 * errors.sd:  # a constant one has rounding error that follows y
            numbers.insert(0, ("the fitted value", self._fitted, fitted))
        numbers += [(f"`{k}`", methodcaller("column", k), v) for k, v in self.extents.items()]
        for name, values, seen in numbers:
            if seen.high > seen.low:
                cuts = seen.mean + _TERCILE * seen.sd * np.array([-1, 1])
                yield RowPartition(name, 3, partial(_bin_codes, values, cuts))

    def _tests(
        self, splits: list[RowPartition], grouping: RowPartition, spreads: Array, inflation: float
    ) -> list[tuple[float, RowPartition, _Sums]]:
        """Each split's p-value, allowing for their number, with the smallest first.

        Each residual is measured against the spread of its own part of the `grouping`.
        """
        link = replace(self.link, origin=0.0, unit=1.0)
        means, typical = self.means(grouping), self._overview[0].mean

        def measure(batch: Batch) -> list[Array]:
            residuals, groups = self.of(batch), grouping.codes(batch)
            size = np.abs(residuals) / np.maximum(spreads, 1e-300)[groups]
            with np.errstate(all="ignore"):
                terms = means[groups].T
                smeared, slope = (link.mean(np.array(typical), terms, k) for k in (0, 1))
                excess = link.inverse(typical + residuals) / smeared - 1
                values = (None, size, size**2, excess - slope / smeared * residuals, excess**2)
            parts = ((split.codes(batch), split.parts) for split in splits)
            return [np.array([np.bincount(c, v, k) for v in values], float) for c, k in parts]

        found = [_Sums(*sums) for sums in self.rows.reduce(measure)] if splits else []
        p_values = [len(splits) * sums.p_value(inflation) for sums in found]
        return sorted(zip(p_values, splits, found, strict=True), key=itemgetter(0))


@dataclass(frozen=True)
class SmearingInputs(SpreadCheck):
    """A fit's residuals, with what the smearing's own error needs."""

    solution: Solution
    covariance: Covariance
    n: int

    def smearing(self) -> Smearing:
        """For each part of the `grouping`."""
        *_, spread, centre = self._overview
        # Dependence inflates the variance of a function of the errors by no more than their own.
        variance = np.square(self.covariance.spread(centre @ self.solution.basis / self.n)).sum()
        independent = spread.sd**2 * (1 - 1 / self.n) / max(self.n - self.solution.rank, 1)
        inflation = max(variance / independent, 1.0) if independent else 1.0
        split, contradiction = self.grouping(inflation, self.solution.perfect)
        return self._within(split, inflation)._replace(contradiction=contradiction)

    def _within(self, split: RowPartition, inflation: float) -> Smearing:
        link, count = self.link, split.parts
        origin = link.residual_terms(np.zeros(1))

        # Fitting shrinks the residuals' variance by this share, as it does in an estimate of σ.
        kept = max(self.n - self.solution.rank, 1) / self.n

        def measure(batch: Batch) -> tuple[Array, Array, Array, Array, Array, Array, GroupSums]:
            codes, residuals = split.codes(batch), self.of(batch)
            terms, restored = (link.residual_terms(residuals / k) - origin for k in (1, kept**0.5))

            w = self.rows.averaging_weights(batch)

            def sums(values: Array) -> Array:
                return np.array([np.bincount(codes, row * w, count) for row in values], float).T

            rows = GroupSums(batch.matrix, w, codes, count)
            with np.errstate(over="ignore", invalid="ignore"):
                products = np.stack([sums(terms * row) for row in terms], axis=1)
                moments = sums(terms), products, sums(terms**3), sums(restored)
                pair = np.array([np.ones(batch.n), residuals, terms[0]])
                return sums(np.array([pair[0], w])), *moments, pair @ pair.T, rows

        weights, *totals, pairs, rows = self.rows.reduce(measure)
        # Under sampling weights a part counts as Kish's (Σw)²/Σw² rows.
        shares = np.divide(
            weights[:, 0], weights[:, 1], out=np.zeros(count), where=weights[:, 1] > 0
        )
        sizes, n = weights[:, 0] * shares, np.maximum(weights[:, 0] * shares, 1)[:, None]
        first, second, third, restored = ((total.T * shares).T for total in totals)
        centres = (rows.matrix().toarray().T * shares[:, None] / n) @ self.solution.basis
        errors, skewness = sampling_errors(first / n, second / n[..., None], third / n)
        free = n * kept / inflation if self.n > self.solution.rank else n * np.nan
        with np.errstate(divide="ignore", invalid="ignore"):
            errors, skewness = errors / np.sqrt(free[..., None]), skewness / np.sqrt(n)
            std_errors = np.linalg.norm(errors, axis=1)
            shortfall = np.where(std_errors > 0, (restored - first) / n / std_errors, 0)
        df = np.fmin(np.maximum(sizes - 1, 1), self.covariance.df_each(centres))
        about_means = pairs[1:, 1:] - np.outer(pairs[0, 1:], pairs[0, 1:]) / self.n
        with np.errstate(all="ignore"):
            correlation = np.nan_to_num(about_means[0, 1] / np.sqrt(about_means.diagonal().prod()))
        assert split.membership is not None
        means = first / n + origin.T
        return Smearing(
            means,
            errors,
            skewness,
            shortfall,
            df,
            centres,
            float(np.clip(correlation, -1, 1)),
            split.membership,
            split.name,
        )


def _level_codes(code: Array, offset: float, batch: Batch) -> Indices:
    return np.rint(batch.matrix.dot(code) + offset).astype(np.intp)


def _bin_codes(values: Callable[[Batch], Array], cuts: Array, batch: Batch) -> Indices:
    return np.searchsorted(cuts, values(batch))
