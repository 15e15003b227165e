// The playground: a person plays the agent's part in an episode.

import { getJson } from "../shared/api.js";
import { createButton, getElement, el, setChildren } from "../shared/dom.js";
import { withErrorDisplay, startPage } from "../shared/page.js";
import { buildEpisodeUrl, readUrlState } from "./url.js";
import { showConfirmDialog } from "./confirm-dialog.js";
import { Episode } from "./episode.js";
import { suppressRepeatedEvents } from "./repeat-guard.js";
import { showRecentEpisodes } from "./recent.js";
import { showEpisode, showProgress } from "./episode-view.js";
import { initTaskPicker } from "./tasks.js";

const [KEEP, END] = ["Keep it open", "End it"];
let episode = null;
let highlightTask;
/** The body of the pending open request. A newer request supersedes it. */
let pendingOpenRequest = null;

function onChange() {
  showProgress(episode);
  showRecentEpisodes(episode.saved.name);
}

/** Show the episode `next`, or the welcome view if it is null. The previous episode is discarded if unused. */
function setEpisode(next) {
  episode?.removeEventListener("change", onChange);
  episode?.watch(false);
  if (episode && episode !== next && !episode.isUsed) episode.discard();
  episode = next;
  getElement("main").dataset.view = episode ? "episode" : "tasks";
  getElement("welcome").hidden = Boolean(episode);
  getElement("episode").hidden = getElement("to-episode").hidden = !episode;
  document.title = `${episode?.taskId ?? "Playground"} · gym-host`;
  highlightTask(episode?.saved.opening);
  showRecentEpisodes(episode?.saved.name);
  if (!episode) return;
  showEpisode(episode);
  episode.addEventListener("change", onChange);
  episode.watch();
}

async function openEpisode(body, row, drafts) {
  if (JSON.stringify(body) === JSON.stringify(pendingOpenRequest)) return;
  const previous = episode;
  const question = "It has no grade yet. If you keep it open, you can come back to it under Your episodes.";
  const choice =
    previous?.isOpen && previous.isUsed
      ? await showConfirmDialog("End the open episode?", question, [KEEP, END])
      : KEEP;
  if (choice === null) return;
  setPendingOpenRequest(body);
  try {
    if (choice === END) await previous.end();
    const opened = await Episode.open(body, row, drafts);
    if (pendingOpenRequest !== body) return opened.discard();
    history[episode && !episode.isUsed ? "replaceState" : "pushState"](null, "", buildEpisodeUrl(opened.saved));
    setEpisode(opened);
    if (opened.isOpen) getElement("title").focus();
  } finally {
    if (pendingOpenRequest === body) setPendingOpenRequest(null);
  }
}

function setPendingOpenRequest(body) {
  pendingOpenRequest = body;
  getElement("main").ariaBusy = Boolean(body);
  getElement("opening").textContent = body ? `Opening ${body.task_id ?? "your task"}…` : "";
}

/** Show the URL's episode. If it is not stored in this browser, offer to open the URL's task. */
function applyUrlState() {
  const { environment, task, episode: name } = readUrlState();
  setEpisode(name ? Episode.load(name) : null);
  const openLinkedTask = withErrorDisplay(() => openEpisode({ environment, task_id: task }));
  const explanation = " An episode is kept only where it was played, and not if you only looked at it.";
  const notFoundMessage = [el("strong", "This browser does not have that episode."), explanation];
  setChildren(
    getElement("linked"),
    name && !episode ? el("p.notice", notFoundMessage) : null,
    environment && task ? createButton("button.primary", ["Play ", el("code", task)], openLinkedTask) : null,
  );
}

const restartEpisode = () => openEpisode({ ...episode.saved.opening }, episode.row, episode.drafts);

async function forkEpisode() {
  if (pendingOpenRequest) return;
  const [source, request] = [episode, { task_id: `a fork of ${episode.taskId ?? "your task"}` }];
  setPendingOpenRequest(request);
  try {
    const fork = await source.fork();
    if (episode !== source) return showRecentEpisodes(episode?.saved.name);
    history.pushState(null, "", buildEpisodeUrl(fork.saved));
    setEpisode(fork);
    if (fork.isOpen) getElement("title").focus();
  } finally {
    if (pendingOpenRequest === request) setPendingOpenRequest(null);
  }
}

async function endEpisode() {
  const target = episode;
  if (await showConfirmDialog("End this episode?", "It gets no grade. To be graded now, use Send and stop.", [END]))
    await target.end();
}

startPage(async () => {
  const { environments } = await getJson("v1/environments");
  suppressRepeatedEvents();
  highlightTask = initTaskPicker(environments, readUrlState().environment, openEpisode);
  getElement("restart").addEventListener("click", withErrorDisplay(restartEpisode));
  getElement("fork").addEventListener("click", withErrorDisplay(forkEpisode));
  getElement("end").addEventListener("click", withErrorDisplay(endEpisode));
  // A narrow window has room for either the tasks or the episode.
  getElement("to-tasks").addEventListener("click", () => (getElement("main").dataset.view = "tasks"));
  getElement("to-episode").addEventListener("click", () => (getElement("main").dataset.view = "episode"));
  addEventListener("hashchange", withErrorDisplay(applyUrlState));
  getElement("main").hidden = false;
  applyUrlState();
});
