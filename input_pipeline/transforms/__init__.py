"""Grain transforms. Each is thread-safe, and returns a new dict in place of changing its input."""

from input_pipeline.transforms.actions import ChunkActions
from input_pipeline.transforms.augment import AddNoise, Gain, SpecAugment
from input_pipeline.transforms.image import DecodeImage, DecodeRandomCrop, RandomFlip
from input_pipeline.transforms.log_mel import LogMel
from input_pipeline.transforms.prior import AlignmentPrior
from input_pipeline.transforms.speech_tokens import TokenizeSpeech
from input_pipeline.transforms.text import TokenizeText

__all__ = [
    "AddNoise",
    "AlignmentPrior",
    "ChunkActions",
    "DecodeImage",
    "DecodeRandomCrop",
    "Gain",
    "LogMel",
    "RandomFlip",
    "SpecAugment",
    "TokenizeSpeech",
    "TokenizeText",
]
