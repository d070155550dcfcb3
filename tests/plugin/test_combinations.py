import ml_dtypes
import numpy as np
import pytest
from engines import tensor

from planish import PluginError
from planish.plugin import AutoTuneCombination
from planish.plugin.combinations import variants_of


def rows(combination, part="types"):
    return [" ".join(getattr(row, part)) for row in combination.combinations]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("FP32|FP16, FP32|FP16, FP32|FP16", ["FP32 FP32 FP32", "FP16 FP16 FP16"]),
        ("FP32|FP16, FP32|FP16, FP32*FP16", ["FP32 FP32 FP32", "FP32 FP32 FP16", "FP16 FP16 FP32", "FP16 FP16 FP16"]),
        ("FP32*FP16*BF16*FP8,INT64", ["FP32 INT64", "FP16 INT64", "BF16 INT64", "FP8 INT64"]),
        (" INT8 | UINT8 , BOOL, INT32 ", ["INT8 BOOL INT32", "UINT8 BOOL INT32"]),
        ("FP32|FP32|FP16, FP32|FP16|FP16", ["FP32 FP32", "FP32 FP16", "FP16 FP16"]),
        ("FP32*FP32", ["FP32"]),
    ],
)
def test_rows_of_types(text, want):
    assert rows(AutoTuneCombination(text)) == want


def test_layouts_are_linear_or_one_for_all_or_one_for_each():
    assert rows(AutoTuneCombination("FP32, FP32"), "layouts") == ["LINEAR LINEAR"]
    assert rows(AutoTuneCombination("FP32, FP32", "LINEAR|HWC"), "layouts") == ["LINEAR LINEAR", "HWC HWC"]
    assert len(AutoTuneCombination("FP32, FP32", "LINEAR*HWC").combinations) == 4
    both = AutoTuneCombination("FP32|FP16, FP32", "CHW4*HWC8*DHWC, LINEAR", [2, 1, 2])
    assert rows(both, "layouts") == ["CHW4 LINEAR", "HWC8 LINEAR", "DHWC LINEAR"] * 2
    assert {row.tactics for row in both.combinations} == {(2, 1)}


def test_positions_say_what_a_string_says():
    built = AutoTuneCombination()
    built.pos(2, "FP32*FP16")
    built.pos([0, np.int64(1)], "FP32|FP16", "HWC")
    assert {row.tactics for row in built.combinations} == {(0,)}
    built.tactics([3])
    assert (
        built.combinations == AutoTuneCombination("FP32|FP16,FP32|FP16,FP32*FP16", "HWC,HWC,LINEAR", [3]).combinations
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda c: c("FP32, FP32|FP16*BF16"), r"item 1 .*'FP32\|FP16\*BF16', holds both"),
        (lambda c: c("FP32|FP16, FP32|FP16|BF16"), r"'FP32\|FP16\|BF16' has 3 alternatives"),
        (lambda c: c("FP32, fp16"), "item 1 .* names no type: 'fp16'"),
        (lambda c: c("FP32,"), "item 1 .* lacks a type"),
        (lambda c: c("FP32|"), "item 0 .* lacks a type"),
        (lambda c: c("FP32", "NHWC"), "names no layout: 'NHWC'"),
        (lambda c: c("FP32, FP32, FP32", "HWC, HWC"), "has 2 items, but .* has 3"),
        (lambda c: c(["FP32"]), "as a string"),
        (lambda c: c("FP32", tactics=[0]), "positive integer, not 0"),
        (lambda c: c("FP32", tactics=[1.0]), "positive integer, not 1.0"),
        (lambda c: c("FP32", tactics=[True]), "positive integer, not True"),
        (lambda c: c("FP32", tactics=2), "a list"),
        (lambda c: c("FP32").pos(0, "FP16"), "position 0 has been set"),
        (lambda c: c(layouts="HWC").pos(0, "FP16"), "position 0 has been set"),
        (lambda c: c().pos([1, 1], "FP16"), "position 1 has been set"),
        (lambda c: c().pos(-1, "FP16"), "from 0 on"),
        (lambda c: c().pos(0, "FP16, FP16"), "a position takes one"),
        (lambda c: c().pos([0, 2], "FP16").combinations, "position 1 is never set"),
        (lambda c: variants_of([c("FP32, FP32")], [tensor(2)] * 3), "has 2 items .* but there are 3"),
    ],
)
def test_mistakes_are_pointed_at(make, message):
    with pytest.raises(PluginError, match=message) as caught:
        make(AutoTuneCombination)
    assert isinstance(caught.value, ValueError)


def test_equal_rows_merge_their_tactics():
    offers = [AutoTuneCombination("FP32|FP16, FP32", tactics=[2, 1]), AutoTuneCombination("FP32, FP32", tactics=[1, 3])]
    found = [(variant.types[0].name, variant.tactic) for variant in variants_of(offers, [tensor(2)] * 2)]
    assert found == [("float32", 2), ("float32", 1), ("float32", 3), ("float16", 2), ("float16", 1)]


def test_an_offer_without_types_keeps_the_tensors_own():
    tensors = [tensor(1, 2, 3, dtype=np.float64), tensor(1, 2, 3, dtype=np.int16)]
    variants = variants_of([AutoTuneCombination(layouts="LINEAR*HWC")], tensors)
    assert len(variants) == 4
    assert {variant.types for variant in variants} == {(np.dtype(np.float64), np.dtype(np.int16))}


def test_rows_that_cannot_be_are_dropped_with_their_reasons():
    (only,) = variants_of([AutoTuneCombination("INT32*FP8*BF16", "DHWC|HWC")], [tensor(2, 3, 4)])
    assert (only.types, only.layouts) == ((np.dtype(ml_dtypes.bfloat16),), ("HWC",))
    offers = [AutoTuneCombination("INT64", "HWC"), AutoTuneCombination("INT32*FP32")]
    with pytest.raises(PluginError, match=r"HWC needs 3 axes.*int64 and not int32, and only floats are converted"):
        variants_of(offers, [tensor(2, dtype=np.int64)])
