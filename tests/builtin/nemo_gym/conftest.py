from helpers.worker_fleet import fleet, pair  # noqa: F401
