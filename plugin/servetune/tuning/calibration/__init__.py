"""Calibration sets, and the ranges of activations that they give."""
