"""The many spellings of one image."""

from collections.abc import Container


def image_name(image: str) -> str:
    """The spelling in which an engine lists the image: `docker.io/library/busybox` is `busybox:latest`."""
    name, _, digest = image.partition("@")
    name = name.removeprefix("index.docker.io/").removeprefix("docker.io/")
    if name.count("/") == 1:
        name = name.removeprefix("library/")
    repository, colon, tag = name.rpartition(":")
    if not colon or "/" in tag:  # a colon before a slash belongs to the registry's port
        repository, tag = name, "latest"
    return f"{repository}@{digest}" if digest else f"{repository}:{tag}"


def split_name(image: str) -> tuple[str, str]:
    """Returns the repository as an engine lists it, and the tag or the digest."""
    name = image_name(image)
    repository, _, reference = name.rpartition("@" if "@" in name else ":")
    return repository, reference


def full_name(image: str) -> tuple[str, str]:
    """The repository with its registry, as in `docker.io/library/busybox`, and the tag or the digest."""
    repository, reference = split_name(image)
    first, slash, _ = repository.partition("/")
    if slash and ("." in first or ":" in first or first == "localhost"):
        return repository, reference
    return f"docker.io/{'' if slash else 'library/'}{repository}", reference


def is_among(image: str, images: Container[str]) -> bool:
    return image in images or image_name(image) in images
