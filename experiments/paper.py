"""What Okada and Nishio report: their Table 4, and the values that their text gives for the figures."""

from typing import NamedTuple


class Row(NamedTuple):
    accuracy: float
    epochs: float | None
    compute_seconds: float | None
    communication_seconds: float | None
    inference_seconds: float


TABLE_4 = {
    "cifar10": {
        "original": Row(0.881, None, None, None, 5.3),
        "retrain": Row(0.924, 54.0, 857.7, 1110.2, 5.4),
        "tune": Row(0.920, 26.0, 372.3, 534.6, 5.4),
        "insertion": Row(0.934, 25.3, 287.6, 520.2, 5.3),
        "residual": Row(0.938, 20.5, 260.6, 421.5, 5.3),
    },
    "cifar100": {
        "original": Row(0.669, None, None, None, 1.0),
        "retrain": Row(0.824, 49.6, 122.1, 208.3, 1.0),
        "tune": Row(0.889, 39.6, 101.3, 166.3, 1.0),
        "insertion": Row(0.902, 27.2, 60.7, 114.2, 1.0),
        "residual": Row(0.902, 21.2, 54.0, 89.0, 1.0),
    },
}

# By method and then by setting, in percent but for SSIM.
LOSS_ACCURACY = {"original": {0.0: "88.1"}, "residual": {0.0: "93.8", 0.75: "over 90"}}
NOISE_ACCURACY = {
    "original": {0.0: "about 89", 1.1: "under 50", 1.5: "about 35"},
    "residual": {1.0: "about 88", 1.5: "over 84"},
}
NOISE_SSIM = {0.0: "about 0.5", 0.5: "under 0.1", 1.0: "about 0.04", 1.5: "about 0.04"}
