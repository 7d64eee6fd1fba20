import json

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

import runner
from runner.domains.language import files
from runner.domains.language.batches import lay_out
from tests.domains.language.harness import byte_tokenizer, texts, write_lines

TEXT = "Un café, s'il vous plaît.\nDeux.\n\n" * 3


def decoded(hub, path, max_length=16):
    return texts(hub["gpt2"], path, max_length=max_length)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_windows_of_a_text_hold_it_all_once(hub, tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 7)
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    source, _ = decoded(hub, tmp_path / "a.txt")
    tokens = np.concatenate([sample.tokens for sample in source.read(range(len(source)))])
    assert transformers.AutoTokenizer.from_pretrained(hub["gpt2"]).decode(tokens) == TEXT
    assert source.sizes().tolist() == [16] * 6 + [9]


def test_records_are_labelled_ended_and_shortened(hub, tmp_path):
    records = [
        {"text": "abcdefghij", "id": 1},
        {"prompt": "ab", "completion": "cd"},
        {"prompt": "abcdefghij", "completion": "k"},
        {"prompt": "abcdefghij", "completion": "klmnopqr"},
        {"prompt": "", "completion": "ab"},
    ]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    source, samples = decoded(hub, tmp_path / "a.jsonl", max_length=8)
    assert samples == [
        *("a⟦bcdefgh⟧", "i⟦j<end>⟧", "ab⟦cd<end>⟧"),
        *("efghij⟦k<end>⟧", "ghij⟦klmn⟧", "a⟦b<end>⟧"),
    ]
    assert source.doubts([0]) == ["2 of 6 samples are shortened to fit. Raise data.max_length."]


def test_a_start_or_end_token_is_added_only_where_it_lacks(tmp_path):
    tokenizer = byte_tokenizer("<s>", bos_token="<s>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 258)])
    tokenizer.save_pretrained(tmp_path / "model")
    records = [{"prompt": "a", "completion": "b"}, {"prompt": "<s>a", "completion": "b<end>"}]
    records += [{"prompt": "", "completion": "<s>b<end>\n"}, {"text": "ab"}, {"text": "<s>ab<end>"}]
    path = write_lines(tmp_path / "a.jsonl", records)
    once = ["<s>a⟦b<end>⟧", "<s>a⟦b<end>⟧", "<s>⟦b<end>\n⟧", "<s>⟦ab<end>⟧", "<s>⟦ab<end>⟧"]
    assert texts(tmp_path / "model", path)[1] == once
    (tmp_path / "a.txt").write_text("<s>ab")
    assert texts(tmp_path / "model", tmp_path / "a.txt")[1] == ["<s>⟦ab⟧"]
    assert texts(tmp_path / "model", path, repeat_special_tokens=True)[1][1] == "<s><s>a⟦b<end><end>⟧"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", TEXT.encode("latin-1"), "a.txt is not UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "a.txt is not UTF-8"),
        ("a.txt", b"", "a.txt holds no text"),
        ("a.csv", b"text", "neither .txt nor .jsonl"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "a.jsonl, line 2 is no JSON"),
        ("a.jsonl", b'{"text": "a", "completion": "b"}', "line 1: it needs the list `messages`"),
        ("a.jsonl", b'[{"text": "a"}]', "line 1: it needs the list `messages`"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl is not UTF-8"),
    ],
)
def test_a_bad_file_is_named(hub, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(runner.InputError, match=message):
        decoded(hub, tmp_path / name)


@given(st.lists(st.integers(2, 40), min_size=1, max_size=12), st.integers(40, 60))
def test_packed_samples_lie_apart_in_no_more_room_than_padded_ones(lengths, positions):
    starts, num_rows, width = lay_out(lengths, positions)
    assert width <= positions
    places = [place for start, n in zip(starts, lengths, strict=True) for place in range(start, start + n)]
    assert len(set(places)) == sum(lengths) and max(places) < num_rows * width <= len(lengths) * max(lengths)
    assert (starts % width + lengths <= width).all()
    # Padding counts its own positions, which the model must have.
    assert width - np.bincount(starts // width, lengths).min() <= max(lengths)
