"""Labelled lines, tagged sentences and plain text."""

import numpy as np
import pytest
from data_helpers import NUMBERS, examples_from, labels, load, predicted, stored, values, write

from trainctl.core.errors import ConfigError, DataError
from trainctl.data import limits
from trainctl.data.encoders.text import tokens_of as split
from trainctl.data.new_data import read_examples

REVIEWS = "good a fine film\nbad a dull film\ngood Fine, fine!\n"
CONLLU = (
    "# text = cannot go\n1-2\tcannot\t_\t_\t_\t_\t_\t_\t_\t_\n1\tcan\tcan\tAUX\tMD\t_\t3\taux\t_\t_\n"
    "2\tnot\tnot\tPART\tRB\t_\t3\tadvmod\t_\t_\n2.1\tx\t_\t_\t_\t_\t_\t_\t_\t_\n3\tgo\tgo\tVERB\tVB\t_\t0\troot\t_\t_\n\n"
    "1\tNew York\t_\t_\tNNP\t_\t0\troot\t_\t_\n"
)


def lines(content, needs=None, **settings):
    return load("lines", write("train.txt", content), needs, **settings)


def tokens_of(dataset, content):
    chunks = read_examples(write("new.txt", content), stored(dataset), labels=False)
    return [words for chunk in chunks for words in chunk.tokens["data"]]


def test_kinds_of_token():
    assert split("It's x_1, naïve", "word") == ["It", "'", "s", "x", "_", "1", ",", "naïve"]
    assert split("हिन्दी भाषा", "word") == ["हिन्दी", "भाषा"]
    assert split("It's\u00a0so", "whitespace") == ["It's", "so"]
    assert list(split("e\u0301 a", "char")) == ["é", " ", "a"]


def test_vocabulary_settings():
    assert lines(REVIEWS).preprocessing.token_names() == ["<unk>", "a", "film", "fine"]
    assert lines(REVIEWS, lowercase=True, max_vocabulary=3).preprocessing.token_names() == ["<unk>", "fine", "a"]
    assert len(lines(REVIEWS, min_count=1).preprocessing.token_names()) == 8
    data = lines(REVIEWS, test=write("test.txt", "bad new new new film\n"))
    assert values(data, "test").tolist() == [[0, 0, 0, 2]]
    assert data.notes == ["Vocabulary: 4 tokens; unknown: train 40.0%, test 75.0%"]


@pytest.mark.parametrize(
    "content",
    [
        "".join(f"__label__{line}\n" for line in REVIEWS.splitlines()),
        "".join(line.replace(" ", "\t", 1) + " \r\n\r\n" for line in REVIEWS.splitlines()),
        REVIEWS.encode("utf-16"),
    ],
)
def test_ways_to_write_lines(content):
    clean, other = lines(REVIEWS), lines(content)
    np.testing.assert_array_equal(values(other), values(clean))
    assert other.preprocessing.class_names == ["bad", "good"]
    assert tokens_of(clean, content)[0] == ["a", "fine", "film"]


def test_new_lines_need_no_labels():
    data = lines(REVIEWS, lowercase=True)
    assert tokens_of(data, "Good film\nbad acting\nA film\n") == [["Good", "film"], ["bad", "acting"], ["A", "film"]]
    assert tokens_of(lines("__label__good fine\n__label__bad dull\n"), "good film\n") == [["good", "film"]]
    column = examples_from(["A film", ""], stored(data)).inputs["data"]
    assert (column.values.tolist(), column.lengths.tolist()) == ([2, 3, 0], [2, 1])


def test_odd_lines(caplog):
    assert labels(lines("1.5 good\n-2 bad\n", NUMBERS)).tolist() == [[1.5], [-2]]
    assert lines("Title\n" + REVIEWS).preprocessing.class_names == ["bad", "good"]
    assert "skipped 1 line with a label and no text, first line 1" in caplog.text
    with pytest.raises(DataError, match="line 2 has several labels"):
        lines("__label__a x\n__label__a __label__b x\n")


