"""Which modules the weather models of several tasks can have in common."""

from collections.abc import Mapping, Sequence

from runner.contracts import OptionError
from runner.domains.weather.options import ESFMOptions

SHAPELESS_OPTIONS = {
    "encoder": (
        *("num_heads", "attention_dropout", "grid_deg_delta", "float32_patch_areas"),
        *("time_encoding", "day_harmonics", "year_harmonics"),
    ),
    "backbone": (
        *("window_size", "window_mask_logit", "encoder_num_heads", "decoder_num_heads"),
        *("drop_path", "attention_dropout"),
    ),
    "decoder": (
        *("num_heads", "attention_dropout"),
        *("add_token_pos_embedding_in_decoder", "ensemble_adaln_scale_bias"),
    ),
}
"""By part, the options that change what it computes and that a comparison of shapes would miss."""


def check_shared(models: Mapping[str, ESFMOptions], shared: Sequence[str]) -> None:
    """A shared module follows the first task's options, but a branch that is loaded alone follows its own."""
    (first, expected), *others = models.items()
    for path in shared:
        for key in SHAPELESS_OPTIONS.get(path.partition(".")[0], ()):
            for name, options in others:
                if (value := getattr(options, key)) != getattr(expected, key):
                    problem = (
                        f"must be {getattr(expected, key)} as in task {first}, since '{path}' is shared."
                    )
                    raise OptionError(f"tasks.{name}.model.{key}", value, problem)
