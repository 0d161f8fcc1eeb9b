"""AOTInductor packages in FP16 and FP8, which take any shape and skip padding."""
