"""A log formatter that adds the current episode's label to the records of any library or plugin."""

import logging

from gym_host.concurrency.context import current_episode


class EpisodeFormatter(logging.Formatter):
    """Starts each message with the label of the episode that is running, unless it already does.

    A record with `is_note` is formatted as its message alone, with no time or level.
    """

    def formatMessage(self, record: logging.LogRecord) -> str:
        if getattr(record, "is_note", False):
            return record.message
        episode = current_episode.get()
        if episode and not record.message.startswith(episode.label):
            record.message = f"{episode.label}: {record.message}"
        return super().formatMessage(record)
