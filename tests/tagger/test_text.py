"""Reading files, describing words and scoring chunks."""

import gzip

import numpy as np
import pytest

from evaluation import data
from jlogit import tagger

TEXT = "Él PRP B-NP\n# # I-NP\n\n# # B-NP\n5 CD I-NP\n\n#tag NN O\n"
ROWS = [[line.split() for line in block.splitlines()] for block in TEXT.split("\n\n")]


def read(tmp_path, content, name="corpus.txt", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tagger.read_conll(tmp_path / name, **options)


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.replace(" ", "\t"),
        TEXT.replace(" ", "   "),
        TEXT.replace(" B", "\tB").replace(" I", "\tI").replace(" O", "\tO"),
        TEXT.replace("5 CD I", "5\tCD\tI"),
        TEXT.replace(" ", "\t").replace("5\tCD\tI", "5 CD I"),
        TEXT.replace(" ", "\t\t"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "\r\r\n"),
        TEXT.replace(" ", "\xa0"),
        TEXT.replace(" ", "\u3000"),
        TEXT.replace("5 CD", "5\xa0CD"),
        TEXT.replace("\n", "\n  "),
        TEXT.replace("\n", " \t\n"),
        "\ufeff" + TEXT,
        TEXT.rstrip(),
        "\n\n" + TEXT.replace("\n\n", "\n\n \n\n") + "\n\n",
        "-DOCSTART- -X- -X- O\n\n" + TEXT.replace("\n\n", "\n\n-DOCSTART-\n"),
        "#begin document (a); part 000\n" + TEXT + "#end document\n",
        "# a longer comment line\n# id = 1\n# id =1\n" + TEXT.replace("\n\n", "\n\n#\n# newpar\n"),
        "# Sentence 1\n" + TEXT + "# the end of the file\n",
        "# Sentence 1\n" + TEXT.replace(" ", "\t"),
        "# 0d88e010\tdomain=en\n" + TEXT,
        "# Source: BBC\n" + TEXT.replace("5 CD", "# checked twice\n5 CD"),
        "#word\tpos\tchunk\n" + TEXT.replace(" ", "\t"),
        TEXT.replace("\n\n", "\n\n\ufeff-DOCSTART- -X- O\n\n\ufeff"),
    ],
)
def test_spellings_of_one_file(tmp_path, text):
    assert read(tmp_path, text) == ROWS


def test_compression_and_encodings(tmp_path):
    assert read(tmp_path, gzip.compress(TEXT.encode()), "corpus.gz") == ROWS
    for encoding in "latin-1", "utf-16":
        assert read(tmp_path, TEXT.encode(encoding), encoding=encoding) == ROWS
    assert read(tmp_path, "") == read(tmp_path, "# only a comment\n") == []


def test_tokens_keep_unusual_spaces(tmp_path):
    assert read(tmp_path, "a\xa0b O\n\x85 O\n") == [[["a\xa0b", "O"], ["\x85", "O"]]]
    assert read(tmp_path, "New York\tB\n1-2\tO\n") == [[["New York", "B"], ["1-2", "O"]]]
    assert read(tmp_path, "a\t\tB\nb\tx\tO\n") == [[["a", "", "B"], ["b", "x", "O"]]]


@pytest.mark.parametrize("token", [" ", "", "\xa0", "  "])
@pytest.mark.parametrize("middle", [[], ["x"]])
def test_a_token_before_a_tab_may_be_blank(tmp_path, token, middle):
    rows = [[token, *middle, "O"], ["a", *middle, "B"], [token, *middle, "I"]]
    assert read(tmp_path, "\n".join(map("\t".join, rows))) == [rows]


@pytest.mark.parametrize("first", ["#fun hashtag", "# sym", "#Sentence 1"])
def test_a_line_that_could_be_a_comment_or_a_token_is_never_guessed(tmp_path, first):
    text, rest = f"# a plain comment\n{first}\nis verb\n", ["is", "verb"]
    with pytest.raises(ValueError, match=r"line 2: .* could be a comment or a token"):
        read(tmp_path, text)
    assert read(tmp_path, text, comments=False) == [[first.split(), rest]]
    assert read(tmp_path, text, comments=True) == [[rest]]


