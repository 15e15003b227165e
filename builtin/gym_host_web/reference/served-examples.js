// Adapts the example requests, which are written for `example_counter`, to what this host serves.

import { getJson } from "../shared/api.js";
import { isObject } from "../shared/json.js";

const EXAMPLE = { environment: "example_counter", task_id: "add-3" };

/** Return a function that maps a route to one whose example request works on this host. */
export async function loadExampleAdapter() {
  const { environments } = await getJson("v1/environments");
  const candidates = environments.filter(({ tasks }) => tasks > 0);
  const environment = (candidates.find(({ name }) => name === EXAMPLE.environment) ?? candidates[0])?.name;
  if (!environment) return (route) => route;
  const [{ task_id: taskId }] = (await getJson("v1/tasks", { environment, limit: 1 })).tasks;
  const replaceNames = (value) => {
    if (!isObject(value))
      return value === EXAMPLE.environment ? environment : value === EXAMPLE.task_id ? taskId : value;
    return Object.fromEntries(Object.entries(value).map(([key, child]) => [key, replaceNames(child)]));
  };
  return (route) => {
    const body = route.requestBody?.content?.["application/json"];
    const adapted = { ...route, exampleBody: replaceNames(body?.example) };
    if (environments.length > 1) {
      if (body?.example?.task_id === EXAMPLE.task_id) adapted.exampleBody = { environment, ...adapted.exampleBody };
      adapted.parameters = route.parameters?.map((parameter) =>
        parameter.name === "environment"
          ? { ...parameter, example: encodeURIComponent(environment), isInExample: true }
          : parameter,
      );
    }
    return environment === EXAMPLE.environment ? adapted : removeExampleTool(adapted);
  };
}

/** An environment's tools are known only once an episode is open, so the user supplies a tool's name and arguments. */
function removeExampleTool(route) {
  const { params, ...message } = route.exampleBody ?? {};
  if (message.method === "tools/call") return { ...route, exampleBody: { ...message, method: "tools/list" } };
  if (route.path !== "/{tool}") return route;
  return {
    ...route,
    parameters: route.parameters.map(({ example, ...parameter }) => parameter),
    bodyVariable: "$ARGUMENTS",
  };
}
