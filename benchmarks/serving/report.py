"""Derives the summary and the ratios from one model's measurements, and formats them."""

from typing import Any

from benchmarks.serving.contenders import CONTENDERS
from benchmarks.serving.settings import DEVICE_COUNTS, MAX_P99_MS

_RATES = ("rate_within_p99", "peak_rate", "gradient_rate")


def summarize_results(results: dict[str, Any]) -> dict[str, Any]:
    """Returns `summary` and `ratios`. A figure that was not measured is None, and so is any ratio that needs it."""
    summary = {name: _summarize_contender(contender) for name, contender in results["contenders"].items()}
    salt = summary.get("salt", {})
    kinds = dict.fromkeys(CONTENDERS[name][1] for name in summary if name != "salt")

    def find_faster_peer(kind: str, key: str) -> dict[str, Any]:
        peers = (figures for name, figures in summary.items() if name != "salt" and CONTENDERS[name][1] == kind)
        return max(peers, key=lambda figures: figures[key] or 0)

    ratios: dict[str, Any] = {}
    for key in _RATES:
        limit = results["limit"].get("gradients" if key == "gradient_rate" else "predictions", {})
        ratios[key] = {"over_limit": _divide(salt.get(key), limit.get("samples_per_second"))}
        for kind in kinds:
            ratios[key][f"over_{kind}"] = _divide(salt.get(key), find_faster_peer(kind, key).get(key))
    ratios["cpu_ms"] = {
        f"over_{kind}": _divide(salt.get("cpu_ms"), find_faster_peer(kind, "peak_rate").get("cpu_ms")) for kind in kinds
    }
    return {"summary": summary, "ratios": ratios}


def format_table(name: str, results: dict[str, Any]) -> str:
    device_headings = [f"{count} dev: /s (p50/p99 ms)" for count in DEVICE_COUNTS]
    rows = [[name, *device_headings, f"/s, p99<={MAX_P99_MS:g}", "grad/s", "CPU ms", "load CPU"]]
    errors = [f"error: {results['error']}"] if "error" in results else []
    for contender_name, contender in results["contenders"].items():
        figures = results["summary"][contender_name]
        cells = ["{samples_per_second:.0f} ({p50_ms:.1f}/{p99_ms:.1f})".format(**x) for x in contender["predictions"]]
        cells += ["-"] * (len(DEVICE_COUNTS) - len(cells))
        formats = {"rate_within_p99": ".0f", "gradient_rate": ".0f", "cpu_ms": ".3f", "load_utilization": ".0%"}
        rows.append([contender_name, *cells, *(_format_number(figures[key], spec) for key, spec in formats.items())])
        if "error" in contender:
            errors.append(f"{contender_name} failed: {contender['error']}")
    limits = (results["limit"].get(key, {}).get("samples_per_second") for key in ("predictions", "gradients"))
    rows.append(["limit", *[""] * len(DEVICE_COUNTS), *(_format_number(rate, ".0f") for rate in limits), "", ""])
    if "error" in results["limit"]:
        errors.append(f"limit failed: {results['limit']['error']}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for key, ratios in results["ratios"].items():
        lines.append(f"SALT {key}: " + ", ".join(f"{label} {_format_number(x, '.2f')}" for label, x in ratios.items()))
    return "\n".join(lines + errors)


def _summarize_contender(contender: dict[str, Any]) -> dict[str, float | None]:
    predictions = contender["predictions"] + contender.get("p99_search", [])
    # A measurement with fewer repetitions would be the peak whenever the machine was faster during it.
    peak = max(contender["predictions"], key=lambda x: (len(x["rates"]), x["samples_per_second"]), default={})
    rates_within_p99 = [x["samples_per_second"] for x in predictions if x["p99_ms"] <= MAX_P99_MS]
    measurements = [*predictions, *([contender["gradients"]] if "gradients" in contender else [])]
    return {
        "rate_within_p99": max(rates_within_p99, default=None),
        "peak_rate": peak.get("samples_per_second"),
        "gradient_rate": contender.get("gradients", {}).get("samples_per_second"),
        "cpu_ms": peak.get("server_cpu_ms_per_sample"),
        "load_utilization": max((x["load_max_core_utilization"] for x in measurements), default=None),
    }


def _divide(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _format_number(value: float | None, specification: str) -> str:
    return "-" if value is None else format(value, specification)
