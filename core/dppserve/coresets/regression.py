"""Linear and logistic regression."""

import numpy as np

from dppserve.coresets.loss import Frame, Loss, Sensitivities
from dppserve.coresets.problem import CoresetProblem
from dppserve.linalg.algebra import factorised, inverse, symmetric_power
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import allocate, map_blocks, report

_NEWTON_STEPS = 20
# The first is for a pilot, for each coefficient. The second just keeps a fit finite when the classes are separable.
_PILOT_RIDGE, _LEAST_RIDGE = 1e-4, 1e-7


class Linear(Loss):
    """Least squares, (y - x · β)². A point is [x, 1, y], or [x, 0, y] with no intercept, and a parameter [β, -1]."""

    @staticmethod
    def frame_for(problem: CoresetProblem) -> Frame:
        """Its last entry is that of the targets."""
        assert problem.targets is not None
        inputs = Frame.of(problem.features, problem.rows, centred=problem.intercept, by_column=True)
        outputs = Frame.of(problem.targets[:, None], centred=problem.intercept, by_column=True)
        return Frame(np.append(inputs.centre, outputs.centre), np.append(inputs.reach, outputs.reach))

    def points(self, items: Indices) -> Floats:
        problem, frame = self.problem, self.frame
        assert problem.targets is not None
        points = frame.rows(problem.features, problem.rows_of(items), spare=2)
        points[:, -2] = problem.intercept
        points[:, -1] = (problem.targets[items] / 2 - frame.centre[-1] / 2) / frame.reach[-1]
        return points

    def sensitivities(self) -> Sensitivities:
        """The leverages of the points times √w. Exact, O(n d²)."""
        values = _leverages(self)
        empty = (values < 1e-150) & (self.problem.weights_of(np.arange(len(values))) > 0)
        values[empty] = 1 / len(values)
        note = f"Rows that are 0 throughout, target included ({empty.sum()}), were given sensitivity 1 / n."
        return Sensitivities(values, (note,) if empty.any() else ())

    def costs(self, points: Floats, trials: Floats) -> Floats:
        residuals = trials @ points.T
        return np.square(residuals, out=residuals)

    def fit(self, points: Floats, weights: Floats) -> Floats:
        rooted = points * np.sqrt(weights)[:, None]
        scales = inverse(np.linalg.norm(rooted[:, :-1], axis=0))
        return np.append(scales * np.linalg.lstsq(rooted[:, :-1] * scales, rooted[:, -1], rcond=1e-12)[0], -1.0)

    def trials(self, points: Floats, weights: Floats, count: int, rng: np.random.Generator) -> Floats:
        """The pilot's fit, moved so as to add 0.04 to 100 times its loss."""
        rooted = points * np.sqrt(weights)[:, None]
        inputs, outputs = rooted[:, :-1], rooted[:, -1]
        whitening = _whitening(inputs)
        fitted = whitening @ (whitening.T @ (inputs.T @ outputs))
        error = max(np.linalg.norm(outputs - inputs @ fitted), 1e-4 * np.linalg.norm(outputs), 1e-50)
        moves = _random_moves(inputs, whitening, error * np.geomspace(0.2, 10, count), rng)
        return np.column_stack([fitted + moves, np.full(count, -1.0)])


