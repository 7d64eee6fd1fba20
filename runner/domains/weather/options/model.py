"""The options of the ESFM models. The default sizes are the small preset's."""

from typing import Any, Literal, Self

from runner.config.options import OptionError, Options, option

DOWN, UP = "backbone.encoder_layers", "backbone.decoder_layers"
TABLE_OPTIONS = ("num_max_ensembles", "ensemble_adaln_scale_bias")
ENSEMBLE_OPTIONS = ("ensemble", *TABLE_OPTIONS, "use_legacy_tails")


class ESFMOptions(Options):
    """The architecture of an ESFM, its ensemble, and the weights that it starts from."""

    kinds = ("weather",)
    adjustable = ("num_ensemble",)

    embed_dim: int = option(256, "The width of the tokens. It must be a multiple of 4.", minimum=4)
    num_heads: int = option(
        8,
        "The number of heads of the Perceiver blocks and of the variable attention.",
        minimum=1,
        binds=("encoder.*", "decoder.*"),
    )
    head_dim: int = option(
        32, "The size of each attention head in the encoder's Perceiver blocks.", minimum=1, binds="encoder"
    )
    patch_size: int = option(
        4,
        "The side of a token's patch, in grid cells. Stations always have 1.",
        minimum=1,
        binds=("encoder", "decoder"),
    )
    latent_levels: int = option(
        4,
        "The number of token levels: one for the surface, and the rest for the upper air.",
        minimum=2,
        binds="encoder",
    )
    window_size: list[int] = option(
        [2, 6, 12],
        "The size of an attention window in tokens: levels, rows and columns.",
        minimum=1,
        binds="backbone.*",
    )
    window_mask_logit: float = option(
        -100.0,
        "The value that the attention mask of a shifted window adds to the logits of tokens that are not "
        "neighbours.",
        minimum=-1e4,
        below=0,
        binds="backbone.*",
    )
    encoder_depths: list[int] = option(
        [2, 6, 2], "The number of Swin blocks in each downsampling stage of the U-Net.", minimum=1, binds=DOWN
    )
    encoder_num_heads: list[int] = option(
        [4, 8, 16], "The number of attention heads in each downsampling stage.", minimum=1, binds=f"{DOWN}.*"
    )
    decoder_depths: list[int] = option(
        [2, 6, 2], "The number of Swin blocks in each upsampling stage of the U-Net.", minimum=1, binds=UP
    )
    decoder_num_heads: list[int] = option(
        [16, 8, 4], "The number of attention heads in each upsampling stage.", minimum=1, binds=f"{UP}.*"
    )
    mlp_ratio: float = option(
        4.0,
        "The hidden width of the encoder's and the Swin blocks' MLPs, as a multiple of their outer width.",
        minimum=0.25,
        binds=("encoder", "backbone"),
    )
    dec_mlp_ratio: float = option(
        2.0,
        "The hidden width of the decoder's MLP, as a multiple of its outer width.",
        minimum=0.25,
        binds="decoder",
    )
    drop_path: float = option(
        0.2,
        "The rate of stochastic depth in the last Swin block. It rises from 0 in the first.",
        minimum=0,
        below=1,
        binds=(),
    )
    attention_dropout: float = option(
        0.0, "The dropout rate on all attention weights.", minimum=0, below=1, binds=()
    )

    variable_aggregation: bool = option(
        True,
        "Combines the variables' embeddings by attention, with a learnt token for missing patches. False "
        "sums the embeddings as Aurora does, and takes missing values as 0.",
        binds="encoder",
    )
    stabilise_level_agg: bool = option(
        True, "Normalises queries and keys in the encoder's Perceiver blocks.", binds="encoder"
    )
    add_qk_norm_to_swin3d: bool = option(
        False, "Normalises queries and keys in the Swin blocks.", binds="backbone"
    )
    add_token_pos_embedding_in_decoder: bool = option(
        False, "Adds an encoding of each token's row and column to the decoder's input.", binds="decoder"
    )
    use_resolution_specific_patch_tokenizers: bool = option(
        False,
        "Keeps separate tokenisers and output heads for each class of grid spacing.",
        binds=("encoder", "decoder"),
    )
    autocast_decoder: bool = option(
        False,
        "Runs the decoder's Perceiver block in `training.precision`. The output heads always run in full "
        "precision.",
        binds=(),
    )
    grid_deg_delta: float | None = option(
        None,
        "The shortest wavelength of the position encoding, in degrees. null takes 0.01, or 1e-5 if all "
        "sources are stations.",
        above=0,
        binds="encoder",
    )
    float32_patch_areas: bool = option(
        False,
        "Computes the patch areas in float32, as Aurora does. Its published weights expect that rounding.",
        binds="encoder",
    )
    time_encoding: Literal["hours", "minutes", "harmonics"] = option(
        "hours",
        "Encodes the time by Fourier features of hours or minutes, or by harmonics of the day and the year.",
        binds="encoder",
    )
    day_harmonics: int = option(
        4, "The number of harmonics of the day, with time_encoding=harmonics.", minimum=1, binds="encoder"
    )
    year_harmonics: int = option(
        1, "The number of harmonics of the year, with time_encoding=harmonics.", minimum=0, binds="encoder"
    )

    residual: bool = option(False, "Predicts the change from the latest input.", binds="")
    anomalies: bool = option(
        False,
        "Makes the model's inputs and outputs departures from the training climatology. The model can then "
        "forecast only on its training grids.",
        binds="",
    )
    num_ensemble: int = option(1, "The number of ensemble members in each forecast.", minimum=1, binds=())
    ensemble: Literal["noise", "fixed"] = option(
        "noise",
        "How the members differ. `noise` draws random fields for each member and step. `fixed` uses ESFM's "
        "table of learnt member embeddings.",
        binds="decoder",
    )
    num_max_ensembles: int | None = option(
        1000,
        "With `ensemble=fixed`, the number of members in the table, from which each update draws "
        "`num_ensemble`. null takes `num_ensemble`.",
        minimum=1,
        binds="decoder",
    )
    ensemble_adaln_scale_bias: float = option(
        1.0,
        "With `ensemble=fixed`, a constant that is added to the scale of each member's adaptive layer norm.",
        binds="decoder.*",
    )
    use_legacy_tails: bool = option(
        False,
        "Gives each ensemble member its own output heads, in place of noise or a table.",
        binds="decoder",
    )

    aurora_file: str | None = option(
        None,
        "A PyTorch or safetensors file with weights in Aurora's format, from which training starts.",
        path=True,
        machine=True,
    )
    aurora_hub: str | None = option(
        None,
        "Like `aurora_file`, but downloads the file from Hugging Face. Write it as owner/repository/file.",
        binds=(),
    )
    aurora_options: bool = option(
        True,
        "Sets the model's options to those that the Aurora weights were trained with. False keeps the "
        "config's options and loads only the tensors that fit, so the model needs further training.",
        binds=(),
    )
    lora_steps: int = option(
        0,
        "The number of roll-out steps that each have their own LoRA adapter, as in some of Aurora's weights.",
        minimum=0,
        binds="backbone",
    )
    sources: dict[str, Any] = option(
        {},
        "The variables, levels and grid of each source. The data fills this in.",
        binds="normalisers.*",
        adapted=True,
    )

    def idle(self) -> dict[str, str]:
        needs: dict[str, str] = {}
        if self.time_encoding != "harmonics":
            needs |= dict.fromkeys(("day_harmonics", "year_harmonics"), "time_encoding=harmonics")
        if self.ensemble == "noise":
            needs |= dict.fromkeys(TABLE_OPTIONS, "ensemble=fixed")
        if self.num_ensemble == 1:
            needs |= dict.fromkeys(ENSEMBLE_OPTIONS, "num_ensemble of 2 or more")
        if self.use_legacy_tails:
            needs |= dict.fromkeys(("ensemble", *TABLE_OPTIONS), "use_legacy_tails=false")
        if not (self.aurora_file or self.aurora_hub):
            needs["aurora_options"] = "aurora_file or aurora_hub"
        return needs

    def check(self) -> None:
        if self.embed_dim % 4 or self.embed_dim % self.num_heads:
            raise OptionError("embed_dim", self.embed_dim, "must be a multiple of 4 and of num_heads.")
        if len(self.window_size) != 3:
            raise OptionError("window_size", self.window_size, "needs three sizes: level, row, column.")
        if self.latent_levels % self.window_size[0]:
            raise OptionError("latent_levels", self.latent_levels, "must be a multiple of window_size[0].")
        if self.has_table and self.num_ensemble > self.ensemble_rows:
            raise OptionError(
                "num_ensemble",
                self.num_ensemble,
                "must not exceed num_max_ensembles, the number of fixed members in the table.",
            )
        if self.aurora_file and self.aurora_hub:
            raise OptionError("aurora_hub", self.aurora_hub, "give either this or aurora_file.")
        if self.aurora_hub and self.aurora_hub.count("/") < 2:
            raise OptionError("aurora_hub", self.aurora_hub, "expected owner/repository/file.")
        self._check_stages()

    def check_adjusted(self, trained: Self) -> None:
        if trained.num_ensemble == 1:
            problem = "this model was trained as a single member. Fine-tune it as an ensemble with init_from."
        elif self.num_ensemble == 1:
            problem = "this model is an ensemble. Ask for 2 members or more."
        elif not trained.has_noise and self.ensemble_rows != trained.ensemble_rows:
            problem = (
                f"this model has {trained.ensemble_rows} fixed members. To change their number after "
                "training, train it with ensemble=noise."
            )
        else:
            return
        raise OptionError("num_ensemble", self.num_ensemble, problem)

    def _check_stages(self) -> None:
        num_stages = len(self.encoder_depths)
        for key in ("encoder_depths", "encoder_num_heads", "decoder_depths", "decoder_num_heads"):
            if not 0 < len(getattr(self, key)) == num_stages:
                raise OptionError(
                    key,
                    getattr(self, key),
                    "must have one entry for each stage, as many as encoder_depths has.",
                )
        widths = [self.embed_dim << stage for stage in range(num_stages)]
        for key, ordered in (("encoder_num_heads", widths), ("decoder_num_heads", widths[::-1])):
            if any(width % heads for width, heads in zip(ordered, getattr(self, key), strict=True)):
                raise OptionError(
                    key,
                    getattr(self, key),
                    f"each entry must divide the width of its stage. The widths are {ordered}.",
                )

    @property
    def has_noise(self) -> bool:
        """Whether the model is an ensemble whose members differ by noise."""
        return self.num_ensemble > 1 and self.ensemble == "noise" and not self.use_legacy_tails

    @property
    def has_table(self) -> bool:
        """Whether the model is an ensemble whose members are rows of a table."""
        return self.num_ensemble > 1 and self.ensemble == "fixed" and not self.use_legacy_tails

    @property
    def ensemble_rows(self) -> int:
        """The number of fixed members that training draws from."""
        return self.num_ensemble if self.use_legacy_tails else self.num_max_ensembles or self.num_ensemble
