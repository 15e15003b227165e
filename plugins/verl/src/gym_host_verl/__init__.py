"""A verl agent loop that plays a gym-host server's episodes over HTTP."""
