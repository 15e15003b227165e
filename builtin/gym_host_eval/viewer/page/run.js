// Requests about the run that the page shows. In a suite, the URL's query string names that run.

import { getJson } from "../shared/api.js";

export const run = new URLSearchParams(location.search).get("run");

export const getRunJson = (path, query = {}) => getJson(path, { ...query, ...(run && { run }) });
