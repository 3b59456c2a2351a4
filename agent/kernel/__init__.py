"""Writes a NodePlan to the kernel and keeps it there."""
