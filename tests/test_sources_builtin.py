"""The built-in data sets, as miniatures in their published layouts, served from this machine."""

import dataclasses
import errno
import gzip
import hashlib
import io
import pickle
import socket
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from ensemblab.config.catalog import SOURCES
from ensemblab.config.specs import DataSpec
from ensemblab.data.store import read_data
from ensemblab.errors import UserError
from ensemblab.sources import builtin
from ensemblab.sources.prepare import prepare
from ensemblab.study import Study

NOISE = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A loopback server of `files`, which stands in for every real address. `fault` makes it misbehave."""
    state = SimpleNamespace(files={}, fault=None, sent=0, cache=tmp_path / "cache")
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = state.files.get(self.path[1:])
            if body is None:
                return self.send_error(404)
            state.sent += "Method" not in self.headers  # torchvision first probes for redirects, with that header
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if state.fault else body)
            return over.wait() if state.fault == "hang" else None

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = state.url = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("ENSEMBLAB_CACHE", str(state.cache))
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest: resolve(host, *rest) if host == "127.0.0.1" else pytest.fail(host)
    )
    for kind in (datasets.CIFAR10, datasets.CIFAR100):
        monkeypatch.setattr(kind, "url", url + kind.filename)
    monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [url])
    monkeypatch.setattr(datasets.DTD, "_URL", url + "dtd-r1.0.1.tar.gz")
    monkeypatch.setattr(datasets.FGVCAircraft, "_URL", url + "fgvc-aircraft-2013b.tar.gz")
    monkeypatch.setattr(datasets.Flowers102, "_download_url_prefix", url)
    yield state
    over.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    def go(source, train_images=2, name="a", **settings):
        monkeypatch.setitem(SOURCES, source, dataclasses.replace(SOURCES[source], train_images=train_images))
        prepare(DataSpec(name=name, source=source, **{"validation": 0.0, **settings}), Study.at(tmp_path))
        return read_data(tmp_path / "data" / name)

    return go


def md5(content):
    return hashlib.md5(content).hexdigest()


def tar(files, mode="w:gz"):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def mat(**arrays):
    savemat(stream := io.BytesIO(), arrays)
    return stream.getvalue()


def photo(shade, banner=0):
    """Lossless, whatever its name says, so that the shade identifies it."""
    pixels = np.full((40 + banner, 60), shade, np.uint8)
    pixels[40:] = 255
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def shades(data):
    """The train, val and test splits, each as {brightest pixel: class name}."""
    return [
        {int(image.max()): data.info.classes[label] for image, label in zip(split.images, split.labels, strict=True)}
        for split in (data.train, data.val, data.test)
    ]


def serve_cifar(site, monkeypatch, kind=datasets.CIFAR10):
    rows = NOISE.transpose(0, 3, 1, 2).reshape(4, -1)
    files = {
        "train": pickle.dumps({"data": rows[:2], "labels": [1, 0]}),
        "test": pickle.dumps({"data": rows[2:], "labels": [0, 1]}),
        "meta": pickle.dumps({"names": ["ship", "frog"]}),
    }
    site.files[kind.filename] = tar({f"{kind.base_folder}/{name}": content for name, content in files.items()})
    monkeypatch.setattr(kind, "tgz_md5", md5(site.files[kind.filename]))
    monkeypatch.setattr(kind, "train_list", [["train", md5(files["train"])]])
    monkeypatch.setattr(kind, "test_list", [["test", md5(files["test"])]])
    monkeypatch.setattr(kind, "meta", {"filename": "meta", "key": "names", "md5": md5(files["meta"])})


def serve_aircraft(site):
    files = {f"images/{shade}.jpg": photo(shade, banner=20) for shade in (1, 2, 3, 4)}
    files |= {"variants.txt": b"DC-3\nA 300\n", "images_variant_train.txt": b"1 A 300\n2 DC-3\n"}
    files |= {"images_variant_val.txt": b"3 DC-3\n", "images_variant_test.txt": b"4 A 300\n"}
    site.files["fgvc-aircraft-2013b.tar.gz"] = tar({f"fgvc-aircraft-2013b/data/{k}": v for k, v in files.items()})


@pytest.mark.parametrize(("source", "kind"), [("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)])
def test_studies_that_start_together_share_one_download(site, monkeypatch, prepared, source, kind):
    serve_cifar(site, monkeypatch, kind)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda name: prepared(source, name=name), "abc"))
    assert site.sent == 1
    for data in results:
        np.testing.assert_array_equal(data.train.images, NOISE[:2])
        assert [data.info.classes[label] for label in data.train.labels] == ["frog", "ship"]


@pytest.mark.parametrize("fault", ["cut", "hang"])
@pytest.mark.parametrize("source", ["cifar10", "aircraft"])  # with a checksum, and without
def test_an_interrupted_download_leaves_nothing_and_the_next_try_works(site, monkeypatch, prepared, source, fault):
    serve_cifar(site, monkeypatch)
    serve_aircraft(site)
    site.fault = fault
    with monkeypatch.context() as patch:
        patch.setattr(builtin, "SILENCE_SECONDS", 0.2)
        with pytest.raises(UserError, match=r"Could not download|cannot be unpacked"):
            prepared(source)
    assert [path for path in site.cache.iterdir() if path.suffix != ".lock"] == []
    site.fault = None
    assert len(prepared(source).train) == 2


def test_what_a_killed_extraction_left_is_not_used(site, prepared):
    serve_aircraft(site)
    put(site.cache, {".fgvc-aircraft-2013b.part/fgvc-aircraft-2013b/data/half.txt": b""})
    prepared("aircraft")
    assert not list(site.cache.rglob("half.txt"))


def test_a_failed_download_says_which_files_go_where_and_then_they_are_used(site, monkeypatch, prepared):
    files = {}
    for prefix, pixels in (("train", NOISE[:2, :28, :28, 0]), ("t10k", NOISE[2:, :28, :28, 0])):
        files[f"{prefix}-images-idx3-ubyte.gz"] = gzip.compress(struct.pack(">4i", 2051, 2, 28, 28) + pixels.tobytes())
        files[f"{prefix}-labels-idx1-ubyte.gz"] = gzip.compress(struct.pack(">2i", 2049, 2) + bytes([9, 1]))
    monkeypatch.setattr(datasets.FashionMNIST, "resources", [(name, md5(content)) for name, content in files.items()])
    raw = site.cache / "FashionMNIST" / "raw"
    with pytest.raises(UserError) as refusal:
        prepared("fashion-mnist")
    assert all(f"{site.url}{name}\n    to {raw / name}" in str(refusal.value) for name in files)
    put(raw, files)
    data = prepared("fashion-mnist")
    np.testing.assert_array_equal(data.test.images, NOISE[2:, :28, :28, :1])
    assert [data.info.classes[label] for label in data.test.labels] == ["Ankle boot", "Trouser"]


def test_a_wrong_archive_is_named_and_left_alone(site, prepared):
    put(site.cache, {"cifar-10-python.tar.gz": b"<html>"})
    with pytest.raises(UserError, match=r"cifar-10-python\.tar\.gz is cut short or is another file"):
        prepared("cifar10")
    assert (site.cache / "cifar-10-python.tar.gz").read_bytes() == b"<html>"


@pytest.mark.parametrize("name", ["train", "meta"])
def test_a_pickle_that_is_not_cifars_own_is_never_loaded(site, monkeypatch, prepared, name):
    serve_cifar(site, monkeypatch)
    prepared("cifar10")
    put(site.cache / "cifar-10-batches-py", {name: pickle.dumps("someone else's")})
    loaded, load = [], pickle.load
    monkeypatch.setattr(pickle, "load", lambda file, **options: loaded.append(file.name) or load(file, **options))
    with pytest.raises(UserError, match=r"Delete or replace .*cifar-10-batches-py"):
        prepared("cifar10")
    assert not any(path.endswith(name) for path in loaded)


def test_a_copy_with_fewer_images_than_published_is_refused(site, prepared):
    serve_aircraft(site)
    with pytest.raises(UserError, match=r"has 3,334 images, and the copy .* has 2\."):
        prepared("aircraft", train_images=3334)


def test_svhn_comes_channels_last_with_ten_as_zero(site, monkeypatch, prepared):
    for split, pixels in (("train", NOISE[:2]), ("test", NOISE[2:])):
        name = f"{split}_32x32.mat"
        site.files[name] = mat(X=pixels.transpose(1, 2, 3, 0), y=[[10], [7]])
        monkeypatch.setitem(datasets.SVHN.split_list, split, [site.url + name, name, md5(site.files[name])])
    data = prepared("svhn")
    np.testing.assert_array_equal(data.test.images, NOISE[2:])
    assert [data.info.classes[label] for label in data.test.labels] == ["0", "7"]


def test_aircraft_loses_its_banner_and_trains_on_train_alone(site, prepared):
    serve_aircraft(site)
    data = prepared("aircraft", validation=0.5)
    assert shades(data) == [{1: "A 300", 2: "DC-3"}, {3: "DC-3"}, {4: "A 300"}]
    assert data.info.shape == (256, 256, 3)


def test_dtd_is_its_first_partition(site, monkeypatch, prepared):
    files = {f"images/{'ab'[shade % 2]}/{shade}.jpg": photo(shade) for shade in range(5)}
    files |= {"labels/train1.txt": b"a/0.jpg\nb/1.jpg\n", "labels/val1.txt": b"a/2.jpg\nb/3.jpg\n"}
    files |= {"labels/test1.txt": b"a/4.jpg\n"}
    site.files["dtd-r1.0.1.tar.gz"] = archive = tar({f"dtd/{name}": content for name, content in files.items()})
    monkeypatch.setattr(datasets.DTD, "_MD5", md5(archive))
    assert shades(prepared("dtd", size=8)) == [{0: "a", 1: "b"}, {2: "a", 3: "b"}, {4: "a"}]


def test_flowers_follow_the_published_split_and_names(site, monkeypatch, prepared):
    site.files["102flowers.tgz"] = tar({f"jpg/image_{shade:05}.jpg": photo(shade) for shade in range(1, 7)})
    site.files["imagelabels.mat"] = mat(labels=[1, 102] * 3)
    site.files["setid.mat"] = mat(trnid=[5, 6], valid=[1, 2], tstid=[3, 4])
    for part, (name, _) in list(datasets.Flowers102._file_dict.items()):
        monkeypatch.setitem(datasets.Flowers102._file_dict, part, (name, md5(site.files[name])))
    first, last = "pink primrose", "blackberry lily"
    assert shades(prepared("flowers102", size=8)) == [{5: first, 6: last}, {1: first, 2: last}, {3: first, 4: last}]


def test_cars_says_what_to_put_where_and_then_reads_it(site, prepared):
    def annotations(*rows):
        return mat(annotations=np.array(list(rows), [("class", object), ("fname", object)]))

    with pytest.raises(UserError) as refusal:
        prepared("cars")
    files = {
        "devkit/cars_meta.mat": mat(class_names=np.array(["Volvo", "Audi"], object)),
        "devkit/cars_train_annos.mat": annotations((1, "1.jpg"), (2, "2.jpg")),
        "cars_test_annos_withlabels.mat": annotations((2, "1.jpg"), (1, "2.jpg")),
    }
    assert all(str(site.cache / "stanford_cars" / name) in str(refusal.value) for name in files)
    files |= {f"cars_{'train' if shade < 3 else 'test'}/{2 - shade % 2}.jpg": photo(shade) for shade in range(1, 5)}
    put(site.cache / "stanford_cars", files)
    assert shades(prepared("cars", size=8)) == [{1: "Volvo", 2: "Audi"}, {}, {3: "Audi", 4: "Volvo"}]


def test_imagenet_is_tested_on_val_and_ignores_a_supplied_meta_bin(site, monkeypatch, prepared):
    fields = [(name, object) for name in ("id", "wnid", "words", "gloss", "children")]
    synsets = np.array([(1, "n02", "crane", "bird", 0), (2, "n01", "crane, hoist", "machine", 0)], fields)
    devkit = {"meta.mat": mat(synsets=synsets), "ILSVRC2012_validation_ground_truth.txt": b"1\n2\n"}
    archives = {
        "devkit": tar({f"ILSVRC2012_devkit_t12/data/{name}": content for name, content in devkit.items()}),
        "train": tar({f"n0{shade}.tar": tar({f"{shade}.JPEG": photo(shade)}, "w") for shade in (1, 2)}, "w"),
        "val": tar({"val_1.JPEG": photo(3), "val_2.JPEG": photo(4)}, "w"),
    }
    with pytest.raises(UserError) as refusal:
        prepared("imagenet")
    for part, (name, _) in list(datasets.imagenet.ARCHIVE_META.items()):
        assert str(site.cache / "imagenet" / name) in str(refusal.value)
        put(site.cache / "imagenet", {name: archives[part], "meta.bin": b"not to be loaded"})
        monkeypatch.setitem(datasets.imagenet.ARCHIVE_META, part, (name, md5(archives[part])))
    monkeypatch.setattr(builtin, "IMAGENET_VAL_IMAGES", 2)
    machine, bird = "crane (n01)", "crane (n02)"
    assert shades(prepared("imagenet", size=8)) == [{1: machine, 2: bird}, {}, {3: bird, 4: machine}]


def test_a_whole_download_outlives_a_failure_to_unpack_it(site, monkeypatch, prepared):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    serve_cifar(site, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(builtin, "unpack", full)
        with pytest.raises(OSError, match="No space"):
            prepared("cifar10")
    assert (len(prepared("cifar10").train), site.sent) == (2, 1)


def test_a_download_is_not_kept_if_its_spec_changes_meanwhile(site, monkeypatch, prepared, tmp_path):
    serve_aircraft(site)
    fetch = builtin.fetch
    monkeypatch.setattr(builtin, "fetch", lambda file: (fetch(file), put(tmp_path, {"plan/data/a.json": b"{}"})))
    with pytest.raises(UserError, match=r"a\.json changed while the stage ran"):
        prepared("aircraft")


def test_an_archive_writes_nothing_outside_its_folder(site, prepared):
    site.files["fgvc-aircraft-2013b.tar.gz"] = tar({"../stray.txt": b""})
    with pytest.raises(UserError, match="leads outside"):
        prepared("aircraft")
    assert not list(site.cache.rglob("stray.txt"))
