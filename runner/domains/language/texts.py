"""Text files as data. They are tokenised once, into the run directory, and mapped from there."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.contracts import Data, InputError, OptionError, Quantity, Source, Task, fingerprint, kept
from runner.domains.language.files import Reader
from runner.domains.language.options import TextsOptions
from runner.domains.language.published import tokenizer_of
from runner.domains.language.task import NextToken, TextDescription

_ENTRY = np.dtype([("start", "<i8"), ("length", "<i4"), ("unlabelled", "<i4"), ("is_shortened", "?")])


class TextSource(Source):
    """The samples of some text files. A sample is its tokens, and how many of the first have no label."""

    def __init__(self, paths: list[Path], reader: Reader, settings: Mapping[str, Any]) -> None:
        for path in paths:
            if not path.is_file():
                raise InputError(f"{path} is no file. Name .txt or .jsonl files.")
        self._paths, self._fingerprint = paths, fingerprint([settings, [p.suffix for p in paths]], paths)
        folder = kept({"tokens": self._fingerprint}, lambda folder: self._write(reader, folder))
        self._tokens = np.memmap(folder / "tokens", "<i4", "r")
        self._index = np.memmap(folder / "index", _ENTRY, "r")

    def _write(self, reader: Reader, folder: Path) -> None:
        with (folder / "tokens").open("wb") as tokens, (folder / "index").open("wb") as index:
            for path in self._paths:
                before = index.tell()
                for sample in reader.samples(path):
                    entry = tokens.tell() // 4, len(sample.tokens), sample.num_unlabelled, sample.is_shortened
                    index.write(np.array(entry, _ENTRY).tobytes())
                    tokens.write(np.array(sample.tokens, "<i4").tobytes())
                if index.tell() == before:
                    raise InputError(f"{path} holds no text to learn from.")

    def __len__(self) -> int:
        return len(self._index)

    def read(self, ids: Sequence[int]) -> list[tuple[np.ndarray, int]]:
        entries = self._index[list(ids)].tolist()
        return [(np.array(self._tokens[start : start + length]), skip) for start, length, skip, _ in entries]

    def sizes(self) -> np.ndarray:
        return np.array(self._index["length"], np.int64)

    def fingerprint(self) -> str:
        return self._fingerprint

    def files(self) -> list[Path]:
        return self._paths

    def sample_spans(self) -> list[tuple[str, range]]:
        return [(str(self._paths[0]), range(len(self)))] if len(self._paths) == 1 else []

    def quantities(self, ids: Sequence[int]) -> list[Quantity]:
        entries = self._index[list(ids)]
        counts = {"length": entries["length"], "labelled": entries["length"] - entries["unlabelled"]}
        return [
            Quantity(name=name, values=dict(zip(ids, values, strict=True)), unit="tokens", is_screened=False)
            for name, values in counts.items()
        ]

    def doubts(self, ids: Sequence[int]) -> list[str]:
        count = int(self._index["is_shortened"].sum())
        return [f"{count} of {len(self)} pairs are shortened to fit. Raise data.max_length."] if count else []

    def describe(self) -> str:
        return f"{len(self)} samples, {len(self._tokens)} tokens"


class Texts(Data):
    """Text from `.txt` and `.jsonl` files (`data=texts`)."""

    def __init__(self, **options: Any) -> None:
        self.options = parsed = TextsOptions.parse(options)
        self._tokenizer = parsed.tokenizer, parsed.tokenizer_revision
        tokenizer = tokenizer_of(*self._tokenizer)
        self._vocabulary = len(tokenizer)
        reader = Reader(tokenizer, parsed.max_length)
        settings = {"tokenizer": fingerprint(tokenizer.get_vocab()), "max_length": parsed.max_length}
        for split in ("train", "val", "test"):
            if (paths := getattr(parsed, split)) == []:
                raise OptionError(f"data.{split}", paths, "name at least one file.")
            if paths is not None:
                files = list(map(Path, [paths] if isinstance(paths, str) else paths))
                setattr(self, split, TextSource(files, reader, settings))

    def description(self) -> TextDescription:
        """Returns all that the task needs to know about this data set."""
        return TextDescription(
            train=self.train,
            val=self.val,
            tokenizer=self.options.tokenizer,
            tokenizer_revision=self.options.tokenizer_revision,
            vocabulary=self._vocabulary,
            max_length=self.options.max_length,
            packing=self.options.packing,
        )

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        if loss is not None:
            raise InputError("loss: text is learnt by the cross-entropy of its next token. Use loss=null.")
        for name, data in datasets.items():
            if not isinstance(data, Texts) or data._tokenizer != self._tokenizer:
                raise InputError(f"data.sources.{name} must be text, with the first source's tokenizer.")
        return NextToken({name: data.description() for name, data in datasets.items()})
