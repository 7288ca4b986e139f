"""A workspace's secrets: programs may read them, and they are masked in what is sent to a model or stored."""

from runs.workspace.secrets.known import masked, masker_for, masker_with
from runs.workspace.secrets.masks import MASK_START, Masker, masks_refuse

__all__ = ["MASK_START", "Masker", "masked", "masker_for", "masker_with", "masks_refuse"]
