"""The scikit-learn estimator."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from seatrial.core.arrays import as_numpy
from seatrial.core.checks import require_choice, require_within
from seatrial.core.errors import InputError, listing, suggestion, warn
from seatrial.core.parallel import limit_threads
from seatrial.core.result import ReportingEstimator, Result
from seatrial.data.graph import intake
from seatrial.data.graph.blocks import Blocks
from seatrial.data.graph.sample import Flags, Floats, Indices, Sample, find_twins, standardise
from seatrial.data.graph.select import Mode, select
from seatrial.data.graph.separation import separations

if TYPE_CHECKING:
    import networkx as nx

Family = Literal["auto", "gaussian", "copula", "ising"]
Missing = Literal["refuse", "drop"]

_SMALL_TABLE = 100_000


class GraphRecovery(ReportingEstimator, BaseEstimator):
    """Find the pairs of columns that stay dependent when all the others are held fixed.

    An edge stays if it lowers the held-out loss of a regression trained on n_c of the n rows. One fit gives that loss,
    as training loss + (1 + n / n_c) / 2 * (leave-one-out loss - training loss), and n_c follows from the data.

    Args:
        family: "copula" takes ranks, so skew and outliers do no harm; "gaussian" takes the values as they are; "ising"
            is for two-valued columns. "auto" is "ising" if every column has two values, and else "copula".
        mode: "balanced" makes the fewest mistakes of both kinds; "strict" expects 1 / sqrt(n) false edges in all.
        missing: "refuse" a table with a missing value, or "drop" its incomplete rows with a warning.
        n_jobs: How many cores to use; `None` is all. The graph does not depend on it.
        random_state: The seed of the leak test's folds and of the picture's layout. The graph does not depend on it.

    Attributes:
        edges_: A data frame of `source`, `target`, `weight` and `evidence`, the best supported first. The weight is the
            partial correlation, the Ising coupling, or at a nominal column the partial Cramér's V, which has no sign.
            The evidence is the 1 + n / n_c at which the edge would stop paying;
            where there is no edge it is about chi-squared with one degree of freedom.
        adjacency_: The weights as a symmetric sparse (p, p) array.
        threshold_: The evidence that every edge exceeds.
        detection_limit_: The partial correlation of a lone edge that would be found half the time.
        separations_: How well each column alone predicts `focus_`, from 0 to 1. Empty if that is `None` or constant.
        family_: The family that was used.
        n_samples_: The number of rows that were used.
        constants_: The columns that were left out for holding one value or none.
        duplicates_: Those left out for repeating an earlier column, each with that column's name.
        texts_: Those left out as ids, dates or free text, which are accepted only with a focus.
        categories_: The nominal columns, each with its number of categories. A gap is one, and the rare ones are one.

    >>> first, second, third = np.random.default_rng(0).normal(size=(3, 500)).cumsum(axis=0)
    >>> graph = GraphRecovery().fit(pd.DataFrame({"first": first, "second": second, "third": third}))
    >>> graph.edges_[["source", "target"]].to_numpy().tolist()
    [['second', 'third'], ['first', 'second']]
    """

    def __init__(
        self,
        family: Family = "auto",
        *,
        mode: Mode = "balanced",
        missing: Missing = "refuse",
        n_jobs: int | None = None,
        random_state: int = 0,
    ) -> None:
        self.family = family
        self.mode = mode
        self.missing = missing
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: None = None, *, batch: Any = None, focus: Hashable = None) -> Self:
        """Recover the graph of `X`, an (n, p) array or data frame. `y` is ignored.

        Rows are compared only within their `batch` (n,). Every column is tested for leaking the column `focus`.
        """
        require_choice(Family, family=self.family)
        require_choice(Mode, mode=self.mode)
        require_choice(Missing, missing=self.missing)
        self.focus_, self._cautions = focus, list[str]()
        columns = self._columns_of(X)
        if focus is not None and focus not in self._names:
            raise InputError(f'X has no column "{focus}" to focus on.\n{suggestion(str(focus), map(str, self._names))}')
        frame = X
        if focus is not None and not isinstance(X, pd.DataFrame):
            frame = pd.DataFrame(columns.T, columns=self._names, copy=True)
        complete = intake.complete_rows(columns, self._names, self._cautions, drop=self.missing == "drop")
        batches = None if batch is None else intake.batch_rows(batch, columns.shape[1], complete)
        if complete is not None:
            columns = np.ascontiguousarray(columns[:, complete])
        intake.merge_rare(columns, self._nominal, self._names, self._cautions)
        self.categories_ = {self._names[index]: int(columns[index].max()) + 1 for index in self._nominal}
        # Finding the thread pools takes longer than a small fit.
        with limit_threads(self.n_jobs if columns.size > _SMALL_TABLE else None):
            sample, blocks, used = self._sample_of(columns, batches)
            network, self.threshold_ = select(sample, self.mode, self.n_jobs, blocks)
        names = [self._names[index] for index in used]
        self._cautions += intake.broken_assumptions(network, names, ranks=self.family_ != "gaussian")
        self.separations_ = {} if focus is None else separations(frame, focus, seed=self.random_state)

        weights = network.couplings() if self.family_ == "ising" else network.partial_correlations()
        evidence = network.evidence[network.kept]
        order = np.argsort(-evidence, kind="stable")
        self._pairs = used[network.pairs[network.kept][order]]
        self._weights, self._evidence = weights[order], evidence[order]
        self.n_samples_ = columns.shape[1]
        self.detection_limit_ = float(np.sqrt(-np.expm1(-self.threshold_ / (sample.freedom - 1.5))))
        for caution in self._cautions:
            warn(caution)
        return self

    def report(self, *, reference: Any = None) -> Result:
        """The edges, the columns that leak the focus, and a picture of the graph.

        Args:
            reference: Edges to compare with: pairs of names, a networkx graph, or a frame of `source` and `target`.
        """
        from seatrial.data.graph.report import report

        check_is_fitted(self, "threshold_")
        return report(self, reference, self._cautions)

    @property
    def edges_(self) -> pd.DataFrame:
        check_is_fitted(self, "threshold_")
        names = pd.Index(self._names, tupleize_cols=False)
        source, target = (names[indices] for indices in self._pairs.T)
        return pd.DataFrame({"source": source, "target": target, "weight": self._weights, "evidence": self._evidence})

    @property
    def adjacency_(self) -> csr_array:
        check_is_fitted(self, "threshold_")
        upper = csr_array((self._weights, tuple(self._pairs.T)), shape=(len(self._names),) * 2)
        return upper + upper.T

    def to_networkx(self) -> "nx.Graph":
        """Every column but those of `texts_` as a node, and the edges with their `weight` and `evidence`."""
        import networkx as nx

        edges, graph = self.edges_, nx.Graph(family=self.family_, threshold=self.threshold_)
        graph.add_nodes_from(name for name in self._names if name not in self.texts_)
        for source, target, weight, evidence in edges.itertuples(index=False):
            graph.add_edge(source, target, weight=weight, evidence=evidence)
        return graph

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "drop"
        tags.input_tags.sparse = True
        return tags

    def _columns_of(self, table: Any) -> Floats:
        """Our own (p, n) copy of the table."""
        if getattr(table, "ndim", None) == 2:
            self._require_narrow(table.shape[1])
        self.texts_: list[Hashable] = []
        self._nominal: list[int] = []
        if is_frame := isinstance(table, pd.DataFrame):
            # Refusing text would have the user drop the very columns that most often leak a label.
            table, self.texts_, self._nominal = intake.encoded(
                table, allow_text=self.focus_ is not None, allow_categories=self.family != "ising"
            )
        elif hasattr(table, "detach") or hasattr(table, "toarray"):
            table = as_numpy(table)
        # Checking an array that needs no change would take a tenth of a small fit.
        is_ready = type(table) is np.ndarray and table.dtype == np.float64 and table.ndim == 2
        checks = {"dtype": np.float64, "ensure_all_finite": False, "ensure_min_samples": intake.MIN_ROWS}
        try:
            rows = validate_data(
                self, table, skip_check_array=is_ready and min(table.shape) >= intake.MIN_ROWS, **checks
            )
        except ValueError as error:
            raise InputError(f"X: {error}") from error
        self._require_narrow(rows.shape[1])
        names = table.columns if is_frame else getattr(self, "feature_names_in_", range(rows.shape[1]))
        self._names: list[Hashable] = list(names)
        return np.array(rows.T, order="C")

    @staticmethod
    def _require_narrow(width: int) -> None:
        require_within(width, intake.MAX_COLUMNS, where="X", unit="columns", remedy="Keep those that matter most.")

    def _sample_of(self, columns: Floats, batches: list[Indices] | None) -> tuple[Sample, Blocks | None, Indices]:
        """The sample, its blocks if it has categories, and the indices of the columns that it holds."""
        binary, rows, codes = intake.two_valued(columns), columns.shape[1], {}
        if self._nominal:
            is_nominal = np.isin(np.arange(len(columns)), self._nominal)
            codes = {index: pd.factorize(columns[index])[0] for index in np.flatnonzero(binary | is_nominal)}
            binary &= ~is_nominal
        self.family_ = self._family_for(binary, batched=batches is not None)
        standardise(columns, batches, ranks=self.family_ != "gaussian", jobs=self.n_jobs)
        correlations = columns @ columns.T
        if codes:
            # Categories hold more than a number that happens to rise with their codes, so neither repeats the other.
            correlations[is_nominal[:, None] != is_nominal] = 0
        used = self._usable(correlations, "" if batches is None else " within each batch")
        if len(used) < len(columns):
            columns, correlations = columns[used], correlations[np.ix_(used, used)]
        leverage = np.full(rows, 1 / rows)
        for members in batches or []:
            leverage[members] = 1 / len(members)
        logistic = binary[used] & (batches is None and self.family_ != "gaussian")
        sample = Sample(columns, correlations, leverage, rows - len(batches or [None]), logistic)
        if not codes or not is_nominal[used].any():
            return sample, None, used
        by_node = {node: codes[index] for node, index in enumerate(used) if index in codes}
        return sample, Blocks.of(sample, is_nominal[used], by_node, batches), used

    def _family_for(self, binary: Flags, *, batched: bool) -> str:
        if self.family == "auto":
            return "ising" if binary.all() and not batched else "copula"
        if self.family == "ising" and not binary.all():
            others = listing([self._names[index] for index in np.flatnonzero(~binary)], 6)
            raise InputError(
                f"The ising family needs two values in each column, and there are more in {others}.\n"
                "Use the copula family, which takes mixed tables."
            )
        if self.family == "ising" and batched:
            raise InputError("The ising family does not take batches.\nUse the copula family.")
        return self.family

    def _usable(self, correlations: Floats, where: str) -> Indices:
        names, twins = self._names, np.full(len(correlations), -1, np.intp)
        find_twins(correlations, twins)
        constant = correlations.diagonal() == 0
        self.constants_ = [names[index] for index in np.flatnonzero(constant) if names[index] not in self.texts_]
        self.duplicates_ = {names[index]: names[twins[index]] for index in np.flatnonzero(twins >= 0)}
        if self.constants_:
            self._cautions.append(f"Left out as empty or constant{where}: {listing(self.constants_)}.")
        if self.duplicates_:
            self._cautions.append(
                f"Left out for repeating an earlier column's {'values' if self.family_ == 'gaussian' else 'ranks'}: "
                f"{listing(self.duplicates_)} (as {listing(self.duplicates_.values())})."
            )
        return np.flatnonzero(~constant & (twins < 0))
