"""Every draw derives from (seed, purpose, epoch), so evaluating or resuming cannot shift a later one."""

import hashlib

import torch


def _derive(seed: int, purpose: str, epoch: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}/{epoch}".encode()).digest()[:8])


def generator(seed: int, purpose: str, epoch: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(_derive(seed, purpose, epoch))


def reseed(seed: int, purpose: str, epoch: int = 0) -> None:
    """Seed the global generators, which initialisation and all noise draw from."""
    torch.manual_seed(_derive(seed, purpose, epoch))
