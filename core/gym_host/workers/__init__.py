"""Running a server in one or several processes: start-up, shutdown, and replacing workers that exit."""
