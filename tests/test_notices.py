import copy
import json
import pickle

import pytest

from quantizer._notices import Notice


def test_a_notice_is_its_text():
    notice = Notice("few-samples", "there are few samples")
    assert notice == "there are few samples"
    assert json.dumps([notice]) == '["there are few samples"]'


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_copy_keeps_the_code(duplicate):
    notice = duplicate(Notice("few-samples", "there are few samples"))
    assert (notice.code, notice) == ("few-samples", "there are few samples")