@pytest.mark.parametrize(
    "text",
    [
        "# #\n5 CD\n\nup RB",
        "#a hashtag\ngo verb\n#b hashtag",
        "#a hashtag",
        "a B-X\n# M-X\nb E-X\n\n# W-X",
        "a|b X\n| X\nc/d X\ne|f X",
        "# # B-NP\n1 CD I-NP\n1-2 CD O",
        "a O\n\ufeff O",
        "1,000 CD\n, O\n2,5 CD\n; O\n3,5 CD",
        "a\n,\n1,000",
        "0.5 1 1 1 1 1 1 1 1 O\n1.5 1 1 1 1 1 1 1 1 O",
    ],
)
def test_tokens_that_look_like_comments_or_ranges_are_kept(tmp_path, text):
    rows = [[line.split(" ") for line in block.split("\n")] for block in text.split("\n\n")]
    assert read(tmp_path, text) == rows


@pytest.mark.parametrize("comments", [None, False])
@pytest.mark.parametrize(("gap", "label"), [("\t", "HASHTAG"), ("\t", "tag"), (" ", "HASHTAG")])
def test_a_hashtag_with_a_label_of_its_own_is_kept_among_chunk_tags(tmp_path, comments, gap, label):
    rows = [["we", "O"], ["#fun", label], ["Rome", "B-LOC"]]
    assert read(tmp_path, "\n".join(map(gap.join, rows)), comments=comments) == [rows]


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("# 1\nis 0\nit 1\n\n# 2\nwe 2", "is 0\nit 1\n\nwe 2"),
        ("#fun HASHTAG\nRome B-LOC", "Rome B-LOC"),
        ("we O\n\n#fun tag\nRome B-LOC", "we O\n\nRome B-LOC"),
        ("we O\n# SYM\nRome B-LOC", "we O\nRome B-LOC"),
    ],
)
def test_a_number_or_a_label_of_another_kind_does_not_settle_a_line(tmp_path, text, plain):
    with pytest.raises(ValueError, match="could be a comment or a token"):
        read(tmp_path, text)
    assert read(tmp_path, text, comments=True) == read(tmp_path, plain)
    rows = [[line.split() for line in block.split("\n")] for block in text.split("\n\n")]
    assert read(tmp_path, text, comments=False) == rows


def test_what_looks_like_a_header_is_a_token_on_request(tmp_path):
    rows = [["#fun", "tag"], ["Rome", "B-LOC"]]
    assert read(tmp_path, "#fun\ttag\nRome\tB-LOC", comments=False) == [rows]


def test_every_token_may_hold_a_space_unless_what_follows_it_is_a_column(tmp_path):
    rows = [["New York", "LOC"], ["San Jose", "LOC"]]
    assert read(tmp_path, "New York\tLOC\nSan Jose\tLOC\n") == [rows]
    (sentence,) = read(tmp_path, "".join(f"{word} noun\tO\n" for word in "abc"))
    assert sentence == [[word, "noun", "O"] for word in "abc"]


def test_numbered_rows_of_any_width(tmp_path):
    text = "#\tn-tv.de [2005]\n1-2\tim\t_\n1\tin\tADP\n2\tdem\tDET\n"
    assert read(tmp_path, text) == [[["1", "in", "ADP"], ["2", "dem", "DET"]]]
    text = "".join(f"{first}{' _' * 9}\n" for first in ("ID", "1-2", "1", "2"))
    with pytest.raises(ValueError, match=r"line 1: .* does not begin with a word's number"):
        read(tmp_path, text)


@pytest.mark.parametrize(("head", "first"), [("", ""), ("#begin document (a)\n", "a 0 ")])
def test_each_predicate_adds_a_column_to_its_sentence(tmp_path, head, first):
    text = head + "{0}1{1}\n{0}2{1}\n\n{0}1{1} A0\n{0}2{1} V".format(first, " _" * 12)
    short, long = read(tmp_path, text)
    assert [row[-1] for row in short + long] == ["_", "_", "A0", "V"]
    with pytest.raises(ValueError, match="but the sentence's first row has"):
        read(tmp_path, text.removesuffix(" V"))


