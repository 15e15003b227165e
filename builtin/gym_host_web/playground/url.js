// The URL fragment: `#environment=…&task=…&episode=…`. The episode name is only a key in this browser's storage.

export const readUrlState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Return the URL fragment for a stored episode. */
export function buildEpisodeUrl({ name, opening: openRequest }) {
  const task = openRequest.task_id == null ? {} : { task: openRequest.task_id };
  return `#${new URLSearchParams({ environment: openRequest.environment, ...task, episode: name })}`;
}
