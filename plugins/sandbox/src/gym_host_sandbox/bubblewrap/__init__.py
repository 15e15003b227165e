"""The default back end: bubblewrap, with no daemon, image or root access."""
