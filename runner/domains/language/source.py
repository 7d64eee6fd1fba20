"""Serves one split of text. Its files are tokenised once, into the run directory, and memory-mapped."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from runner.contracts import InputError, Quantity, Source, fingerprint, kept
from runner.domains.language.files import Reader, Sample

_ENTRY = np.dtype(
    [
        *((name, "<i8") for name in ("start", "line", "num_pixel_values", "images_at")),
        *((name, "<i4") for name in ("length", "labelled", "num_images", "file")),
        *((name, "?") for name in ("is_shortened", "is_conversation")),
    ]
)
_SHOWN_TOKENS = 400
_REPEATED_TOKEN = re.compile(r"(<[^<>]+>|\[\w+\])( ?\1){2,}")


class TextSource(Source):
    """The samples of some text files. `pixel_cost` is the work for one pixel value, in tokens of text.

    A sample holds only the paths of its images. The task's `collate` opens them.
    """

    def __init__(
        self, paths: list[Path], reader: Reader, settings: Mapping[str, Any], pixel_cost: float
    ) -> None:
        for path in paths:
            if not path.is_file():
                raise InputError(f"{path} is not a file. Give the path of a .txt or .jsonl file.")
        self._paths, self._chat, self._pixel_cost = paths, reader.chat, pixel_cost
        self._images = list(dict.fromkeys(image for path in paths for image in reader.images_of(path)))
        self._fingerprint = fingerprint([settings, [path.suffix for path in paths]], self.files())
        folder = kept({"samples": self._fingerprint}, lambda folder: self._write(reader, folder))
        self._tokens = np.memmap(folder / "tokens", "<i4", "r")
        self._labelled = np.memmap(folder / "labelled", "?", "r")
        self._index = np.memmap(folder / "index", _ENTRY, "r")
        self._with_images: np.ndarray | None = (
            np.memmap(folder / "images", "u1", "r") if self.has_images else None
        )
        self._left_out = json.loads((folder / "left_out").read_bytes())

    def _write(self, reader: Reader, folder: Path) -> None:
        """Writes the samples. Their texts and images' paths go into `images`, as lines of JSON."""
        left_out: list[list[int]] = []
        with ExitStack() as stack:
            names = "tokens", "labelled", "images", "index"
            tokens, labelled, images, index = (stack.enter_context((folder / n).open("wb")) for n in names)
            for file, path in enumerate(self._paths):
                before = index.tell(), len(left_out)
                for sample, is_shortened, is_conversation, pixel_values, line in reader.entries(path):
                    if not sample.labelled.any():
                        left_out.append([file, line])
                        continue
                    places = labelled.tell(), line, pixel_values, images.tell()
                    counts = len(sample.tokens), sample.labelled.sum(), len(sample.images), file
                    index.write(np.array((*places, *counts, is_shortened, is_conversation), _ENTRY).tobytes())
                    tokens.write(sample.tokens.astype("<i4").tobytes())
                    labelled.write(sample.labelled.tobytes())
                    if sample.images:
                        images.write(json.dumps([sample.text, sample.images]).encode() + b"\n")
                if index.tell() == before[0]:
                    cure = " No answer begins within data.max_length." if len(left_out) > before[1] else ""
                    raise InputError(f"{path} holds no text to learn from.{cure}")
        (folder / "left_out").write_text(json.dumps(left_out))

    def num_images(self) -> np.ndarray:
        """Returns the number of images in each sample."""
        return self._index["num_images"]

    @property
    def has_images(self) -> bool:
        """Whether any sample has an image."""
        return bool(self.num_images().any())

    @property
    def has_conversations(self) -> bool:
        """Whether any sample comes from a line with `messages`."""
        return bool(self._index["is_conversation"].any())

    def has_token_from(self, number: int) -> bool:
        """Returns whether any sample has a token of this number or above, other than an image's."""
        found = set(np.unique(self._tokens[self._tokens >= number]).tolist())
        return bool(found - {getattr(self._chat.processor, "image_token_id", None)})

    def place(self, index: int) -> str:
        """Returns the file that a sample comes from, with its line if it has one."""
        return self._place(*self._index[index][["file", "line"]].tolist())

    def _place(self, file: int, line: int) -> str:
        return f"{self._paths[file]}, line {line}" if line else str(self._paths[file])

    def __len__(self) -> int:
        return len(self._index)

    def read(self, ids: Sequence[int]) -> list[Sample]:
        return [self._sample(index) for index in ids]

    def _sample(self, index: int) -> Sample:
        entry = self._index[index]
        span = slice(entry["start"], entry["start"] + entry["length"])
        sample = Sample(np.array(self._tokens[span]), np.array(self._labelled[span]))
        if self._with_images is None or not entry["num_images"]:
            return sample
        end = self._index[index + 1]["images_at"] if index + 1 < len(self) else None
        text, images = json.loads(self._with_images[entry["images_at"] : end].tobytes())
        folder = self._paths[entry["file"]].parent
        return sample._replace(text=text, images=[str(folder / image) for image in images])

    def content_of(self, sample: Sample) -> Any:
        return sample.tokens, sample.labelled, [Path(image).read_bytes() for image in sample.images]

    def sizes(self) -> np.ndarray:
        return np.array(self._index["length"], np.int64)

    def costs(self) -> np.ndarray:
        """Returns each sample's tokens, those of its images among them, plus the image encoder's work."""
        return self.sizes() + self._pixel_cost * self._index["num_pixel_values"]

    def fingerprint(self) -> str:
        return self._fingerprint

    def files(self) -> list[Path]:
        return self._paths + self._images

    def sample_spans(self) -> list[tuple[str, range]]:
        return [(str(self._paths[0]), range(len(self)))] if len(self._paths) == 1 else []

    def quantities(self, ids: Sequence[int]) -> list[Quantity]:
        entries = self._index[list(ids)]
        columns = [("length", "length", "tokens"), ("labelled", "labelled", "tokens")]
        columns += [("images", "num_images", "")] if self._with_images is not None else []
        return [
            Quantity(
                name=name, values=dict(zip(ids, entries[key], strict=True)), unit=unit, is_screened=False
            )
            for name, key, unit in columns
        ]

    def doubts(self, ids: Sequence[int]) -> list[str]:
        doubts = []
        if count := int(self._index["is_shortened"].sum()):
            doubts.append(f"{count} of {len(self)} samples are shortened to fit. Raise data.max_length.")
        if self._left_out:
            doubts.append(
                f"{len(self._left_out)} conversations are left out, as no answer begins within "
                f"data.max_length. The first is {self._place(*self._left_out[0])}."
            )
        whole = np.flatnonzero(self._index["is_conversation"] & ~self._index["is_shortened"])
        if len(whole) and self._sample(whole[0]).labels[-1] not in self._chat.stop_tokens:
            doubts.append(
                "The chat template ends an answer with no special token, so the model does not learn to "
                "stop. Give one that does, with data.chat_template."
            )
        return doubts

    def show(self, index: int) -> str:
        sample = self._sample(index)
        pairs = zip(sample.tokens.tolist(), sample.labelled.tolist(), strict=True)
        # An image is a long run of one token, which is shown once, with its count.
        runs = [(pair, len(list(run))) for pair, run in groupby(pairs)]
        text = ""
        for is_labelled, group in groupby(runs[-_SHOWN_TOKENS:], key=lambda run: run[0][1]):
            part = self._chat.tokenizer.decode([token for (token, _), count in group for _ in range(count)])
            part = _REPEATED_TOKEN.sub(lambda run: f"{run[1]}×{run[0].count(run[1])}", part)
            text += f"⟦{part}⟧" if is_labelled else part
        start = "…" if len(runs) > _SHOWN_TOKENS else ""
        return f"{self.place(index)}, with its labelled tokens in ⟦ ⟧:\n{start}{text}"

    def describe(self) -> str:
        images = int(self.num_images().sum())
        return f"{len(self)} samples, {len(self._tokens)} tokens" + (f", {images} images" if images else "")
