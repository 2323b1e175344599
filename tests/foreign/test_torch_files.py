"""The containers that torch has written, and the tensors in them."""

import io
import pickle
import struct
import tarfile
import zipfile
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch._utils import _rebuild_device_tensor_from_numpy

import torchkeep as tk
from tests.foreign.damage import refusals
from tests.sameness import assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*(Sparse|quantize|TypedStorage|ComplexHalf|nested):UserWarning"
)


def save_older(value, file, **options):
    torch.save(value, file, _use_new_zipfile_serialization=False, **options)


def save_plain(value, file):
    file.write_bytes(pickle.dumps(value))


def save_deflated(value, file):
    torch.save(value, file)
    rezip(file, compression=zipfile.ZIP_DEFLATED)


def save_tar(tensors, file):
    """A dict of float tensors, as the first releases wrote it. Each lies in a view that skips a storage's start."""
    storages, views, described = [len(tensors)], [], [len(tensors)]
    for key, tensor in enumerate(tensors.values()):
        data = b"skip" + bytes(tensor.untyped_storage().tolist())
        storages += [(100 + key, "cpu", torch.FloatStorage), struct.pack("<q", len(data) // 4) + data]
        views.append((200 + key, 100 + key, 1, len(data) // 4 - 1))
        numbers = [tensor.dim(), *tensor.shape, *tensor.stride(), tensor.storage_offset()]
        described += [(key, 200 + key, torch.FloatTensor), struct.pack(f"<{len(numbers)}q", *numbers)]
    keys, main = {id(tensor): str(key) for key, tensor in enumerate(tensors.values())}, io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return keys.get(id(value))

    Pickler(main, 2).dump(tensors)
    members = {"sys_info": [{}], "pickle": [main.getvalue()], "tensors": described, "storages": [*storages, views]}
    with tarfile.open(file, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, parts in members.items():
            data = b"".join(part if isinstance(part, bytes) else pickle.dumps(part, 2) for part in parts)
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(data), 0.5
            archive.addfile(entry, io.BytesIO(data))


def rezip(file, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file) as archive:
        members = {name: change(name.partition("/")[2], archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", compression, compresslevel=1) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)


def flip_a_bit(file, tensor):
    data = bytearray(file.read_bytes())
    data[data.index(tensor.numpy().tobytes())] ^= 1
    file.write_bytes(data)


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Sequential(nn.ReLU(), nn.Linear(4, 2)))


def views():
    base = torch.arange(120.0).view(2, 3, 4, 5)
    return {
        "whole": base,
        "slice": base[1, 1:, ::2, 3],
        "transposed": base.transpose(0, 3),
        "channels last": base.contiguous(memory_format=torch.channels_last),
        "expanded": base[0, 0, 0].expand(3, 5),
        "overlapping": base.flatten().unfold(0, 4, 2),
        "scalar": base[1, 1, 1, 1],
        "empty": base[:, :0],
    }


def saved_by(*writers):
    return pytest.mark.parametrize("save", writers)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "checkpoint"


@saved_by(torch.save, save_older, save_plain, save_deflated, save_tar)
def test_views_of_one_storage_have_their_own_values(save, file):
    save(views(), file)
    assert_same(tk.read(file), views())


@saved_by(torch.save, save_older, save_plain)
def test_every_dtype_keeps_its_bits(save, file):
    names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 complex64 complex128 complex32"
    names += " uint16 uint32 uint64 float8_e4m3fn float8_e5m2"
    dtypes = [getattr(torch, name) for name in names.split() if hasattr(torch, name)]
    tensors = [torch.arange(64, dtype=torch.uint8).view(dtype)[1:] for dtype in dtypes]
    tensors += [torch.tensor([True, False]), torch.empty(0), torch.empty(2, 0)]
    save(tensors, file)
    assert_same(tk.read(file), tensors)


@saved_by(torch.save, save_older)
def test_tied_tensors_stay_tied(save, file):
    weight = torch.ones(2, 3)
    save({"embedding": weight, "head": weight.detach(), "copy": weight.clone()}, file)
    found = tk.read(file)
    assert found["embedding"].data_ptr() == found["head"].data_ptr() != found["copy"].data_ptr()


@saved_by(torch.save, save_older, save_plain)
def test_sparse_quantised_and_conjugated_tensors_read(save, file):
    dense = torch.tensor([[0.0, 1.5, 0, 0], [-2.0, 0, 0, 0.25]])
    tensors = [
        dense.to_sparse(),
        torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,)),
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr((2, 2)),
        torch.quantize_per_tensor(dense, 0.25, 9, torch.quint8),
        torch.quantize_per_tensor(dense, 0.25, 0, torch.qint32),
        torch.quantize_per_channel(dense, torch.tensor([0.5, 0.25]), torch.tensor([0, 1]), 0, torch.qint8),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
    ]
    save(tensors, file)
    assert_same(tk.read(file), tensors)


class Tagged(torch.Tensor):
    pass


def test_parameters_and_subclasses_are_plain_tensors(file):
    parameter, tensor = nn.Parameter(torch.ones(2)), torch.ones(2)
    parameter.note = tensor.note = "an attribute"
    torch.save([nn.Parameter(torch.ones(2)), parameter, tensor, torch.ones(2).as_subclass(Tagged)], file)
    assert_same(tk.read(file), [torch.ones(2)] * 4)


def test_a_meta_tensor_keeps_its_shape(file):
    torch.save(torch.empty(2, 3, device="meta"), file)
    found = tk.read(file)
    assert (found.device.type, found.shape) == ("meta", (2, 3))


@saved_by(torch.save, save_older)
@pytest.mark.parametrize("device", ["cuda:3", "mps", "xla:0"])
def test_tensors_from_any_device_arrive_on_the_cpu(save, device, file, monkeypatch):
    source, target = network(), network()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: device)
    save(source.state_dict(), file)
    assert device.encode() in file.read_bytes()
    assert_same(tk.read(file), source.state_dict())
    tk.load_weights(target, file)
    assert_same(target.state_dict(), source.state_dict())


def test_a_tensor_that_its_device_saved_as_an_array_reads(file):
    class OnDevice:
        def __reduce__(self):
            array = torch.arange(3.0).numpy()
            return _rebuild_device_tensor_from_numpy, (array, torch.bfloat16, "xla:0", False)

    torch.save(OnDevice(), file)
    assert_same(tk.read(file), torch.arange(3.0).bfloat16())


def test_a_file_from_python_2_reads(file):
    def text(word):
        return b"U" + bytes([len(word)]) + word

    storage = b"(%bctorch.cuda\nFloatStorage\n%b%b\x8a\1\3NtQ" % (text(b"storage"), text(b"94"), text(b"cuda:1"))
    tensor = b"ctorch._utils\n_rebuild_tensor\n(%bK\1\x8a\1\2\x85\x8a\1\1\x85tR" % storage
    weights = b"\x80\2ccollections\nOrderedDict\n]](%b%bea\x85R." % (text(b"weight"), tensor)
    header = b"".join(pickle.dumps(part, 2) for part in (torch.serialization.MAGIC_NUMBER, 1001, {}))
    file.write_bytes(header + weights + b"\x80\2]%ba." % text(b"94") + struct.pack("<q3f", 3, 1, 2, 3))
    assert_same(tk.read(file), OrderedDict(weight=torch.tensor([2.0, 3.0])))


def test_a_file_from_a_big_endian_machine_reads(file):
    tensor = torch.tensor([1.5 - 2j, 3j])
    torch.save(tensor, file)
    changes = {"byteorder": b"big", "data/0": tensor.numpy().astype(">c8").tobytes()}
    rezip(file, changes.get)
    assert_same(tk.read(file), tensor)


@saved_by(torch.save, save_older, save_plain)
def test_a_whole_pickled_module_is_a_record_whose_weights_load(save, file):
    source, target = network(), network()
    save(source, file)
    found = tk.read(file)
    assert found.class_name == "torch.nn.modules.container.Sequential"
    assert_same(found.fields["_modules"]["0"].fields["_parameters"]["weight"], source[0].weight.detach())
    tk.load_weights(target, file)
    assert_same(target.state_dict(), source.state_dict())


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale, self.sizes = network(), torch.ones(2), [1, 2]
        self.register_buffer("shift", torch.rand(2))

    def forward(self, x):
        return self.body(x) * self.scale + self.shift


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 cannot write TorchScript")


@needs_torchscript
@pytest.mark.parametrize("is_traced", [False, True])
def test_torchscript_reads_as_its_state_dict(is_traced, file):
    model = Scaled().eval()
    compiled = torch.jit.trace(model, torch.ones(2, 3)) if is_traced else torch.jit.script(model)
    compiled.save(str(file))
    assert_same(tk.read(file), model.state_dict())


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x * self.weight

    @torch.jit.export
    def __getstate__(self):
        return self.weight, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.weight, self.training = state


@needs_torchscript
def test_a_scripted_module_that_packs_its_own_state_does_not_lose_it(file):
    torch.jit.script(nn.Sequential(Packed())).save(str(file))
    assert_same(tk.read(file), OrderedDict({"0.state": (torch.ones(2), True)}))


@needs_torchscript
def test_frozen_torchscript_is_refused_with_the_reason(file):
    torch.jit.freeze(torch.jit.script(network().eval())).save(str(file))
    with pytest.raises(tk.UnsupportedError, match="frozen"):
        tk.read(file)


@saved_by(torch.save, save_deflated)
def test_tensors_of_many_blocks_read(save, file):
    base = torch.arange(1_200_000, dtype=torch.int32).view(1000, 1200)
    tensors = [base[700:], base.t(), base[::3, 5::7], base]
    save(tensors, file)
    assert_same(tk.read(file), tensors)


@pytest.mark.parametrize("part", [slice(None), slice(3), slice(None, None, 2)], ids=["whole", "start", "strided"])
@pytest.mark.parametrize("size", [10, 1_200_000])
def test_a_flipped_bit_anywhere_in_a_storage_is_found(part, size, file):
    base = torch.arange(float(size))
    torch.save(base[part], file)
    flip_a_bit(file, base[-3:])
    with pytest.raises(tk.DamagedError, match="data/0 does not match its CRC") as caught:
        tk.read(file)
    assert str(file) in str(caught.value)


def test_a_flipped_bit_in_the_pickle_is_found(file):
    torch.save({"epoch": 3}, file)
    file.write_bytes(file.read_bytes().replace(b"epoch", b"epoci"))
    with pytest.raises(tk.DamagedError, match=r"data\.pkl does not match its CRC"):
        tk.read(file)


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="this torch always writes CRCs")
def test_a_file_saved_without_crcs_reads(file):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(views(), file)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(tk.read(file), views())


def test_loading_the_model_does_not_read_the_optimizer(file):
    source, target = network(), network()
    optimizer = torch.optim.Adam(source.parameters())
    source(torch.rand(5, 3)).square().sum().backward()
    optimizer.step()
    torch.save({"model": source.state_dict(), "optimizer": optimizer.state_dict()}, file)
    flip_a_bit(file, optimizer.state[source[0].weight]["exp_avg"])
    tk.load_weights(target, file)
    assert_same(target.state_dict(), source.state_dict())
    with pytest.raises(tk.DamagedError, match="CRC"):
        tk.read(file)


def test_damaged_weights_leave_the_model_untouched(file):
    source, target = network(), network()
    before = {name: tensor.clone() for name, tensor in target.state_dict().items()}
    torch.save(source.state_dict(), file)
    flip_a_bit(file, source[2][1].weight.detach())
    with pytest.raises(tk.DamagedError, match="CRC"):
        tk.load_weights(target, file)
    assert_same(dict(target.state_dict()), before)


@saved_by(torch.save, save_older, save_plain, save_tar)
def test_a_file_that_is_cut_short_anywhere_says_so(save, file):
    save({"weight": torch.arange(1.0, 200.0)}, file)
    # What follows a tar's last member is padding.
    data = file.read_bytes().rstrip(b"\0")
    for size in [*range(20, len(data), 37), len(data) - 1]:
        file.write_bytes(data[:size])
        with pytest.raises(tk.DamagedError, match="cut short"):
            tk.read(file)


@pytest.mark.parametrize(("data", "fact"), [(None, "data/0 is missing"), (b"1234", "reaches past")])
def test_a_missing_or_short_storage_is_damage(data, fact, file):
    torch.save(torch.ones(4), file)
    rezip(file, {"data/0": data}.get)
    with pytest.raises(tk.DamagedError, match=fact):
        tk.read(file)


def test_several_files_in_one_are_not_taken_for_the_last(file):
    torch.save(torch.ones(4), file)
    file.write_bytes(file.read_bytes() * 2)
    with pytest.raises((tk.UnsupportedError, tk.DamagedError), match="several zip files"):
        tk.read(file)


def test_a_damaged_magic_number_is_not_taken_for_the_contents(file):
    save_older(torch.ones(4), file)
    file.write_bytes(file.read_bytes().replace(b"\x6c\xfc", b"\x6d\xfc", 1))
    with pytest.raises(tk.UnsupportedError, match="not a checkpoint"):
        tk.read(file)


def test_a_few_bytes_that_expand_to_a_huge_tensor_are_refused(file):
    torch.save(torch.ones(1).expand(1 << 40), file)
    with pytest.raises(tk.UnsupportedError, match="past the limit"):
        tk.read(file)


@saved_by(torch.save, save_older, save_deflated, save_tar)
def test_a_corrupt_file_raises_only_our_errors(save, file):
    save(views(), file)
    assert refusals(file) > 10
