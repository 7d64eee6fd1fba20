"""Optimizers and learning-rate schedules."""

from runner.base.exports import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        "Adam": "adam",
        "AdamW": "adam",
        "AdaMuon": "muon",
        "HybridMuon": "muon",
        "LKF": "kalman",
        "Constant": "schedules",
        "Cosine": "schedules",
        "Exp": "schedules",
        "InverseSqrt": "schedules",
        "Linear": "schedules",
        "OneCycle": "schedules",
        "WSD": "schedules",
    },
)
