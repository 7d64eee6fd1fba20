"""Opens image files as a viewer shows them, and measures them for a vision-language model."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils._pytree import tree_map_only

from runner.contracts import InputError

_LARGEST_KEPT = 4096
"""A larger result of an image processor is taken to be pixels, of which only the shape decides the tokens."""


def open_image(path: str | Path) -> Image.Image:
    """Returns an image in RGB, upright, and on white where it is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except FileNotFoundError as error:
        raise InputError(f"the image {path} is missing. Restore it, or correct its path.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cure = "Copy it again, or save it as PNG."
        raise InputError(f"the image {path} cannot be read ({error}). {cure}") from error
    # Pillow would clip deeper pixels to 255, which leaves a white picture.
    if image.mode.startswith("I;16"):
        if np.asarray(image).max() < 1 << 12:
            raise InputError(f"the image {path} uses at most 12 of its 16 bits. Save it with 8 bits.")
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError(f"the image {path} has 32-bit values, whose range is unknown. Save it with 8 bits.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class ShapesOnly:
    """Stands in for an image processor while the tokens of samples are counted.

    The tokens depend on the images' sizes alone. So the real processor runs only once for each size, and its
    pixels are replaced by views that take no memory.
    """

    def __init__(self, image_processor: Callable[..., Any]) -> None:
        self._real = image_processor
        self._results: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __call__(self, images: Any, **options: Any) -> Any:
        sizes = str(tree_map_only(Image.Image, lambda image: image.size, images))
        if sizes not in self._results:
            result = self._real(images, **options)
            self._results[sizes] = type(result)(tree_map_only(Tensor, _without_pixels, dict(result)))
        return self._results[sizes].copy()


def _without_pixels(tensor: Tensor) -> Tensor:
    return tensor.new_ones(()).expand(tensor.shape) if tensor.numel() > _LARGEST_KEPT else tensor


def cost_of_a_pixel_value(config: Any) -> float:
    """Estimates the image encoder's work on one number of `pixel_values`, in units of a token of text.

    A transformer's work on a token or a patch is about its depth times its squared width. The result is 0 if
    the model's `config` does not tell those sizes.
    """

    def work(part: Any) -> float:
        depth = getattr(part, "num_hidden_layers", None) or part.depth
        return depth * (getattr(part, "embed_dim", None) or part.hidden_size) ** 2

    try:
        vision = config.vision_config
        patch_values = 3 * math.prod(np.broadcast_to(vision.patch_size, 2).tolist())
        return work(vision) / work(config.get_text_config()) / patch_values
    except AttributeError:
        return 0.0
