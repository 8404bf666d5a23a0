"""The model's second term: how the floor of the valley moves with the other settings.

The valley is inferred from the trials at the user's own settings, and this term given the valley. So whatever the
other settings do, the peak for the user's own is never the worse for it.
"""
