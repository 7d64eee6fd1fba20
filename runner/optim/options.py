"""Options of the optimizers and schedules."""

from typing import ClassVar, Literal

from runner.config.options import OptionError, Options, option
from runner.config.settings import Settings


class _AdamFamily(Options):
    adam_beta1: float = option(0.9, "Decay of Adam's first moment.", minimum=0, below=1)

    def check_with(self, settings: Settings) -> None:
        if settings.schedule.get("cycle_momentum") and self.adam_beta1 != _AdamFamily().adam_beta1:
            problem = "the one-cycle schedule sets this. Add schedule.cycle_momentum=false."
            raise OptionError("optimizer.adam_beta1", self.adam_beta1, problem)


class AdamOptions(_AdamFamily):
    adam_beta2: float = option(0.999, "Decay of Adam's second moment.", minimum=0, below=1)
    eps: float = option(1e-8, "Added to the root of the second moment.", above=0)
    weight_decay: float = option(0.0, "Multiple of the weights added to the gradient.", minimum=0)


class AdamWOptions(AdamOptions):
    weight_decay: float = option(0.001, "Decoupled decay, per unit of learning rate.", minimum=0)


class MuonOptions(_AdamFamily):
    adam_beta2: float = option(0.95, "Decay of the second moment on the Adam routes.", minimum=0, below=1)
    weight_decay: float = option(0.001, "Decoupled decay; none on the `adam` route.", minimum=0)
    momentum: float = option(0.95, "Nesterov momentum of the matrices.", minimum=0, below=1)
    lr_adjust: float = option(
        0.0,
        "Above 0: Adam's rate is divided by it and an m×n step scaled by √max(1, m/n). "
        "Else the step is scaled by `lr_adjust_coeff`·√max(m, n).",
    )
    lr_adjust_coeff: float = option(0.18, "See `lr_adjust`.", above=0)
    routes: dict[str, Literal["adam", "adamw", "muon"]] = option(
        {}, "Route by name pattern, ahead of the built-in rules; `muon` views a tensor as (first axis, rest)."
    )
    iteration_precision: Literal["auto", "full", "half"] = option(
        "auto", "Of the Newton-Schulz iteration; `auto` is half on a GPU with float32 weights, else full."
    )

    def idle(self) -> dict[str, str]:
        return {"lr_adjust_coeff": "lr_adjust=0"} if self.lr_adjust > 0 else {}


class AdaMuonOptions(MuonOptions):
    lr_adjust: float = option(10.0, MuonOptions.declared()["lr_adjust"][1].doc)
    lr_adjust_coeff: float = option(0.2, "See `lr_adjust`.", above=0)


class HybridMuonOptions(MuonOptions):
    muon_mode: Literal["2d", "flat", "slice"] = option(
        "slice", "Tensors of three or more axes: to AdamW, one matrix (rest, last), or one per leading index."
    )
    enable_gram: bool = option(True, "Uses the five Polar Express steps for matrices that are not square.")
    magma_muon: bool = option(True, "Damps a matrix's step when its momentum and gradient disagree.")


class LKFOptions(Options):
    rule: Literal["auto", "scaled", "deepmd"] = option(
        "auto", "The update rule; `auto` is `scaled`, unless prefactors or groups ask for DeePMD's."
    )
    kf_blocksize: int | None = option(
        None, "Side of a covariance block; null picks one from the parameter count.", minimum=1
    )
    kf_start_pref_e: float = option(1.0, "Prefactor of energy measurements at the start.", above=0)
    kf_limit_pref_e: float = option(1.0, "Prefactor of energy measurements at the end.", above=0)
    kf_start_pref_f: float = option(1.0, "Prefactor of force measurements at the start.", above=0)
    kf_limit_pref_f: float = option(1.0, "Prefactor of force measurements at the end.", above=0)
    kalman_lambda: float = option(0.98, "Forgetting factor at the start.", above=0, maximum=1)
    kalman_nue: float | None = option(
        None, "How slowly it approaches 1; null is 0.995, or 0.9987 in DeePMD's rule.", above=0, maximum=1
    )
    num_groups: int = option(4, "Random groups of outputs measured in each step.", minimum=1)
    group_size: int = option(6, "Atoms or outputs in a group.", minimum=1)

    def check(self) -> None:
        of_deepmd = [key for key in self.declared() if "_pref_" in key or "group" in key]
        changed = [key for key in of_deepmd if getattr(self, key) != self.defaults()[key]]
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
                    "the Kalman filter has no rate, decay or clipping. Leave it unset with optimizer=lkf."
                )
                raise OptionError(f"training.{key}", getattr(training, key), problem)
        if training.weighting != "sample":
            problem = "the Kalman filter weighs all samples alike. Use another optimizer."
            raise OptionError("training.weighting", training.weighting, problem)
        if training.nan_skips:
            raise OptionError(
                "training.nan_skips", training.nan_skips, "the Kalman filter cannot skip a step."
            )
        if training.precision == "fp16":
            problem = "the Kalman filter cannot skip an overflowing measurement. Use bf16 or fp32."
            raise OptionError("training.precision", "fp16", problem)


