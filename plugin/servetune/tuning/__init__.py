"""What runs in the builder: export, calibration, gate and race."""
