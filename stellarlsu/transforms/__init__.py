"""The built-in transforms."""

lazy from stellarlsu.transforms.match_resolution import MatchResolution
lazy from stellarlsu.transforms.normalize import Normalize
lazy from stellarlsu.transforms.rebin import Rebin
lazy from stellarlsu.transforms.rest_frame import RestFrame
lazy from stellarlsu.transforms.wavelet_packet import WaveletPacket

__all__ = ["MatchResolution", "Normalize", "Rebin", "RestFrame", "WaveletPacket"]
