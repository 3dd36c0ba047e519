"""Encodes float arrays as bytes, and decodes them. Needs no torch."""

from salt_common.codecs import floating_point, quantization, rice  # noqa: F401 (registers the built-in codecs)
