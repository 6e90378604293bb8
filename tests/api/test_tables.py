import pytest

from fedcip_client.data.datasets import load_dataset
from fedcip_common.errors import InputError


def load(tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content.encode())
    return load_dataset(str(tmp_path / "table.csv"), None)


@pytest.mark.parametrize(
    "content",
    [
        "age,dose,label\n61,0.5,yes\n47,1.25,no\n",
        "\ufeffWard 3\r\n\r\nAge;Dose;LABEL\r\n61;0,5;Yes\r\n;;\r\n47;1,25;NO\r\n",
        "class\t age \tdose\t\nyes\t61\t5e-1\t\nno\t47\t1.25\t\n",
        ',"age","dose","label"\n0,"61","0.5","yes"\n1,"47","1.25","no"',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    dataset = load(tmp_path, content)
    assert (dataset.columns, dataset.labels) == (("age", "dose"), ("no", "yes"))
    assert (dataset.train.x.tolist(), dataset.train.y.tolist()) == ([[61, 0.5], [47, 1.25]], [1, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("age;label\n1,250;a\n", "line 2: age is '1,250'"),
        ("age;label\n1.250;a\n0,5;b", "line 2: age is '1.250'"),
        ("age,label\n3,a\n,b\n", "line 3: age is ''"),
        ("age,label\n3,\n", "line 2: this row has no label"),
        ("age,label\n3,5,a\n", "line 2: there are 3 fields"),
        ("age,label\n3,a\nage\n", "line 3: there are 1 fields"),
        ("age,age,label\n3,5,a\n", "its own name"),
        ("age,class,target\n3,1,0\n", "one must be `label`"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)
