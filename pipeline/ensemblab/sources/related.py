"""Find the images that are related: copies of one picture, frames of one clip, or members of one group."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import fft, sparse

from ensemblab.data.splits import Mask, generator, members_of
from ensemblab.sources.listing import Indices, Listing, Pixels

Spectra = NDArray[np.float32]  # (n, WAVES, WAVES): each image's lowest frequencies
SIDE, WAVES = 32, 16
COPY = 0.2  # the largest cosine distance between copies. benchmarks/duplicates.py measures both kinds of error
NEARER = 0.25  # relatives are also this much nearer than the images that merely look like them
NEIGHBOURS = 8  # an image's eighth nearest is taken for one of those
CROWD = 32  # unless up to this many stand apart from all others: those are one picture's copies
MOST = 0.4  # the quantile of a frame's distances to its class. So a still clip is found if it is less of its class
FLOOR = 0.08  # the share of its reach that an image keeps among any number of neighbours, such as a still clip's frames
POWER = 0.7  # of each wave's strength
TREES, LEAF = 12, 128
SAMPLE, FEW = 256, 32  # the most and the fewest images from which to tell what a class looks like
EXPORTED = re.compile(r"([^/]+)\.rf\.\w+\.\w+$")  # Roboflow's name for each of up to 50 augmentations of a picture
NUMBERED = re.compile(r"(.*?)(\d+)([^\d/]*)\.\w+")


class Relations:
    """Among the listing's images at `indices`, whose `pixels` these are. `identical` numbers the distinct ones."""

    def __init__(self, listing: Listing, indices: Indices, pixels: Sequence[Pixels]) -> None:
        labels, names = listing.labels[indices], [listing.name(index) for index in indices]
        spectra = np.stack([_spectrum(x, *listing.padded.get(n, (1, 1))) for n, x in zip(indices, pixels, strict=True)])
        self.identical = np.arange(len(listing.labels))
        self.identical[indices] = indices[first_alike(pixels)]
        sets = [*_exports(names, labels), *_clips(names, labels, spectra)]
        for keys in (self.identical, listing.groups):
            sets += [] if keys is None else [members for members in members_of(keys[indices]) if len(members) > 1]
        # A set is a node of its own, so that it holds together whichever of its images are left out.
        nodes = len(self.identical) + np.arange(len(sets) + 1)
        in_sets = (np.stack([indices[each], np.full(len(each), nodes[number])]) for number, each in enumerate(sets))
        self.edges, self.nodes = np.hstack([indices[_copies(spectra, labels)], *in_sets]), int(nodes[-1])

    def groups(self, among: Mask) -> Indices:
        """A number for each image, which it shares with those that it is related to through images `among` these."""
        edges = self.edges[:, np.pad(among, (0, self.nodes - len(among)), constant_values=True)[self.edges].all(axis=0)]
        graph = sparse.coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (self.nodes, self.nodes))
        return sparse.csgraph.connected_components(graph, directed=False)[1][: len(among)].astype(np.int64)


def first_alike(images: Iterable[Pixels]) -> Indices:
    """For each image, the position of the first with the same pixels."""
    first: dict[bytes, int] = {}
    return np.array([first.setdefault(hashlib.sha256(x.data).digest(), n) for n, x in enumerate(images)], np.int64)


def _spectrum(pixels: Pixels, across: float, down: float) -> Spectra:
    """Of the middle that has these shares of the sides, stretched to a square."""
    width, height = max(1, round(across * pixels.shape[1])), max(1, round(down * pixels.shape[0]))
    pixels = pixels[(pixels.shape[0] - height) // 2 :, (pixels.shape[1] - width) // 2 :][:height, :width]
    grey = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("F")
    waves = fft.dctn(np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR)), norm="ortho")[:WAVES, :WAVES]
    waves[0, 0] = 0  # the brightness
    return np.asarray(waves * (np.linalg.norm(waves) > SIDE / 2))  # under half a grey level, there is no picture


def _unit(spectra: Spectra) -> NDArray[np.float32]:
    flat = spectra.reshape(len(spectra), -1)
    return np.asarray(flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(1e-6))


def _detail(spectra: Spectra) -> Spectra:
    """Look-alikes share a few strong waves, and only copies share the many weak ones. So all count about alike."""
    weighted = spectra * np.hypot(*np.indices((WAVES, WAVES), np.float32))
    return _unit(np.sign(weighted) * np.abs(weighted) ** POWER).reshape(spectra.shape)


def _distances(these: Spectra, those: Spectra) -> NDArray[np.float32]:
    """The least over the eight ways to turn and mirror a square. Mirroring negates every other wave."""
    odd, flat = np.resize(np.array([1, -1], np.float32), WAVES), these.reshape(len(these), -1)
    mirrored = (those, those * odd, those * odd[:, None], those * odd * odd[:, None])
    ways = np.stack([*mirrored, *(each.mT for each in mirrored)]).reshape(8 * len(those), -1)
    return np.asarray(1 - (ways @ flat.T).reshape(8, len(those), -1).max(axis=0).T)


