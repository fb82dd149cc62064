"""Metrics, counts and times as short text."""


def metric_text(value: float | None) -> str:
    """Four decimals where they tell something, and at most nine characters."""
    if value is None:
        return "-"
    if value and not 1e-3 <= abs(value) < 1e6:
        return f"{value:.2e}"
    return f"{value:.4f}" if abs(value) < 100 else f"{value:.1f}"


def duration_text(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds:02d} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"


def rate_text(examples: float, seconds: float) -> str:
    rate = examples / max(seconds, 1e-6)
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2f}"


def count_text(count: float) -> str:
    """A sum of weights is no whole number."""
    return f"{count:,.1f}" if isinstance(count, float) else f"{count:,}"
