"""Folders of images, read as they were delivered: never resized, rotated or colour-managed."""

from seatrial.io.images.folder import ImageFolder

__all__ = ["ImageFolder"]
