"""The options of the optimizers and the learning-rate schedules."""

from typing import ClassVar, Literal

from runner.config.options import OptionError, Options, option
from runner.config.settings import Settings

_LR_ADJUST = (
    "Sets how the learning rate is scaled. If it is above 0, the parameters that Adam or AdamW updates get "
    "the learning rate divided by this, and Muon's step for an m×n matrix is scaled by √max(1, m/n). "
    "Otherwise Muon's step is scaled by `lr_adjust_coeff`·√max(m, n)."
)
_LR_ADJUST_COEFF = "Scales Muon's step for each matrix. It applies only if `lr_adjust` is 0 or less."
_WARMUP_RATIO = "The fraction of the run that the warm-up takes."
_WARMUP_START_FACTOR = "The warm-up begins at this fraction of `start_lr`."
_STOP_LR_RATIO = "The final learning rate, as a fraction of `start_lr`."


class _AdamFamily(Options):
    """The options of every optimizer that updates at least some parameters with Adam."""

    adam_beta1: float = option(0.9, "Adam's β₁, the decay of its mean of the gradient.", minimum=0, below=1)

    def check_with(self, settings: Settings) -> None:
        if settings.schedule.get("cycle_momentum") and self.adam_beta1 != _AdamFamily().adam_beta1:
            problem = "the one-cycle schedule sets this. Add schedule.cycle_momentum=false."
            raise OptionError("optimizer.adam_beta1", self.adam_beta1, problem)


class AdamOptions(_AdamFamily):
    """The options of `Adam`."""

    adam_beta2: float = option(
        0.999, "Adam's β₂, the decay of its mean of the squared gradient.", minimum=0, below=1
    )
    eps: float = option(1e-8, "Adam's ε, which is added to the denominator of each step.", above=0)
    weight_decay: float = option(
        0.0, "An L2 penalty: this multiple of the weights is added to the gradient.", minimum=0
    )


class AdamWOptions(AdamOptions):
    """The options of `AdamW`."""

    weight_decay: float = option(
        0.001,
        "Decoupled weight decay: each step shrinks the weights by this times the learning rate.",
        minimum=0,
    )


class MuonOptions(_AdamFamily):
    """The options that `AdaMuon` and `HybridMuon` share."""

    adam_beta2: float = option(
        0.95, "Adam's β₂, for the parameters that Muon leaves to Adam or AdamW.", minimum=0, below=1
    )
    weight_decay: float = option(
        0.001,
        "Decoupled weight decay. Parameters that go to plain Adam, such as biases, get none.",
        minimum=0,
    )
    momentum: float = option(0.95, "The Nesterov momentum of Muon's update.", minimum=0, below=1)
    lr_adjust: float = option(0.0, _LR_ADJUST)
    lr_adjust_coeff: float = option(0.18, _LR_ADJUST_COEFF, above=0)
    routes: dict[str, Literal["adam", "adamw", "muon"]] = option(
        {},
        "Chooses which optimizer updates a parameter: it maps name patterns to `adam`, `adamw` or `muon`, "
        "and overrides the built-in rules. `muon` treats a tensor as one matrix of shape (first axis, all "
        "other axes).",
    )
    route_by_layer: bool = option(
        True,
        "Gives embeddings and output heads to AdamW, and treats a stack of experts as one matrix for each "
        "expert. With false, only a parameter's name and shape decide which optimizer updates it.",
    )
    iteration_precision: Literal["auto", "full", "half"] = option(
        "auto",
        "The precision of the Newton-Schulz iteration. "
        "`auto` is `half` on a GPU unless the weights are float64, and `full` otherwise.",
    )

    def idle(self) -> dict[str, str]:
        return {"lr_adjust_coeff": "lr_adjust=0"} if self.lr_adjust > 0 else {}


class AdaMuonOptions(MuonOptions):
    """The options of `AdaMuon`."""

    lr_adjust: float = option(10.0, _LR_ADJUST)
    lr_adjust_coeff: float = option(0.2, _LR_ADJUST_COEFF, above=0)


