"""The results file: a JSON object that maps "OPERATION | TABLE" to a measurement."""

import json
from pathlib import Path

RESULTS_PATH = Path(__file__).with_name("results.json")
CORE_COUNT = 2
CALIBRATION_PREFIX = "calibration | "
QUALITY_PREFIX = "quality | "
MULTICLASS_PREFIX = "rare classes | "
REASONS_PREFIX, SERVING_PREFIX = "reasons | ", "serving | "


def load_results(path=RESULTS_PATH):
    return json.loads(Path(path).read_text())


def save_results(results, path=RESULTS_PATH):
    """Write one measurement per line, sorted by name, so that a diff shows which were repeated."""
    lines = [f"{json.dumps(name)}: {json.dumps(round_floats(results[name]))}" for name in sorted(results)]
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def round_floats(value):
    if isinstance(value, dict):
        return {key: round_floats(item) for key, item in value.items()}
    return round(float(value), 5) if isinstance(value, float) else value


def format_baseline_ratios(results, baseline):
    """Return a table of each time in `results` divided by that in `baseline`. Runs that timed out are omitted."""
    lines = [f"{'seconds':>9} {'baseline':>9} {'ratio':>6}  measurement"]
    for name, measurement in results.items():
        earlier = baseline.get(name, {})
        if "seconds" not in measurement or measurement.get("stopped"):
            continue
        if earlier.get("seconds") and not earlier.get("stopped"):
            comparison = f"{earlier['seconds']:9.2f} {measurement['seconds'] / earlier['seconds']:6.2f}"
        else:
            comparison = f"{'-':>9} {'-':>6}"
        lines.append(f"{measurement['seconds']:9.2f} {comparison}  {name}")
    return "\n".join(lines)
