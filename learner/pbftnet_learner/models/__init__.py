"""The built-in networks, their training and their data sets."""

lazy from pbftnet_learner.models.networks import build_model

__all__ = ["build_model"]
