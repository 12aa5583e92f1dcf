"""The formula, on which every model runs alone: rotate, look up the bias, gather, attend. Also resampling."""
