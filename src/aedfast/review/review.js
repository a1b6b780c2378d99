// The server stores every verdict. This page holds only the undo stack and the skipped clips.
// It shows one group of cards at a time: a batch, or a page of earlier verdicts.

const MAX_UNDO_COUNT = 100;
const PROGRESS_INTERVAL_MS = 250;
const token = new URLSearchParams(location.search).get("token");
const groups = queryOne("#batches");
const skippedByClass = new Map();
let label = decodeURIComponent(location.hash.slice(1)) || document.body.dataset.firstClass;

const getVisibleGroup = () => queryOne(".clips:not([hidden])");
const isBatch = (group) => group?.dataset.start === undefined;
const isZoomed = () => queryOne("#full-range").getAttribute("aria-pressed") === "false";
const getVisibleClips = () => queryAll(".clips:not([hidden]) .clip");
const getUnjudgedClips = () => getVisibleClips().filter((clip) => !clip.dataset.judged);

async function postJson(path, values) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(values) };
  const response = await fetch(`${path}?token=${token}`, request).catch(() => {
    throw new Error("The review has stopped. Start it again, and open the address that it prints.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function showState(state) {
  if (state.label !== label) return;
  const createOptions = () => state.classes.map((name) => new Option(name, name, false, name === label));
  queryOne("#class").replaceChildren(...createOptions());
  queryOne("#known-classes").replaceChildren(...createOptions());
  queryOne("#progress").innerHTML = state.progress;
}

function showMessages(lines, className) {
  queryOne("#notes").replaceChildren(...lines.map((textContent) => (
    Object.assign(document.createElement("p"), { className, textContent }))));
}

// Shows the server's error message for an image that failed to load.
document.addEventListener("error", async ({ target: image }) => {
  if (!image.matches?.(".viewer img")) return;
  const textContent = await fetch(image.src).then((response) => response.text());
  image.closest(".viewer").append(Object.assign(document.createElement("p"), { className: "warning", textContent }));
}, true);

// The heading, the example and the address always follow the visible cards' class.
function showGroup(group) {
  currentAudio?.pause();
  for (const other of groups.children) other.hidden = other !== group;
  label = group.dataset.label;
  window.history.replaceState(null, "", `#${encodeURIComponent(label)}`);
  queryOne("#class-name").textContent = label;
  queryOne("#example").replaceChildren(queryOne("template", group).content.cloneNode(true));
  queryOne("#earlier").setAttribute("aria-pressed", !isBatch(group));
}

async function loadGroup(path, values, { autoplay = true } = {}) {
  groups.ariaBusy = true;
  try {
    const state = await postJson(path, { ...values, zoom: isZoomed() });
    // A group stays, hidden, while a verdict in it can be undone.
    undoStack.splice(0, undoStack.length - MAX_UNDO_COUNT);
    for (const group of [...groups.children]) {
      if (!undoStack.some(({ clip }) => group.contains(clip))) group.remove();
    }
    groups.insertAdjacentHTML("beforeend", state.cards);
    showGroup(groups.lastElementChild);
    showState(state);
    showMessages(state.notes, "warning");
    const clips = getVisibleClips();
    clips.forEach((clip, index) => showVerdict(clip, state.cells[index]));
    scrollTo(0, 0);
    if (clips.length) focusClip(clips[0], { autoplay });
  } finally {
    cardGeneration += 1;
    groups.ariaBusy = false;
    queryOne("#class").value = label;
  }
}

const loadBatch = (name, options) => loadGroup("batch", { label: name, passed: skippedByClass.get(name) ?? [] }, options);
const loadEarlier = (start) => loadGroup("earlier", { label, start }, { autoplay: false });

// Shows what other tabs and spreadsheets have changed.
async function refreshGroup() {
  await Promise.all(getVisibleClips().map(refreshVerdict));
  showState(await postJson("state", { label }));
}

async function reloadViewer(clip, context) {
  const { viewer } = await postJson("viewer", { clip: getClipIdentity(clip), context, zoom: isZoomed() });
  queryOne("audio", clip).pause();
  queryOne("audio", clip).remove();
  queryOne(".viewer", clip).outerHTML = viewer;
  queryOne(".context", clip).setAttribute("aria-expanded", context);
}

const hasContext = (clip) => queryOne(".context", clip).getAttribute("aria-expanded") === "true";

page.readCells = async (clip, labels) => (await postJson("cells", { clip: getClipIdentity(clip), labels })).cells;

page.writeCells = async (clip, pairs) => {
  const marks = pairs.map(([name, cell]) => ({ present: null, ...cell, label: name }));
  showState(await postJson("verdict", { clip: getClipIdentity(clip), marks }));
  if (queryOne("#notice.error")) showNotice("");
};

page.onVerdictStored = async (clip, isUndo) => {
  const group = clip.parentElement;
  if (isUndo && group.hidden) {
    cardGeneration += 1;
    showGroup(group);
    await refreshGroup();
  } else if (!isUndo && isBatch(group) && !getUnjudgedClips().length) await loadBatch(label);
};

page.onLastClip = (clip) => enqueueTask(() => {
  const [first] = getUnjudgedClips();
  if (clip.parentElement !== getVisibleGroup() || !isBatch(clip.parentElement) || !first) return;
  focusClip(first);
  showNotice("This clip has no verdict yet. N skips the rest.");
});

queryOne("#next").onclick = () => {
  const generation = cardGeneration;
  enqueueTask(() => {
    if (generation !== cardGeneration) return; // it would skip clips that nobody has seen
    const skipped = isBatch(getVisibleGroup()) ? getUnjudgedClips().map(getClipIdentity) : [];
    skippedByClass.set(label, [...skippedByClass.get(label) ?? [], ...skipped]);
    return loadBatch(label);
  });
};

queryOne("#class").onchange = ({ target: { value } }) => enqueueTask(() => loadBatch(value));
queryOne("#earlier").onclick = () => enqueueTask(() => (isBatch(getVisibleGroup()) ? loadEarlier(0) : loadBatch(label)));

queryOne("#full-range").onclick = ({ target: button }) => enqueueTask(() => {
  button.setAttribute("aria-pressed", isZoomed());
  return Promise.all(getVisibleClips().map((clip) => reloadViewer(clip, hasContext(clip))));
});

groups.onclick = ({ target }) => {
  const clip = target.closest(".clip");
  if (target.matches(".clear")) setVerdict(clip, null);
  else if (target.dataset.pageStart) {
    // Verdicts that were cleared on this page no longer precede the older ones.
    enqueueTask(() => loadEarlier(target.dataset.pageStart - (target.matches(".older") ? getUnjudgedClips().length : 0)));
  } else if (target.matches(".context")) {
    enqueueTask(async () => {
      await reloadViewer(clip, !hasContext(clip));
      playAudio(clip, 0);
    });
  }
};

async function showSavingProgress() {
  const [stage, doneCount, total] = (await postJson("progress", {})).progress;
  const bar = queryOne("#saving");
  if (bar.hidden) return;
  queryOne("#status").value = `${stage}…`;
  if (total) bar.value = doneCount / total;
  else bar.removeAttribute("value");
}

queryOne("#save-model").onclick = async ({ target: button }) => {
  const showSaving = (isSaving) => {
    button.disabled = isSaving;
    queryOne("#saving").hidden = !isSaving;
    queryOne("#saving").removeAttribute("value");
    queryOne("#status").value = isSaving ? "Saving…" : "";
  };
  button.blur(); // a disabled button that has the focus would swallow the keys
  showSaving(true);
  const timer = setInterval(() => showSavingProgress().catch(() => clearInterval(timer)), PROGRESS_INTERVAL_MS);
  try {
    await taskQueue;
    const { lines } = await postJson("model", {});
    showMessages(lines, "warning written");
    showNotice(lines[0]);
  } catch (error) {
    showNotice(`No model was written: ${error.message}`, true);
  } finally {
    clearInterval(timer);
    showSaving(false);
  }
};

document.addEventListener("visibilitychange", () => document.hidden || enqueueTask(refreshGroup));
enqueueTask(() => loadBatch(label, { autoplay: false }));
