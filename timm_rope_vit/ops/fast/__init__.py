"""The formula's results in less time or memory. No model needs this package.

It is entered from `dispatch.attend`, and from the gather into windows, which comes before attention's `qkv`.
"""