class Logistic(Loss):
    """Log loss with an intercept, log(1 + exp(-point · θ)). A point is y [x, 1], with y = ±1."""

    @staticmethod
    def frame_for(problem: CoresetProblem) -> Frame:
        return Frame.of(problem.features, problem.rows, centred=True, by_column=True)

    def points(self, items: Indices) -> Floats:
        assert self.problem.targets is not None
        points = self.frame.rows(self.problem.features, self.problem.rows_of(items), spare=1)
        points[:, -1] = 1.0
        points *= self.problem.targets[items, None]
        return points

    def sensitivities(self) -> Sensitivities:
        """Equal shares of three terms: the root leverage, the same mass for each class, and a pilot fit's gradient.

        The first two bound the sensitivity up to a factor that grows as the classes become separable. The third favours
        the items that decide the fit. O(n d²).
        """
        problem, width = self.problem, len(self.frame.centre) + 1
        assert problem.targets is not None
        weights, classes = problem.weights_of(np.arange(problem.n_items)), (problem.targets > 0).astype(np.int64)
        balanced = weights * inverse(np.bincount(classes, weights).astype(float))[classes]
        fitted = self.fit(*self.pilot(balanced, np.random.default_rng(0)), _PILOT_RIDGE * width)
        roots = np.sqrt(weights * _leverages(self))
        margins = np.concatenate(list(map_blocks("fitting", self._margins, problem.n_items, 16 * width, fitted)))
        values = allocate((problem.n_items,))
        values[:] = sum(term / (term.sum() or 1.0) for term in (roots, balanced, roots * _chance_wrong(margins)))
        return Sensitivities(values)

    def costs(self, points: Floats, trials: Floats) -> Floats:
        margins = trials @ points.T
        return np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0)

    def fit(self, points: Floats, weights: Floats, ridge: float = _LEAST_RIDGE) -> Floats:
        """By Newton's method with halved steps. The `ridge` is on whitened coefficients, so units do not matter."""
        whitening = _whitening(points * np.sqrt(weights)[:, None])
        whitened, fitted = points @ whitening, np.zeros(points.shape[1])

        def loss(coefficients: Floats) -> float:
            return float(self.costs(whitened, coefficients) @ weights + ridge / 2 * coefficients @ coefficients)

        for done in range(_NEWTON_STEPS):
            report("fitting", done, _NEWTON_STEPS)
            wrong = _chance_wrong(whitened @ fitted)
            curved = whitened * np.sqrt(weights * wrong * (1 - wrong))[:, None]
            descent = (weights * wrong) @ whitened - ridge * fitted
            step, before = np.linalg.solve(curved.T @ curved + ridge * np.eye(len(fitted)), descent), loss(fitted)
            while loss(fitted + step) > before:
                step /= 2
            fitted += step
            if step @ descent < 1e-4 * before:
                break
        return whitening @ fitted

    def trials(self, points: Floats, weights: Floats, count: int, rng: np.random.Generator) -> Floats:
        """The pilot's fit, moved so that the logits change by 0.1 to 4. Every third is shrunk first."""
        inputs, kept = points * np.sqrt(weights)[:, None], np.ones((count, 1))
        kept[::3] = rng.random(kept[::3].shape)
        moves = _random_moves(inputs, _whitening(inputs), np.geomspace(0.1, 4, count), rng)
        return kept * self.fit(points, weights, _PILOT_RIDGE * points.shape[1]) + moves

    def _margins(self, start: int, stop: int, fitted: Floats) -> Floats:
        return self.points(np.arange(start, stop)) @ fitted


def _chance_wrong(margins: Floats) -> Floats:
    return 1 / (1 + np.exp(np.minimum(margins, 700)))


def _leverages(loss: Loss) -> Floats:
    n_items, width = loss.problem.n_items, loss.points(np.arange(1)).shape[1]
    whitening = factorised(_rooted_block, n_items, width, loss)[1]
    blocks = map_blocks("sensitivities", _leverage_block, n_items, 16 * width, loss, whitening)
    return np.concatenate(list(blocks), out=allocate((n_items,)))


def _rooted_block(start: int, stop: int, loss: Loss) -> Floats:
    points, weights = loss.points(np.arange(start, stop)), loss.problem.weights
    return points if weights is None else points * np.sqrt(weights[start:stop, None])


def _leverage_block(start: int, stop: int, loss: Loss, whitening: Floats) -> Floats:
    whitened = _rooted_block(start, stop, loss) @ whitening
    return np.einsum("ij,ij->i", whitened, whitened)


def _whitening(inputs: Floats) -> Floats:
    """M (d, d) such that `inputs` @ M has nearly orthonormal columns, whatever the columns' units."""
    scales = inverse(np.linalg.norm(inputs, axis=0))
    scaled = inputs * scales
    return scales[:, None] * symmetric_power(scaled.T @ scaled, -0.5)


def _random_moves(inputs: Floats, whitening: Floats, norms: Floats, rng: np.random.Generator) -> Floats:
    """Changes of the coefficients θ, one a row, that change the predictions `inputs` @ θ by these `norms`.

    Half treat all directions of the predictions alike, and half all columns.
    """
    moves = rng.standard_normal((len(norms), inputs.shape[1]))
    moves[::2] = moves[::2] @ whitening.T
    moves[1::2] *= inverse(np.linalg.norm(inputs, axis=0))
    return moves * (norms * inverse(np.linalg.norm(inputs @ moves.T, axis=0)))[:, None]
