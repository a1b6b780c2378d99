"use strict";

// What the report and the review page share: audio playback, and verdicts by mouse or keyboard.

const queryOne = (selector, root = document) => root.querySelector(selector);
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];

// Each page overrides these hooks. A cell is one row of the verdict table, for a clip's interval and
// a label: null, or { present, revision, other, replaced }. Only `present` is required.
const page = {
  readCells: async (clip, labels) => [], // from storage, which other tabs also write
  async writeCells(clip, labelCellPairs) {}, // stores them all, or throws
  onVerdictStored(clip, isUndo) {},
  onLastClip(clip) {},
  hasUnsavedVerdicts: () => false,
};

function showNotice(text, isError = false) {
  const notice = queryOne("#notice");
  notice.value = text;
  notice.classList.toggle("error", isError);
}

// Playback: one clip at a time, with a playhead.

const PREROLL_FRACTION = 0.12;
let currentAudio = null;

function playAudio(article, fraction) {
  const audio = queryOne("audio", article);
  if (currentAudio && currentAudio !== audio) currentAudio.pause();
  currentAudio = audio;
  if (fraction === undefined && !audio.paused) return audio.pause();
  const seekAudio = () => { audio.currentTime = fraction * audio.duration; };
  if (fraction !== undefined) {
    if (audio.readyState) seekAudio();
    else audio.addEventListener("loadedmetadata", seekAudio, { once: true });
  }
  audio.play().catch(() => {}); // rejected whenever another clip is started first
}

function showTime(viewer, fraction) {
  const { start, stop } = viewer.dataset;
  const seconds = Number(start) + fraction * (stop - start);
  const formatTime = (time) => new Date(time + 1000 * seconds).toISOString().slice(11, 22);
  const hours = Math.floor(seconds / 3600);
  const startTime = viewer.closest("article").dataset.startTime;
  const fileTime = hours ? hours + formatTime(0).slice(2) : formatTime(0).slice(3).replace(/^0/, "");
  queryOne(".time", viewer).value = fileTime + (startTime ? ` · ${formatTime(Date.parse(`${startTime}Z`))}` : "");
}

function updatePlayhead({ target: audio }) {
  const article = audio.closest("article");
  const fraction = Math.min(audio.currentTime / audio.duration || 0, 1);
  article.classList.toggle("playing", !audio.paused);
  article.classList.toggle("started", !audio.ended && fraction > 0);
  queryOne(".playhead", article).style.left = `${100 * fraction}%`;
  showTime(queryOne(".viewer", article), fraction);
  if (!audio.paused) requestAnimationFrame(() => updatePlayhead({ target: audio }));
}

function getPointerFraction(event, viewer) {
  const box = viewer.getBoundingClientRect();
  return Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1);
}

// Verdicts are stored in sequence, and a card shows its verdict only after it is stored.
// A verdict is null, or { kind, other }, where `other` names a class.

const PRESENCE_BY_VERDICT = { right: "1", wrong: "0", other: "0", unsure: "?" };
const TAB_ID = crypto.getRandomValues(new Uint32Array(2)).join("-");
const undoStack = []; // of { clip, changes }
let taskQueue = Promise.resolve();
let nPendingTasks = 0;
let nRevisions = 0;
let cardGeneration = 0; // a page increments it when it replaces its cards

const getClipIdentity = (clip) => JSON.parse(clip.dataset.clip);
const isSameLabel = (first, second) => first?.toLowerCase() === second?.toLowerCase();
const getVerdictKind = (cell) => (cell?.other ? "other" : { 1: "right", 0: "wrong", "?": "unsure" }[cell?.present]);

// `cell` is that of the card's own label.
function showVerdict(clip, cell) {
  clip.dataset.judged = getVerdictKind(cell) ?? "";
  for (const button of queryAll("[data-verdict]", clip)) {
    button.setAttribute("aria-pressed", button.dataset.verdict === clip.dataset.judged);
  }
  queryOne("[data-verdict=other]", clip).textContent = cell?.other ?? "Other";
}

async function refreshVerdict(clip) {
  const [cell] = await page.readCells(clip, [getClipIdentity(clip).label]);
  showVerdict(clip, cell);
}

