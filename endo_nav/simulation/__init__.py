"""Synthetic data with ground truth: anatomy, endoscope video, and tools seen by a camera rig.

Every generator draws from the rng that it is given, so a seed determines its output.
"""
