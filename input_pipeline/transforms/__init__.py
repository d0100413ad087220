"""Grain transforms. Each is thread-safe, and returns a new dict in place of changing its input."""

from input_pipeline.transforms.log_mel import LogMel
from input_pipeline.transforms.prior import AlignmentPrior
from input_pipeline.transforms.speech_tokens import TokenizeSpeech

__all__ = ["AlignmentPrior", "LogMel", "TokenizeSpeech"]
