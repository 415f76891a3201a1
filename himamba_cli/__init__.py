"""Upscale pictures and video with Hi-Mamba and VSRM."""
