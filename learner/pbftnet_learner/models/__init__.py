"""The built-in networks, their data sets and SGD, and the way from any module to a task's weights.

Names are imported on first use, so that committee members never load torch.
"""

lazy from pbftnet_learner.models.modules import get_weights, set_weights
lazy from pbftnet_learner.models.networks import build_model

__all__ = ["build_model", "get_weights", "set_weights"]