function enqueueTask(task) {
  nPendingTasks += 1;
  document.body.classList.add("waiting");
  taskQueue = taskQueue.then(task).catch((error) => showNotice(error.message, true)).finally(() => {
    nPendingTasks -= 1;
    document.body.classList.toggle("waiting", nPendingTasks > 0);
    queryOne("#undo").disabled = !undoStack.length;
  });
}

// A change is { label, before, after }. This is the one rule for withdrawing changes: a cell is
// reverted only while it holds the revision that the change wrote.
async function findReversals(clip, changes) {
  const cells = await page.readCells(clip, changes.map(({ label }) => label));
  const isUnchanged = (cell, after) => (cell && after ? cell.revision === after.revision : !cell && !after);
  return changes.filter(({ after }, index) => isUnchanged(cells[index], after))
    .map(({ label, before, after }) => ({ label, before: after, after: before }));
}

async function writeChanges(clip, changes) {
  if (changes.length) await page.writeCells(clip, changes.map(({ label, after }) => [label, after]));
}

// Returns the changes that give a clip this verdict. An earlier "other" loses its second row.
async function planChanges(clip, verdict) {
  const { label } = getClipIdentity(clip);
  const [own, otherCell] = await page.readCells(clip, verdict?.other ? [label, verdict.other] : [label]);
  const isSameOther = isSameLabel(own?.other, verdict?.other);
  const isSameVerdict = isSameOther && getVerdictKind(own) === verdict?.kind;
  // Repeating another tab's verdict gives it a new revision, which that tab cannot undo.
  if (isSameVerdict && (!own || own.revision?.startsWith(TAB_ID)) && (!own?.other || otherCell?.present === "1")) return [];

  const reversals = own?.other ? await findReversals(clip, [{ label: own.other, before: own.replaced, after: { present: "1", revision: own.revision } }]) : [];
  const revision = `${TAB_ID} ${nRevisions += 1}`;
  const change = { label, before: own, after: verdict && { present: PRESENCE_BY_VERDICT[verdict.kind], revision } };
  if (!verdict?.other) return [change, ...reversals];
  const replaced = isSameOther && reversals.length ? reversals.pop().after : otherCell;
  Object.assign(change.after, { other: verdict.other, replaced });
  return [change, ...reversals, { label: verdict.other, before: otherCell, after: { present: "1", revision } }];
}

function setVerdict(clip, verdict, generation = cardGeneration) {
  enqueueTask(async () => {
    if (generation !== cardGeneration) return showNotice("A verdict given while these clips were loading was ignored.");
    try {
      const changes = await planChanges(clip, verdict);
      await writeChanges(clip, changes);
      if (changes.length) undoStack.push({ clip, changes });
    } catch (error) {
      throw new Error(`That verdict was not saved. ${error.message}`);
    }
    await refreshVerdict(clip);
    await page.onVerdictStored(clip, false);
  });
}

function undoVerdict() {
  enqueueTask(async () => {
    if (!undoStack.length) return;
    const { clip, changes } = undoStack.at(-1);
    const reversals = await findReversals(clip, changes);
    await writeChanges(clip, reversals);
    undoStack.pop();
    await refreshVerdict(clip);
    await page.onVerdictStored(clip, true);
    focusClip(clip);
    if (reversals.length === changes.length) showNotice("Undone.");
    else showNotice(`${reversals.length ? "Partly undone" : "Not undone"}: a later verdict has replaced it, and is kept.`);
  });
}

// Resolves to null if the user cancels.
function promptVerdict(clip, kind) {
  if (kind !== "other") return { kind };
  const dialog = queryOne("#other");
  const form = queryOne("form", dialog);
  form.reset();
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(null);
    form.onsubmit = (event) => {
      event.preventDefault();
      const other = form.elements.label.value.trim().replace(/\s+/g, " ");
      const isSameClass = isSameLabel(other, getClipIdentity(clip).label);
      if (!other || other === "?") return;
      if (!queryAll("#known-classes option").some(({ value }) => value === other)) queryOne("#known-classes").append(new Option("", other));
      dialog.close();
      resolve(isSameClass ? { kind: "right" } : { kind, other });
    };
  });
}

async function handleVerdict(clip, kind, shouldAdvance) {
  const generation = cardGeneration;
  const verdict = await promptVerdict(clip, kind);
  if (!verdict) return;
  setVerdict(clip, verdict, generation);
  if (!shouldAdvance || generation !== cardGeneration) return;
  if (clip.nextElementSibling) focusClip(clip.nextElementSibling);
  else page.onLastClip(clip);
}