def test_buckets_and_max_length():
    with pytest.raises(ConfigError, match=r"train.txt, line 3 has 4 steps, beyond the largest bucket, 3"):
        lines(REVIEWS, buckets=(2, 3))
    data = lines(REVIEWS, buckets=(2, 3), max_length=3)
    assert data.splits["train"].inputs["data"].lengths.tolist() == [3, 3, 3]
    assert "max_length cut 1 of 3 train sequences to 3 steps" in data.notes
    assert tokens_of(data, "a b c d e\n") == [["a", "b", "c"]]
    assert lines(REVIEWS, buckets="auto", test=write("test.txt", "bad" + " a" * 9)).buckets == (3, 4, 9)


def test_conllu():
    path = write("train.conllu", CONLLU)
    data = load("conll", path)
    assert data.preprocessing.class_names == ["AUX", "PART", "VERB"]
    assert labels(data).tolist() == [[0, 1, 2], [-1, -1, -1]]
    assert tokens_of(data, CONLLU.replace("\n\n", "\n")) == [["can", "not", "go"], ["New York"]]
    for column in ("xpos", 5):
        assert load("conll", path, tag_column=column).preprocessing.class_names == ["MD", "NNP", "RB", "VB"]
    with pytest.raises(DataError, match="line 4 has 9 columns"):
        load("conll", write("short.conllu", CONLLU.replace("\tadvmod", "")))


def test_conll_columns():
    data = load("conll", write("train.conll", "-DOCSTART- O\n\n# a long comment\nI PRON\n# SYM\n\n\ngo VERB\n"))
    assert labels(data).tolist() == [[0, 1], [2, -1]]
    for content in ("We PRON\ngo VERB\n\nI PRON\n", "We\ngo\n\nI\n", "We go\nI\n"):
        assert tokens_of(data, content) == [["We", "go"], ["I"]]
    with pytest.raises(DataError, match="line 3 has 1 column"):
        load("conll", write("bad.conll", "I PRON\ngo VERB\nhome\n"))


def test_a_sentence_may_start_with_a_hash_sign():
    data = load("conll", write("train.conll", "# newdoc\n# B-TAG\nwin I-TAG\n\ngo O\n"))
    assert labels(data).tolist() == [[0, 1], [2, -1]]


def test_text_is_cut_into_pieces_and_the_end_held_out():
    data = load("text", write("train.txt", "abcdabc\r\ndxy"), tokens="char", sequence_length=4, validation=0.3)
    decode = stored(data).encoders["data"].decode
    assert [decode(row) for row in values(data)] == ["abcd", "abc\n"]
    assert [decode(row) for row in labels(data)] == ["bcda", "bc\nd"]
    assert decode(values(data, "validation")[0]) == "d\ufffd"
    assert data.preprocessing.output_size == 6


@pytest.mark.parametrize("tokens", ["char", "word"])
def test_streamed_text_equals_loaded_text(tokens, monkeypatch):
    path = write("train.txt", "".join(f"wörd{n % 7} " + "\r\n" * (n % 40 == 0) for n in range(300)))
    data = load("text", path, tokens=tokens, sequence_length=9)
    monkeypatch.setattr(limits, "BLOCK_BYTES", 37)
    assert load("text", path, tokens=tokens, sequence_length=9).fingerprint() == data.fingerprint()
    chunks = [chunk.examples for chunk in read_examples(path, stored(data), labels=True)]
    assert len(chunks) > 1
    whole = data.splits["train"].labels
    np.testing.assert_array_equal(np.concatenate([chunk.labels.values for chunk in chunks]), whole.values)
    assert sum(map(len, predicted(data, path))) == whole.lengths.sum() + 1


def test_a_sentence_may_start_with_the_word_and_tag_hash():
    data = load("conll", write("pos.txt", "it PRP\n\n# #\n5 CD\n"), min_count=1)
    assert data.preprocessing.classes == ["#", "CD", "PRP"]
