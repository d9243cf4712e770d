import pytest
from hypothesis import given
from hypothesis import strategies as st

from taxastream.errors import UserError
from taxastream.exchange.label_files import parse_labels, read_label_file

_LABELS = ["roe deer", "fox, red", "Löwe"]


def read_labels_from_text(directory, text, encoding="utf-8"):
    path = directory / "labels.txt"
    path.write_bytes(text.encode(encoding))
    return read_label_file(path)


@pytest.mark.parametrize(
    "text",
    [
        "roe deer\nfox, red\nLöwe\n",
        '\ufeffroe deer,,\r\n\r\n"fox, red",,\r\nLöwe,,\r\n,,\r\n',
        "2,Löwe\n0,roe deer\n1,fox, red",
        "roe deer;1\nLöwe;3\nfox, red;2",
        "0 roe deer\n1 fox, red\n2 Löwe",
        "0: roe deer\n1: fox, red\n2: Löwe",
        'Label\nroe deer\n"fox, red"\nLöwe',
        "My model\nclass_id;images;Name\n1;7;fox, red\n0;9;roe deer\n2;3;Löwe",
        'label,species\n2,Löwe\n0,roe deer\n1,"fox, red"',
        ',label\n2,Löwe\n0,roe deer\n1,"fox, red"',
        '["roe deer", "fox, red", "Löwe"]',
        '{"Löwe": 2, "roe deer": 0, "fox, red": 1}',
        '{"id2label": {"2": "Löwe", "0": "roe deer", "1": "fox, red"}}',
        '{"0": ["n1", "roe deer"], "1": ["n2", "fox, red"], "2": ["n3", "Löwe"]}',
    ],
)
def test_each_format_gives_the_labels_in_output_order(text, tmp_path):
    assert read_labels_from_text(tmp_path, text) == _LABELS


def test_numbers_that_are_part_of_the_names_do_not_reorder_them(tmp_path):
    assert read_labels_from_text(tmp_path, "1 deer\n10 fox\n2 hare") == ["1 deer", "10 fox", "2 hare"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("\n\n", "holds no labels"),
        ("index,label\n", "holds no labels"),
        ("0,deer\n2,fox", "no label for index 1"),
        ("0,deer\n1,fox\n1,hare", "index 1 twice"),
        ("0,deer\n1,fox\nhare", "the line 'hare'"),
        ("0,5\n1,7", "two columns of numbers"),
        ("index,label\n0,deer\n,fox", "not a whole number"),
        ('{"deer": 0, "deer": 1}', "'deer' 2 times"),
        ('{"deer": "Cervus"}', "not a list of labels"),
        ('["deer", ', "not valid JSON"),
    ],
)
def test_ambiguous_file_is_refused(text, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        read_labels_from_text(tmp_path, text)


@given(indexes=st.permutations(range(12)), separator=st.sampled_from(",;\t|"), is_index_first=st.booleans())
def test_order_of_indexed_lines_does_not_matter(tmp_path_factory, indexes, separator, is_index_first):
    rows = [(str(index), f"taxon {index}") for index in indexes]
    text = "\n".join(separator.join(row if is_index_first else row[::-1]) for row in rows)

    labels = read_labels_from_text(tmp_path_factory.getbasetemp(), text, "utf-16")

    assert labels == [f"taxon {index}" for index in range(12)]


def test_speciesnet_taxa_with_one_common_name_stay_distinct():
    prefix = "00000000-0000-4000-8000-000000000000;mammalia;artiodactyla;cervidae;"

    label_set = parse_labels([f"{prefix}alces;alces;elk", f"{prefix}cervus;canadensis;elk"])

    assert label_set.names == ["elk (Alces alces)", "elk (Cervus canadensis)"]
    assert label_set.lineages["elk (Alces alces)"][-2:] == ("Alces", "Alces alces")
