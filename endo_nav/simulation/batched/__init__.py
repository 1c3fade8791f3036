"""A torch renderer of endoscopic views in batches, which trains the depth network.

It runs on the training device, and randomizes more than the video simulator does. Image tensors
are (view, channel, row, column), lengths are in mm, and random numbers come from torch's generator.
"""