function focusClip(clip, { autoplay = true } = {}) {
  if (!queryOne("#notice.error")) showNotice("");
  clip.focus({ preventScroll: true });
  clip.scrollIntoView({ block: "nearest" });
  // The keys start a clip just before its box.
  if (autoplay) playAudio(clip, Math.max(parseFloat(queryOne(".box", clip)?.style.left ?? 0) / 100 - PREROLL_FRACTION, 0));
}

function getAdjacentClip(clip, step) {
  const clips = queryAll(".clips:not([hidden]) .clip");
  return clips[clips.indexOf(clip) + step];
}

// Mouse and keyboard input. A button's `data-key` is its shortcut.

const VERDICT_KEYS = { r: "right", w: "wrong", u: "unsure", o: "other" };

function isInView(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

// The keys act on the last focused clip, also after a click elsewhere has taken the focus.
const getCurrentClip = () => queryOne(".clips:not([hidden]) .clip.current");

document.addEventListener("focusin", ({ target }) => {
  const clip = target.closest(".clip");
  if (!clip) return;
  queryOne(".clip.current")?.classList.remove("current");
  clip.classList.add("current");
});

// Returns whether the key was handled.
function handleKey(event) {
  const { target } = event;
  const key = event.key.toLowerCase();
  const button = queryAll("nav [data-key], .clip.current [data-key]").find(({ dataset }) => dataset.key === key);
  const clip = getCurrentClip();
  if (event.ctrlKey || event.metaKey) {
    if (!button || !["s", "z"].includes(key) || event.shiftKey) return false;
  }
  const step = { arrowright: 1, arrowleft: -1 }[key];
  if (button) {
    if (!event.repeat) button.click();
  } else if (key === " ") {
    const last = currentAudio?.closest("article");
    const resumed = last && isInView(last) ? last : null;
    const article = currentAudio?.paused === false ? last : target.closest("article") ?? (clip && isInView(clip) ? clip : resumed);
    if (!article || target.matches("button, summary")) return false;
    if (!event.repeat) playAudio(article);
  } else if (clip && !clip.contains(target) && !isInView(clip)) {
    if (!(key in VERDICT_KEYS)) return false;
    focusClip(clip); // a clip that was scrolled away is shown before it can be judged
  } else if (clip && step) {
    const next = getAdjacentClip(clip, step);
    if (next) focusClip(next);
  } else if (clip?.dataset.clip && key in VERDICT_KEYS) {
    if (!event.repeat) handleVerdict(clip, VERDICT_KEYS[key], true);
  } else if (clip?.dataset.clip && ["delete", "backspace"].includes(key)) setVerdict(clip, null);
  else return false;
  return true;
}

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.closest("dialog, select, input");
  if (!isTyping && !event.defaultPrevented && !event.altKey && handleKey(event)) event.preventDefault();
});

document.addEventListener("click", (event) => {
  const { target } = event;
  const article = target.closest("article");
  const viewer = target.closest(".viewer");
  // A button that kept the focus would take Space for itself.
  if (event.detail) target.closest("nav button")?.blur();
  if (event.detail && article) article.focus({ preventScroll: true });
  if (target.matches(".play")) playAudio(article);
  else if (target.dataset.verdict) handleVerdict(article, target.dataset.verdict, false);
  else if (viewer) playAudio(article, getPointerFraction(event, viewer));
});

document.addEventListener("pointermove", (event) => {
  const viewer = event.target.closest?.(".viewer");
  if (viewer) showTime(viewer, getPointerFraction(event, viewer));
});

document.addEventListener("play", updatePlayhead, true);
queryOne("#undo").onclick = undoVerdict;
queryOne("#cancel").onclick = () => queryOne("#other").close();
queryOne("#notice").onclick = () => showNotice("");

addEventListener("beforeunload", (event) => {
  if (nPendingTasks || page.hasUnsavedVerdicts()) event.preventDefault();
});

// Scroll targets must clear the navigation bar, whose height varies.
new ResizeObserver(() => {
  document.documentElement.style.scrollPaddingTop = `${queryOne("nav").offsetHeight + 12}px`;
}).observe(queryOne("nav"));
