"""GGUF files, checked against the `gguf` package in both directions."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from platforms import WINDOWS, windows_lacks

import ggml_py as gg

MATRIX = np.random.default_rng(0).standard_normal((3, 64), np.float32)
NUMBERS = {
    name: np.dtype(name).type(7) for name in ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
}
NUMBERS |= {"float32": np.float32(0.5), "float64": np.float64(0.1), "bool": np.True_}
TEXTS = {"title": "naïve 名前", "words": ["a", "", "ü"]}
PLAIN = {"f32": MATRIX, "f16": MATRIX.astype(np.float16), "ids": np.arange(30, dtype=np.int32).reshape(2, 3, 5)}
Q8_0 = gguf.GGMLQuantizationType.Q8_0


@pytest.fixture(params=[32, 8, 64], ids="alignment {}".format)
def theirs(tmp_path, request):
    writer = gguf.GGUFWriter(tmp_path / "their model.gguf", "test")
    writer.add_custom_alignment(request.param)
    for name, value in NUMBERS.items():
        getattr(writer, f"add_{name}")(name, value.item())
    writer.add_string("title", TEXTS["title"])
    writer.add_array("words", TEXTS["words"])
    writer.add_array("sizes", [1, -2])
    for name, values in PLAIN.items():
        writer.add_tensor(name, values)
    writer.add_tensor("q8", gguf.quantize(MATRIX, Q8_0), raw_dtype=Q8_0)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return tmp_path / "their model.gguf"


def test_reading_their_file(theirs):
    file = gg.GGUF(theirs)
    for name, value in (NUMBERS | TEXTS).items():
        assert (file.metadata[name], type(file.metadata[name])) == (value, type(value))
    assert file.metadata["sizes"].tolist() == [1, -2]
    for name, values in PLAIN.items():
        np.testing.assert_array_equal(file.tensors[name], values, strict=True)
        assert not file.tensors[name].flags.owndata and not file.tensors[name].flags.writeable
    np.testing.assert_array_equal(file.tensors["q8"].data, gguf.quantize(MATRIX, Q8_0))


def test_loading_onto_a_device_leaves_the_file_alone(theirs, device):
    backend, before = gg.Backend(device), theirs.read_bytes()
    tensors = gg.GGUF(theirs).load(backend)
    total = backend.evaluate(gg.Context().add_inplace(tensors["f32"], tensors["f32"]))
    np.testing.assert_array_equal(total, 2 * MATRIX)
    np.testing.assert_array_equal(tensors["q8"].numpy(), gguf.dequantize(gguf.quantize(MATRIX, Q8_0), Q8_0))
    assert theirs.read_bytes() == before


def test_they_read_our_file(tmp_path, device):
    on_device = gg.Context().tensor(MATRIX, gg.Type.Q8_0)
    gg.Backend(device).alloc(on_device.context)
    others = {"q8": on_device, "transposed": MATRIX.T, "bf16": MATRIX.astype(ml_dtypes.bfloat16)}
    python = {"count": 3, "shift": -3, "large": 2**40, "ratio": 0.25, "flag": False, "list": [1, 2]}
    gg.write_gguf(tmp_path / "ours.gguf", PLAIN | others, NUMBERS | TEXTS | python)
    reader = gguf.GGUFReader(tmp_path / "ours.gguf")
    for name, value in (NUMBERS | TEXTS | python).items():
        assert reader.fields[name].contents() == value
    assert all(reader.fields[name].types[0].name.lower() == name for name in NUMBERS)
    read = {tensor.name: tensor for tensor in reader.tensors}
    for name, values in (PLAIN | {"transposed": MATRIX.T, "q8": gguf.quantize(MATRIX, Q8_0)}).items():
        np.testing.assert_array_equal(read[name].data, values, strict=True)
    np.testing.assert_array_equal(gguf.dequantize(read["bf16"].data, read["bf16"].tensor_type), others["bf16"])


@windows_lacks("way to replace a mapped file")
def test_a_file_can_be_rewritten_from_itself(theirs):
    file = gg.GGUF(theirs)
    gg.write_gguf(theirs, file.tensors, file.metadata)
    test_reading_their_file(theirs)


def test_a_cut_file_is_refused(theirs):
    whole = theirs.read_bytes()
    for length in range(0, len(whole) - 64, 37):
        theirs.write_bytes(whole[:length])
        with pytest.raises(gg.InvalidModel, match=r"their model\.gguf"):
            gg.GGUF(theirs)


def test_other_files_are_refused(tmp_path):
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    with pytest.raises(gg.InvalidModel, match="magic"):
        gg.GGUF(tmp_path / "page.gguf")
    with pytest.raises(gg.InvalidModel, match="Permission denied" if WINDOWS else "directory"):
        gg.GGUF(tmp_path)
    with pytest.raises(gg.FileNotFound):
        gg.GGUF(tmp_path / "absent.gguf")


@pytest.mark.parametrize(
    ("tensors", "metadata"),
    [({"n" * 64: MATRIX}, {}), ({"u": np.ones(2, np.uint8)}, {}), ({}, {"": 1}), ({}, {"k": [[1]]}), ({}, {"k": None})],
)
def test_what_cannot_be_written_leaves_no_file(tmp_path, tensors, metadata):
    with pytest.raises(gg.Error):
        gg.write_gguf(tmp_path / "bad.gguf", tensors, metadata)
    assert not list(tmp_path.iterdir())


def test_strings_may_hold_nul(tmp_path):
    texts = {"tokens": ["a", "\0", "a\0b"], "title": "\0x", "key\0": "one", "key": "other"}
    gg.write_gguf(tmp_path / "v.gguf", {}, texts)
    fields = gguf.GGUFReader(tmp_path / "v.gguf").fields
    assert gg.GGUF(tmp_path / "v.gguf").metadata == texts == {key: fields[key].contents() for key in texts}


def test_a_float_too_large_for_32_bits_keeps_its_value(tmp_path):
    gg.write_gguf(tmp_path / "v.gguf", {}, {"large": 1e300})
    assert gg.GGUF(tmp_path / "v.gguf").metadata["large"] == 1e300


@pytest.mark.parametrize("shape", [(), (1,), (1, 5, 32), (1, 1, 1, 32), (1, 0, 32)])
def test_tensors_keep_their_rank(tmp_path, shape, device):
    tensors = {"plain": np.full(shape, 127, np.float32)}
    tensors |= {"q8": gg.quantize(tensors["plain"], gg.Type.Q8_0)} if 32 in shape else {}
    gg.write_gguf(tmp_path / "w.gguf", tensors)
    file = gg.GGUF(tmp_path / "w.gguf")
    assert {values.shape for values in file.tensors.values()} == {shape}
    assert all((tensor.numpy() == 127).all() for tensor in file.load(gg.Backend(device)).values())
    if shape and 0 not in shape:  # which the gguf package cannot read
        assert {tuple(each.shape[::-1]) for each in gguf.GGUFReader(tmp_path / "w.gguf").tensors} == {shape}


@pytest.fixture
def parts(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "test", split_max_tensors=1)
    writer.add_string("title", "whole")
    for name, values in PLAIN.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize("number", [0, 2])
def test_any_part_of_a_split_file_opens_the_whole(parts, number, device, tmp_path):
    whole = gg.GGUF(parts[number])
    gg.write_gguf(tmp_path / "joined.gguf", whole.tensors, whole.metadata)
    for file in whole, gg.GGUF(tmp_path / "joined.gguf"):
        assert file.metadata["title"] == "whole" and list(file.tensors) == list(PLAIN)
        for name, tensor in file.load(gg.Backend(device)).items():
            np.testing.assert_array_equal(tensor.numpy(), PLAIN[name], strict=True)


def test_a_split_file_needs_all_its_parts(parts):
    parts[1].unlink()
    with pytest.raises(gg.FileNotFound, match=r"part 2 of 3 is missing: .*model-00002-of-00003\.gguf"):
        gg.GGUF(parts[0])
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(gg.InvalidModel, match="is not part 2 of 3"):
        gg.GGUF(parts[0])
    gg.write_gguf(parts[1], {"ids": MATRIX}, {"split.no": 1, "split.count": 3})
    with pytest.raises(gg.InvalidModel, match="do not belong together"):
        gg.GGUF(parts[0])
    with pytest.raises(gg.InvalidModel, match="must end in -00001-of-00003"):
        gg.GGUF(parts[0].rename(parts[0].with_name("renamed.gguf")))


@pytest.mark.parametrize(("name", "number"), [("merged", 0), ("merged", 1), ("m-00001-of-00002", 0)])
@pytest.mark.parametrize("count", [len(PLAIN), len(PLAIN) - 1])
def test_merged_parts_that_kept_their_keys_open_alone(tmp_path, name, number, count):
    keys = {"split.no": np.uint16(number), "split.count": np.uint16(2), "split.tensors.count": count}
    gg.write_gguf(tmp_path / f"{name}.gguf", PLAIN, {"title": "whole", **keys})
    file = gg.GGUF(tmp_path / f"{name}.gguf")
    assert list(file.tensors) == list(PLAIN) and file.metadata == {"title": "whole"}


def test_a_later_part_with_all_the_tensors_gets_the_metadata_of_the_first(tmp_path):
    keys = {"split.count": 2, "split.tensors.count": len(PLAIN)}
    gg.write_gguf(tmp_path / "m-00001-of-00002.gguf", {}, {"title": "whole", "split.no": 0, **keys})
    gg.write_gguf(second := tmp_path / "m-00002-of-00002.gguf", PLAIN, {"split.no": 1, **keys})
    assert gg.GGUF(second).metadata == {"title": "whole"}


@windows_lacks("way to replace or delete a mapped file")
def test_an_open_file_loads_its_own_values_once_replaced_or_deleted(tmp_path, device):
    gg.write_gguf(path := tmp_path / "m.gguf", {"a": [1.0, 2.0], "b": [3.0, 4.0]})
    file, backend = gg.GGUF(path), gg.Backend(device)
    gg.write_gguf(path, {"b": [30.0, 40.0], "a": [10.0, 20.0]})
    assert file.load(backend)["a"].numpy().tolist() == [1, 2]
    path.unlink()
    assert file.load(backend)["b"].numpy().tolist() == [3, 4]


def test_the_gguf_package_opens_a_bfloat16_scalar(tmp_path):
    gg.write_gguf(tmp_path / "m.gguf", {"s": np.array(2, ml_dtypes.bfloat16)})
    (tensor,) = gguf.GGUFReader(tmp_path / "m.gguf").tensors
    assert gguf.dequantize(tensor.data, tensor.tensor_type).tolist() == [2]
