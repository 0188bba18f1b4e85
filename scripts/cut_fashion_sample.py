"""Cut the bundled sample from Fashion-MNIST: the first 500 images of each class, from each official split.

    python scripts/cut_fashion_sample.py ROOT

ROOT is torchvision's folder. Fashion-MNIST is downloaded into it unless ROOT/FashionMNIST/raw has it.
"""

import argparse
from pathlib import Path

import numpy as np
from torchvision.datasets import FashionMNIST

SAMPLE = Path(__file__).resolve().parent.parent / "pipeline/ensemblab/sources/fashion_sample/fashion-sample.npz"
PER_CLASS = 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    root = parser.parse_args().root
    arrays = {}
    for split in ("train", "test"):
        full = FashionMNIST(root, train=split == "train", download=True)
        images, labels = full.data.numpy(), full.targets.numpy()
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:PER_CLASS] for label in np.unique(labels)]))
        arrays |= {f"{split}_images": images[chosen], f"{split}_labels": labels[chosen].astype(np.uint8)}
    np.savez_compressed(SAMPLE, classes=FashionMNIST.classes, **arrays)
    print(f"{SAMPLE}: {SAMPLE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
