"""`recipe=lightning`: train an unchanged LightningModule. docs/lightning.md is its manual."""

from launcher.lightning.recipe import Lightning

__all__ = ["Lightning"]
