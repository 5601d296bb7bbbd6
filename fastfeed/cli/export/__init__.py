"""`fastfeed export`: a run as a plain model, which needs neither fastfeed, peft nor the base."""

from fastfeed.cli.export.command import export

__all__ = ["export"]
