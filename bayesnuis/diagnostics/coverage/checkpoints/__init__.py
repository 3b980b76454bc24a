"""Verification that a checkpoint belongs to a coverage study.

`identity` compares the stored settings and the values from `probes`. For a file in version 1 of
the format, which has no probe values, it uses `replay`.
"""