def _copies(spectra: Spectra, labels: Indices) -> Indices:
    """Pairs of positions, (2, pairs), whatever their classes."""
    rng, detail, reach = generator(0, "copies"), np.empty_like(spectra), np.full(len(labels), COPY)
    for members in members_of(labels):
        pool = members if len(members) >= FEW else np.arange(len(labels))
        others = _detail(spectra[rng.choice(pool, min(SAMPLE, len(pool)), replace=False)])
        for rows in np.array_split(members, len(members) // 4096 + 1):
            detail[rows] = _detail(spectra[rows])
            if len(others) >= FEW:  # where a quarter of a class is this near, that is what the class looks like
                reach[rows] = np.minimum(COPY, NEARER * np.sort(_distances(detail[rows], others))[:, len(others) // 4])
    return _near_pairs(detail, reach, rng)


def _near_pairs(detail: Spectra, reach: NDArray[np.float64], rng: np.random.Generator) -> Indices:
    """Within the `reach` of both, which shrinks among near neighbours. Only a random tree's leaves are searched."""
    points = _unit(np.abs(detail[:, :8, :8]) + np.abs(detail[:, :8, :8]).mT)  # the same however it is turned
    pairs, gaps, least = [], [], FLOOR * reach
    for _ in range(TREES if len(detail) > LEAF else 1):
        for leaf in _leaves(points, np.arange(len(detail)), rng):
            distances = _distances(detail[leaf], detail[leaf])
            np.fill_diagonal(distances, np.inf)
            nearest = np.argsort(distances)[:, : max(NEIGHBOURS, min(CROWD, len(leaf) - 1))]
            distances = np.take_along_axis(distances, nearest, axis=1)
            beyond = np.where(distances[:, :-1] < NEARER * distances[:, 1:], distances[:, 1:], 0)  # after a gap
            distances = distances[:, :NEIGHBOURS]
            unrelated = np.maximum(distances[:, -1], beyond.max(axis=1, initial=0))
            reach[leaf] = np.minimum(reach[leaf], np.maximum(least[leaf], NEARER * unrelated))
            rows, columns = np.nonzero(distances < reach[leaf, None])
            pairs.append(leaf[np.stack([rows, nearest[rows, columns]])])
            gaps.append(distances[rows, columns])
    found = np.hstack(pairs)
    return found[:, np.concatenate(gaps) < reach[found].min(axis=0)]


def _leaves(points: NDArray[np.float32], rows: Indices, rng: np.random.Generator) -> Iterator[Indices]:
    """Halve the rows along the line between two of them, and so on."""
    if len(rows) <= LEAF:
        yield rows
        return
    one, other = points[rng.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(points[rows] @ (one - other))], 2):
        yield from _leaves(points, half, rng)


def _exports(names: list[str], labels: Indices) -> Iterator[Indices]:
    pictures: dict[tuple[str, int], list[int]] = {}
    for row, found in enumerate(map(EXPORTED.search, names)):
        if found:
            pictures.setdefault((found[1], labels[row]), []).append(row)
    return (np.array(rows) for rows in pictures.values() if len(rows) <= 50)


def _clips(names: list[str], labels: Indices, spectra: Spectra) -> Iterator[Indices]:
    """Shots: runs of numbered files, each far nearer to the next than to most of its class.

    So are the photos of one camera or product. A clip's frames also drift apart with time, or else are all but equal.
    """
    rng = generator(0, "clips")
    for members in members_of(labels):
        series: dict[tuple[str, ...], list[tuple[int, int]]] = {}
        for row in members:
            if found := NUMBERED.fullmatch(names[row]):
                series.setdefault(found.group(1, 3), []).append((int(found[2]), row))
        others = _unit(spectra[rng.permutation(members)[:SAMPLE], :8, :8])
        for frames in (np.array([row for _, row in sorted(each)]) for each in series.values() if len(each) > 2):
            coarse, some = _unit(spectra[frames, :8, :8]), rng.permutation(len(frames))[:SAMPLE]
            steps, reach = _steps(coarse), NEARER * np.median(np.quantile(1 - coarse[some] @ others.T, MOST, axis=1))
            drifts = np.median(steps) < np.median(_steps(coarse[some])) / 2
            still = np.median(_steps(_unit(_detail(spectra[frames[some]])))) < COPY
            if np.median(steps) < reach and (drifts or still):
                yield from np.split(frames, np.flatnonzero(steps > reach / NEARER) + 1)


def _steps(points: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(1 - (points[1:] * points[:-1]).sum(axis=1))