class HybridMuonOptions(MuonOptions):
    """The options of `HybridMuon`."""

    muon_mode: Literal["2d", "flat", "slice"] = option(
        "slice",
        "How a tensor with three or more axes is updated: `2d` gives it to AdamW, `flat` treats it as one "
        "matrix of shape (all other axes, last axis), and `slice` as a stack over its leading axes.",
    )
    enable_gram: bool = option(
        True, "Orthogonalises non-square matrices with the five steps of Polar Express, not the usual ten."
    )
    magma_muon: bool = option(
        True, "Turns on Magma damping, which shrinks a matrix's step if its momentum and gradient disagree."
    )


class LKFOptions(Options):
    """The options of `LKF`. On construction, `rule` and `kalman_nue` are resolved to definite values."""

    rule: Literal["auto", "scaled", "deepmd"] = option(
        "auto",
        "The update rule. `auto` is `scaled`, unless a prefactor, `num_groups` or `group_size` is changed, "
        "which only `deepmd` uses.",
    )
    kf_blocksize: int | None = option(
        None, "The most weights in one covariance block. Null chooses it from the model's size.", minimum=1
    )
    kf_start_pref_e: float = option(1.0, "The prefactor of energy measurements at the run's start.", above=0)
    kf_limit_pref_e: float = option(1.0, "The prefactor of energy measurements at the run's end.", above=0)
    kf_start_pref_f: float = option(1.0, "The prefactor of force measurements at the run's start.", above=0)
    kf_limit_pref_f: float = option(1.0, "The prefactor of force measurements at the run's end.", above=0)
    kalman_lambda: float = option(0.98, "The forgetting factor λ at the run's start.", above=0, maximum=1)
    kalman_nue: float | None = option(
        None,
        "Each measurement multiplies 1 − λ by this, so that λ approaches 1. Null means 0.995 in the `scaled` "
        "rule and 0.9987 in the `deepmd` rule.",
        above=0,
        maximum=1,
    )
    num_groups: int = option(
        4, "The number of random groups of outputs that the `deepmd` rule measures in a step.", minimum=1
    )
    group_size: int = option(6, "The number of atoms or outputs in each of those groups.", minimum=1)
    divergence_factor: float | None = option(
        4.0,
        "Stops the run as diverged if the residuals stay above this multiple of their lowest mean over 100 "
        "steps. Null never stops it.",
        above=1,
        machine=True,
    )

    def check(self) -> None:
        deepmd_keys = [key for key in self.declared() if "_pref_" in key or "group" in key]
        changed = [key for key in deepmd_keys if getattr(self, key) != self.defaults()[key]]
        if changed and self.rule == "scaled":
            raise OptionError(changed[0], getattr(self, changed[0]), "needs optimizer.rule=deepmd.")
        if self.rule == "auto":
            object.__setattr__(self, "rule", "deepmd" if changed else "scaled")
        if self.kalman_nue is None:
            object.__setattr__(self, "kalman_nue", 0.995 if self.rule == "scaled" else 0.9987)

    def check_with(self, settings: Settings) -> None:
        training = settings.training
        for key in ("max_grad_norm", "parameter_groups", "final_weight_decay"):
            if getattr(training, key) not in (None, []):
                problem = (
                    "the Kalman filter has no learning rate, weight decay or clipping. "
                    "Leave it unset with optimizer=lkf."
                )
                raise OptionError(f"training.{key}", getattr(training, key), problem)
        if training.weighting != "sample":
            problem = "the Kalman filter weighs all samples alike. Use another optimizer."
            raise OptionError("training.weighting", training.weighting, problem)
        if training.nan_skips:
            raise OptionError(
                "training.nan_skips",
                training.nan_skips,
                "the Kalman filter cannot skip a step. Leave it at 0.",
            )
        if training.precision == "fp16":
            problem = "the Kalman filter cannot skip an overflowing measurement. Use bf16 or fp32."
            raise OptionError("training.precision", "fp16", problem)


