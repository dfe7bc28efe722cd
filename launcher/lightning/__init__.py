"""`recipe=lightning`: train an unchanged LightningModule, without Lightning's Trainer.

`recipe.Lightning` adapts the module to the `Recipe` interface, and `callback.LightningCallback`
calls its hooks. docs/guides/lightning.md is the manual.
"""

from launcher.lightning.recipe import Lightning

__all__ = ["Lightning"]
