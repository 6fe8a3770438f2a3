"""A publisher's figures for a model, such as its accuracy, as the task contract logs them."""

import math
from collections.abc import Mapping

import msgspec

from pbftnet import ConfigError

MAX_METRICS_BYTES = 256


def encode_metrics(metrics: Mapping[str, float]) -> bytes:
    """To six significant digits. Those that are not finite are left out."""
    finite = {
        name: float(f"{value:.6g}") for name, value in metrics.items() if math.isfinite(value)
    }
    encoded = msgspec.json.encode(finite)
    if len(encoded) > MAX_METRICS_BYTES:
        raise ConfigError(
            f"the metrics take {len(encoded)} bytes as JSON, and the limit is {MAX_METRICS_BYTES}. "
            "Report fewer, or shorten their names."
        )
    return encoded


def decode_metrics(encoded: bytes) -> dict[str, float]:
    """Never fails, since a publisher may log any bytes."""
    try:
        return msgspec.json.decode(encoded, type=dict[str, float])
    except msgspec.DecodeError, UnicodeDecodeError:
        return {}