class ConstantOptions(Options):
    start_lr: float = option(1e-3, "The rate after warm-up, which is the highest.", above=0)
    warmup_steps: int | None = option(None, "Length of the warm-up; wins over `warmup_ratio`.", minimum=0)
    warmup_ratio: float = option(0.0, "Share of the run spent warming up.", minimum=0, below=1)
    warmup_start_factor: float = option(0.0, "The first rate over `start_lr`.", minimum=0, maximum=1)

    def idle(self) -> dict[str, str]:
        has_warmup = self.warmup_ratio if self.warmup_steps is None else self.warmup_steps
        return {} if has_warmup else {"warmup_start_factor": "a warm-up"}


class DecayOptions(ConstantOptions):
    stop_lr: float | None = option(None, "The last rate; wins over `stop_lr_ratio`.", minimum=0)
    stop_lr_ratio: float = option(0.01, "The last rate over `start_lr`.", minimum=0, maximum=1)

    needs_positive_end: ClassVar[bool] = False

    @property
    def end_lr(self) -> float:
        return self.start_lr * self.stop_lr_ratio if self.stop_lr is None else self.stop_lr

    def check(self) -> None:
        if self.end_lr > self.start_lr:
            raise OptionError("stop_lr", self.stop_lr, f"must not exceed start_lr={self.start_lr}.")
        if self.needs_positive_end and self.end_lr == 0:
            raise OptionError("stop_lr", self.end_lr, "must be above 0 for this schedule.")


class CosineOptions(DecayOptions):
    pass


class LinearOptions(DecayOptions):
    pass


class InverseSqrtOptions(DecayOptions):
    warmup_ratio: float = option(0.05, "Share of the run spent warming up.", minimum=0, below=1)


class ExpOptions(DecayOptions):
    stop_lr_ratio: float = option(3.51e-5, "The last rate over `start_lr`.", minimum=0, maximum=1)
    decay_steps: int = option(5000, "Length of a stair; shortened if the run has no room for one.", minimum=1)
    decay_rate: float | None = option(
        None, "Factor per stair; null reaches the last rate at the end.", above=0, maximum=1
    )
    smooth: bool = option(False, "Decays at every step, without stairs.")

    def idle(self) -> dict[str, str]:
        return super().idle() | ({"decay_steps": "stairs"} if self.smooth and not self.decay_rate else {})


class WSDOptions(DecayOptions):
    decay_phase_ratio: float = option(0.1, "Share of the run spent decaying.", above=0, maximum=1)
    decay_type: Literal["inverse_linear", "cosine", "linear"] = option(
        "inverse_linear", "Shape of the decay."
    )

    needs_positive_end: ClassVar[bool] = True


class OneCycleOptions(DecayOptions):
    warmup_ratio: float = option(0.3, "Share of the run spent rising, along a cosine.", minimum=0, below=1)
    warmup_start_factor: float = option(0.04, "The first rate over `start_lr`.", minimum=0, maximum=1)
    stop_lr_ratio: float = option(4e-6, "The last rate over `start_lr`.", minimum=0, maximum=1)
    cycle_momentum: bool = option(True, "Moves Adam's β₁ against the rate.")
    base_momentum: float = option(0.85, "β₁ at the highest rate.", minimum=0, below=1)
    max_momentum: float = option(0.95, "β₁ at both ends.", minimum=0, below=1)

    def idle(self) -> dict[str, str]:
        momenta = ("base_momentum", "max_momentum") * (not self.cycle_momentum)
        return super().idle() | dict.fromkeys(momenta, "cycle_momentum=true")
