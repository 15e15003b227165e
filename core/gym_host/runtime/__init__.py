"""The runtime of one worker, `Host` and `Client`."""
