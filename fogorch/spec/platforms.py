"""What an image was built for, and which engines can run it."""

from __future__ import annotations

from dataclasses import dataclass

from fogorch.spec.stack import ARCHITECTURES

_BASELINES = {"amd64": "v1", "arm64": "v8"}


@dataclass(frozen=True, slots=True)
class Platform:
    """An empty `variant` is the architecture's baseline, or is not known."""

    os: str
    arch: str
    variant: str = ""

    @classmethod
    def parse(cls, text: str) -> Platform:
        """From such as `linux/arm/v7` or `aarch64`. With `linux` alone, the architecture is empty."""
        parts = text.lower().split("/")
        if len(parts) == 1 and parts != ["linux"]:
            parts.insert(0, "linux")
        os, arch, variant, *_ = (*parts, "", "")
        arch = ARCHITECTURES.get(arch, arch)
        return cls(os, arch, "" if variant == _BASELINES.get(arch) else variant)

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.arch, self.variant)))

    def runs(self, built: Platform) -> bool:
        """A variant also runs what was built for earlier ones: v7 runs v6."""
        is_new_enough = not self.variant or built.variant <= self.variant
        return self.os == built.os and self.arch in ("", built.arch) and is_new_enough