def test_conllu(tmp_path):
    def row(number, form):
        return "\t".join([number, form, *"________"])

    lines = ["# sent_id = 1", "# text = a b c d e f g", row("1-2", "del"), row("1", "de")]
    lines += [row("2", "el"), row("2.1", "elided"), row("3", "#"), row("4", "10 000")]
    (sentence,) = read(tmp_path, "\n".join(lines))
    assert [row[1] for row in sentence] == ["de", "el", "#", "10 000"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (TEXT.replace("5 CD", "5"), "a.txt", r"a\.txt, line 5: .* 2 columns, but most rows have 3"),
        ("Él dijo PRP O\n" + TEXT, "a.txt", "line 1: .* tabs if a token holds a space"),
        (TEXT.replace("# # I", "# I"), "a.txt", "line 2"),
        *((TEXT.replace(" ", mark), "a.csv", "commas or semicolons") for mark in (",", ";", ", ")),
        *((TEXT.replace(" ", mark), "a.txt", r"has '\|' between") for mark in ("|", " | ")),
        ("a\xa0O\nb\xa0x\xa0O\nc\xa0O", "a.txt", r"has '\\xa0' between"),
        (b"a O\r\n" * 9000 + b"\xe9 O", "a.txt", r"a\.txt, line 9001: .* encoding='latin-1'"),
        (gzip.compress(b"a O\n\xe9 O"), "a.gz", "line 2: the bytes are not utf-8"),
        (gzip.compress(b"a O\n"), "a.txt", r"must end in \.gz"),
        (gzip.compress(b"a O\n")[:-6], "a.gz", "not a whole gzip file"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_faults_name_the_file_the_line_and_the_remedy(tmp_path, content, name, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, name)


def test_the_public_corpora_have_their_published_sizes():
    chunking = tagger.read_conll(data.path("conll2000_test.txt.gz"))
    spanish = tagger.read_conll(data.path("esp.testb.gz"), encoding="latin-1")
    sizes = [(len(corpus), sum(map(len, corpus))) for corpus in (chunking, spanish)]
    assert sizes == [(2012, 47377), (1517, 51533)]


def test_word_features():
    items = tagger.word_features(["Covid-19", "in", "", "Åre"], window=1)
    assert {"word=covid-19", "shape=Xx-d", "suffix=-19", "word[1]=in", "first"} <= set(items[0])
    assert {"shape=Xx", "prefix=år", "word[-1]=", "last"} <= set(items[3])
    assert not any("[2]" in name for name in items[0])
    assert tagger.word_features([]) == []
    for bad, message in ("one string", "split"), ([["row", "O"]], r"row\[0\]"):
        with pytest.raises(ValueError, match=message):
            tagger.word_features(bad)


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
@pytest.mark.parametrize("types", [["-A", "-B", "-WORK-OF-ART"], [""]])
def test_chunk_scores_are_seqevals(prefixes, types):
    peer = pytest.importorskip("seqeval.metrics")
    rng, names = np.random.default_rng(0), ["O", *(p + t for p in prefixes for t in types)]
    true = [rng.choice(names, size).tolist() for size in rng.integers(0, 9, 300)]
    predicted = [[str(rng.choice(names)) if rng.random() < 0.3 else t for t in y] for y in true]
    scores = tagger.chunk_scores(true, predicted)
    report = peer.classification_report(true, predicted, output_dict=True)
    assert set(scores.types) == {name for name in report if " avg" not in name}
    for name, part in {**scores.by_type, "micro avg": scores}.items():
        got = part.precision, part.recall, part.f1, part.num_true
        assert got == pytest.approx(tuple(report[name].values()))


@pytest.mark.parametrize("prefixes", ["BMES", "BMEW", "BILU"])
@pytest.mark.parametrize("types", [["-A", "-B"], [""]])
def test_other_letters_spell_the_chunks_of_bioes(prefixes, types):
    draws = np.random.default_rng(0).integers(4 * len(types) + 1, size=(2, 100, 6))

    def scores(letters):
        names = np.array(["O", *(p + t for p in letters for t in types)])
        return tagger.chunk_scores(*names[draws].tolist())

    assert str(scores(prefixes)) == str(scores("BIES"))


def test_bilou_chunks_the_table_and_bad_labels():
    scores = tagger.chunk_scores([["B-X", "L-X", "U-X", "U-Y"]], [["B-X", "L-X", "O", "U-Z"]])
    assert (scores.num_correct, scores.num_predicted, scores.num_true) == (1, 2, 3)
    assert str(scores).splitlines()[-1].split() == ["overall", "0.5000", "0.3333", "0.4000", "3"]
    assert tagger.chunk_scores([], []).f1 == 0
    with pytest.raises(ValueError, match="sentence 1 has 1 true labels but 0"):
        tagger.chunk_scores([[], ["O"]], [[], []])
    with pytest.raises(ValueError, match="sentence 0: 'NOUN' is not a chunk tag"):
        tagger.chunk_scores([["NOUN"]], [["O"]])
