"""Runs a trace on torch: on CUDA, on Metal, or on the CPU.

Importing this package or `settings` does not import torch. Every other module here does.
"""
