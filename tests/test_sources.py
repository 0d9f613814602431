from pathlib import Path

import datasets
import pytest
from datasets import Dataset, DatasetDict
from small_files import examples, jsonl, pairs, reading, texts, write

from finetune.data import sources
from finetune.data.sources import find_sources
from finetune.errors import InputError
from finetune.settings import Settings


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Stands in for the Hub, and lists what it was asked for."""
    asked = []

    def load_dataset(name, subset):
        asked.append((name, subset))
        if name != "owner/set":
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{name}' doesn't exist on the Hub")
        return DatasetDict({split: Dataset.from_dict({"text": [split]}) for split in ("train", "extra", "test")})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return asked


@pytest.mark.parametrize("name", ["a[1].txt", "a*.txt", "what?.txt", "a#b %20.txt", ".a.txt", "__x/a.txt", "A.TXT"])
@pytest.mark.parametrize("ending", ["", ".gz"])
def test_a_path_is_never_a_pattern(name, ending):
    write("a1.txt", "wrong")
    assert list(texts(write(name + ending, "right")).values()) == ["right"]


def test_sources_keep_enough_of_the_path_to_tell_files_apart():
    write("all/a/x.txt", "one")
    write("all/b/x.txt", "two")
    assert texts("all") == {"a/x.txt:1": "one", "b/x.txt:1": "two"}
    assert texts("all/a/x.txt") == {"x.txt:1": "one"}
    assert texts("all/a/x.txt", valid="all/b/x.txt") == {"a/x.txt:1": "one"}
    assert list(texts(["all/b/x.txt", Path("all/a/x.txt")]).values()) == ["two", "one"]


def test_a_folder_gives_its_data_files_and_counts_the_others():
    for name in ("a.txt", "b.txt.gz", "README.txt", "photo.png", ".git/c.txt", "._a.txt"):
        write(f"all/{name}", name)
    assert list(texts("all").values()) == ["a.txt", "b.txt.gz"]
    assert reading("all").source.name == "all/ (2 files; 2 others ignored)"


def test_a_folder_never_puts_validation_or_test_files_into_training():
    write("all/train.txt", "learn")
    write("all/test.txt", "exam")
    with pytest.raises(InputError, match="--train all/train.txt --valid all/test.txt"):
        texts("all")
    assert list(texts("all", valid="all/test.txt").values()) == ["learn"]


def test_valid_txt_goes_with_a_train_txt_only():
    for name in ("train.txt", "valid.txt", "other.txt"):
        write(f"here/{name}", name)
    assert find_sources(Settings(train="here/train.txt"))[1].name == "here/valid.txt"
    assert find_sources(Settings(train="here/other.txt"))[1] is None


@pytest.mark.parametrize(
    "name", ["train.txt", "secret", "work/secret.jsonl", "work/a.xlsx", "data/secret", "./a/b", "/a/b", "here/secret"]
)
def test_a_missing_file_is_not_sent_to_the_hub(name, hub):
    Path("here").mkdir()
    with pytest.raises(InputError, match="does not exist"):
        texts(name)
    assert hub == []


def test_a_misspelt_file_gets_a_suggestion():
    write("chats.jsonl", "")
    with pytest.raises(InputError, match="did you mean --train chats.jsonl"):
        texts("chat.json")


def test_a_hub_data_set_is_read_by_its_config_and_split(hub):
    assert texts("owner/set") == {"owner/set[train]:1": "train"}
    assert texts("owner/set", subset="main", split="extra") == {"owner/set[extra]:1": "extra"}
    assert hub == [("owner/set", None), ("owner/set", "main")]
    assert find_sources(Settings(train="owner/set", valid="owner/set"))[1].name == "owner/set[test]"
    with pytest.raises(InputError, match="no trian split.*train, extra, test"):
        texts("owner/set", split="trian")
    with pytest.raises(InputError, match="no file or folder in .*Hub data set.*\n.*for a file.*for a Hub data set"):
        texts("owner/other")


def test_parquet_and_datasets_number_their_rows_from_one():
    rows = Dataset.from_dict({"question": ["a", "b"], "answer": [7, 8]})
    rows.to_parquet("data.parquet")
    rows.save_to_disk("saved")
    assert [each.source for each in examples("data.parquet")] == ["data.parquet:1", "data.parquet:2"]
    for data in ("data.parquet", "saved", rows, rows.with_format("numpy")):
        assert pairs(data) == [("a", "7"), ("b", "8")]


def test_a_dataset_is_read_as_python_shows_it():
    rows = Dataset.from_dict({"text": ["a", "b", "c"]}).select([2, 0])
    shouted = rows.with_transform(lambda batch: {"text": [each.upper() for each in batch["text"]]})
    assert list(texts(shouted).values()) == ["C", "A"]
    assert reading(rows).source.hash == reading(Dataset.from_dict({"text": ["c", "a"]})).source.hash
    assert reading(rows).source.hash != reading(shouted).source.hash
    with pytest.raises(InputError, match=r"DatasetDict(.|\n)*data\['train'\]"):
        texts(DatasetDict(train=rows))


def test_arrow_does_not_give_one_tool_the_arguments_of_another():
    def row(**arguments):
        reply = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return {"messages": [{"role": "user", "content": "go"}, reply]}

    rows = [row(city="Oslo"), row(days=2)]
    Dataset.from_list(rows).to_parquet("data.parquet")
    assert [each.messages for each in examples("data.parquet")] == [each.messages for each in examples(jsonl(*rows))]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.parquet", "cannot be read"), ("a.xlsx", "a spreadsheet as CSV"), ("a::b.txt", "has ::"), ("a.txt.GZ", "gzip")],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(name, cause):
    with pytest.raises(InputError, match=cause):
        texts(write(name, "plain words"))


def test_an_endless_line_is_refused_before_it_is_loaded(monkeypatch):
    monkeypatch.setattr(sources, "MAX_LINE_BYTES", 1 << 20)
    with pytest.raises(InputError, match="a.txt.gz:2 is over the limit"):
        reading(write("a.txt.gz", "one\n" + "x" * (4 << 20)))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("a.txt", {"subset": "main"}),
        ("a.txt", {"split": "test"}),
        ("a.txt", {"prompt": "{text}"}),
        ("a.csv", {"field": "rows"}),
        ("a.csv", {"sample_by": "paragraph"}),
        ("a.jsonl", {"escapes": "newline"}),
    ],
)
def test_a_setting_that_the_data_makes_void_is_refused(name, setting):
    with pytest.raises(InputError, match=f"leave out --{next(iter(setting)).replace('_', '-')}"):
        reading(write(name, "text"), **setting)
