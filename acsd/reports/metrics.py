"""Export the ledger in the Prometheus text format. No label identifies a session."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from threading import Lock
from typing import Any, NamedTuple

from acsd.reports.records import ReportSource
from acsd.store import activity
from acsd.store.activity import Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUCKET_BOUNDS_SECONDS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

Labels = tuple[tuple[str, str], ...]


class MetricFamily(NamedTuple):
    """The name, type and help text of a Prometheus metric."""

    name: str
    kind: str
    help: str


_CALL_COUNT = MetricFamily("acsd_calls_total", "counter", "Model calls, by the HTTP status returned to the client.")
_CALL_DURATION = MetricFamily("acsd_call_seconds", "histogram", "Time from a call's arrival to the end of its reply.")
_FAMILIES_BY_COLUMN = {
    "inputTokens": MetricFamily("acsd_input_tokens_total", "counter", "Prompt tokens, including cached tokens."),
    "cacheReadTokens": MetricFamily(
        "acsd_cache_read_tokens_total", "counter", "Prompt tokens read from the provider's cache."
    ),
    "cacheWriteTokens": MetricFamily(
        "acsd_cache_write_tokens_total", "counter", "Prompt tokens written to the provider's cache."
    ),
    "outputTokens": MetricFamily("acsd_output_tokens_total", "counter", "Reply tokens."),
    "costUsd": MetricFamily("acsd_cost_usd_total", "counter", "Spending on calls with a known price."),
    "unpricedCalls": MetricFamily("acsd_unpriced_calls_total", "counter", "Calls with no known price."),
    "replyCacheHits": MetricFamily("acsd_reply_cache_hits_total", "counter", "Calls answered from acsd's reply cache."),
    "savedUsd": MetricFamily(
        "acsd_saved_usd", "gauge", "Net saving against a direct, cached connection. A loss lowers it."
    ),
    "wouldSaveUsd": MetricFamily("acsd_would_save_usd", "gauge", "Estimated net saving of calls in observe mode."),
}
_BUDGET_FAMILIES = {
    "leftUsd": MetricFamily("acsd_budget_left_usd", "gauge", "What is left of a budget that is set in USD."),
    "leftTokens": MetricFamily("acsd_budget_left_tokens", "gauge", "What is left of a budget that is set in tokens."),
}
_QUOTA_FAMILIES = {
    "usedPercent": MetricFamily("acsd_quota_used_percent", "gauge", "The use of a subscription's quota window."),
    "resetsAt": MetricFamily("acsd_quota_reset_time_seconds", "gauge", "When a subscription's quota window resets."),
}
_ALERT_COUNT = MetricFamily("acsd_alerts", "gauge", "Budgets, quotas and loops that block calls or warn.")


class LedgerMetrics:
    """Thread-safe running totals of the ledger. Each scrape reads only the calls added since the previous one."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._last_id = 0
        self._values: dict[MetricFamily, dict[tuple[str, Labels], float]] = defaultdict(lambda: defaultdict(float))

    def render_metrics(self, source: ReportSource) -> str:
        """Add new ledger rows from `source` to the totals, and return all metrics as text."""
        with self._lock:
            for row in source.query_ledger(activity.aggregate_calls_after, self._last_id, BUCKET_BOUNDS_SECONDS):
                self._add_row(row)
            return "".join(
                _format_family(family, ((*key, value) for key, value in self._values[family].items()))
                for family in (_CALL_COUNT, *_FAMILIES_BY_COLUMN.values(), _CALL_DURATION)
            )

    def _add_row(self, row: Stats) -> None:
        self._last_id = max(self._last_id, row["lastId"])
        labels: Labels = (("model", row["model"]), ("lane", row["lane"]))
        self._values[_CALL_COUNT]["", (*labels, ("status", str(row["status"])))] += row["calls"]
        for column, family in _FAMILIES_BY_COLUMN.items():
            self._values[family]["", labels] += row[column] or 0
        histogram = self._values[_CALL_DURATION]
        for index, bound in enumerate([*map(str, BUCKET_BOUNDS_SECONDS), "+Inf"]):
            histogram["_bucket", (*labels, ("le", bound))] += row["calls"] * (index >= row["bucketIndex"])
        histogram["_sum", labels] += row["seconds"]
        histogram["_count", labels] += row["calls"]


def format_metric(family: MetricFamily, value: float) -> str:
    """Return the text of `family` with one unlabeled sample."""
    return _format_family(family, [("", (), value)])


def format_limit_metrics(report: Mapping[str, Any]) -> str:
    """Return the gauges for a budget `report`. Session budgets are omitted, since their labels would name sessions."""
    budgets = [((("scope", row["scope"]),), row) for row in report["budgets"] if row["scope"] != "session"]
    quotas = [(tuple((name, row[name]) for name in ("plan", "window", "credential")), row) for row in report["quotas"]]
    sections = [
        _format_family(family, [("", labels, row[key]) for labels, row in rows if row[key] is not None])
        for rows, families in ((budgets, _BUDGET_FAMILIES), (quotas, _QUOTA_FAMILIES))
        for key, family in families.items()
    ]
    counts = Counter((("kind", row["kind"]), ("blocking", str(row["blocking"]).lower())) for row in report["alerts"])
    return "".join(sections) + _format_family(_ALERT_COUNT, [("", labels, count) for labels, count in counts.items()])


def format_labeled_metric(family: MetricFamily, label: str, values: Mapping[str, float]) -> str:
    """Return the text of `family` with one sample per item of `values`, whose key is the value of `label`."""
    return _format_family(family, [("", ((label, name),), value) for name, value in values.items()])


def _format_family(family: MetricFamily, samples: Iterable[tuple[str, Labels, float]]) -> str:
    lines = [f"# HELP {family.name} {family.help}\n", f"# TYPE {family.name} {family.kind}\n"]
    for suffix, labels, value in samples:
        pairs = ",".join(f'{name}="{_escape_label_value(text)}"' for name, text in labels)
        lines.append(f"{family.name}{suffix}{pairs and f'{{{pairs}}}'} {value:.15g}\n")
    return "".join(lines)


def _escape_label_value(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