class ConstantOptions(Options):
    """The options of the `Constant` schedule, which all other schedules have too."""

    start_lr: float = option(1e-3, "The peak learning rate, which the warm-up ends at.", above=0)
    warmup_steps: int | None = option(
        None, "The warm-up's length, in the unit of `training.clock`. It overrides `warmup_ratio`.", minimum=0
    )
    warmup_ratio: float = option(0.0, _WARMUP_RATIO, minimum=0, below=1)
    warmup_start_factor: float = option(0.0, _WARMUP_START_FACTOR, minimum=0, maximum=1)

    def idle(self) -> dict[str, str]:
        has_warmup = self.warmup_ratio if self.warmup_steps is None else self.warmup_steps
        return {} if has_warmup else {"warmup_start_factor": "a warm-up"}


class DecayOptions(ConstantOptions):
    """The options of every schedule that decays."""

    stop_lr: float | None = option(None, "The final learning rate. It overrides `stop_lr_ratio`.", minimum=0)
    stop_lr_ratio: float = option(0.01, _STOP_LR_RATIO, minimum=0, maximum=1)

    needs_positive_end: ClassVar[bool] = False

    @property
    def end_lr(self) -> float:
        """The final learning rate, from whichever option gives it."""
        return self.start_lr * self.stop_lr_ratio if self.stop_lr is None else self.stop_lr

    def check(self) -> None:
        if self.end_lr > self.start_lr:
            raise OptionError("stop_lr", self.stop_lr, f"must not exceed start_lr={self.start_lr}.")
        if self.needs_positive_end and self.end_lr == 0:
            raise OptionError("stop_lr", self.end_lr, "must be above 0 for this schedule.")


class CosineOptions(DecayOptions):
    """The options of the `Cosine` schedule."""


class LinearOptions(DecayOptions):
    """The options of the `Linear` schedule."""


class InverseSqrtOptions(DecayOptions):
    """The options of the `InverseSqrt` schedule."""

    warmup_ratio: float = option(0.05, _WARMUP_RATIO, minimum=0, below=1)


class ExpOptions(DecayOptions):
    """The options of the `Exp` schedule."""

    stop_lr_ratio: float = option(3.51e-5, _STOP_LR_RATIO, minimum=0, maximum=1)
    decay_steps: int = option(
        5000,
        "The learning rate drops once in this many steps. Unless `decay_rate` is set, a run that is too "
        "short for that uses a shorter interval.",
        minimum=1,
    )
    decay_rate: float | None = option(
        None,
        "Each drop multiplies the learning rate by this. Null picks the factor that reaches the final "
        "learning rate at the run's end.",
        above=0,
        maximum=1,
    )
    smooth: bool = option(False, "Lowers the learning rate a little in every step, instead of in stairs.")

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        if self.smooth and not self.decay_rate:
            idle["decay_steps"] = "stairs"
        return idle


class WSDOptions(DecayOptions):
    """The options of the warmup-stable-decay schedule `WSD`."""

    decay_phase_ratio: float = option(
        0.1, "The fraction of the run, at its end, that the decay takes.", above=0, maximum=1
    )
    decay_type: Literal["inverse_linear", "cosine", "linear"] = option(
        "inverse_linear", "The shape of the decay. With `inverse_linear`, 1 / learning rate grows linearly."
    )

    needs_positive_end: ClassVar[bool] = True


class OneCycleOptions(DecayOptions):
    """The options of the `OneCycle` schedule."""

    warmup_ratio: float = option(
        0.3, "The fraction of the run in which the learning rate rises, along a cosine.", minimum=0, below=1
    )
    warmup_start_factor: float = option(0.04, _WARMUP_START_FACTOR, minimum=0, maximum=1)
    stop_lr_ratio: float = option(4e-6, _STOP_LR_RATIO, minimum=0, maximum=1)
    cycle_momentum: bool | Literal["always"] = option(
        True,
        "Lowers Adam's β₁ as the learning rate rises, and raises it as the learning rate falls. True does so "
        "unless the optimizer's config gives `betas` or a `momentum`. `always` does so even then.",
    )
    base_momentum: float = option(0.85, "Adam's β₁ at the peak learning rate.", minimum=0, below=1)
    max_momentum: float = option(0.95, "Adam's β₁ at the run's start and end.", minimum=0, below=1)

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        if not self.cycle_momentum:
            idle["base_momentum"] = idle["max_momentum"] = "cycle_momentum=true"
        return idle
