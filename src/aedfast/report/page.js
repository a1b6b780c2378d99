// Each row of the verdict table is one localStorage item, keyed by its recording, interval and label.
// A recording is identified by its name and its fingerprint, so that other audio inherits no verdict.
// An imported row of a recording that this report lacks has the report's ID as its fingerprint.

const KEY_PREFIX = "aedfast-verdict ";
const verdictClips = queryAll(".clip[data-clip]");
const unstoredItems = new Map(); // if storage is unavailable; closing the page then needs confirmation
let fingerprints; // by recording name
let isSaved = true;

async function decodeJson(text) {
  const bytes = new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))]);
  return new Response(bytes.stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function getStorageKey({ file, onset, offset }, label) {
  const fingerprint = fingerprints.get(file) ?? document.body.dataset.reportId;
  return KEY_PREFIX + JSON.stringify([file, fingerprint, onset, offset, label.toLowerCase()]);
}

// Returns { file, onset, offset, label, cell }, or null.
function readRow(key) {
  if (unstoredItems.has(key)) return unstoredItems.get(key);
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

function writeCell({ file, onset, offset }, label, cell) {
  const key = getStorageKey({ file, onset, offset }, label);
  const row = cell && { file, onset, offset, label, cell };
  try {
    if (row) localStorage.setItem(key, JSON.stringify(row));
    else localStorage.removeItem(key);
    unstoredItems.delete(key);
  } catch {
    unstoredItems.set(key, row);
    isSaved = false;
  }
}

function listStorageKeys() {
  try {
    return Object.keys(localStorage).filter((key) => key.startsWith(KEY_PREFIX));
  } catch {
    return [];
  }
}

// The rows of this report's recordings, with or without a card, and its imported rows.
function listRows() {
  const keys = [...new Set([...listStorageKeys(), ...unstoredItems.keys()])];
  const entries = keys.map((key) => [key, readRow(key)]);
  return entries.filter(([key, row]) => row && key === getStorageKey(row, row.label)).map(([, row]) => row);
}

async function showStoredVerdicts() {
  for (const clip of verdictClips) await refreshVerdict(clip);
  const cells = listRows().map(({ cell }) => cell);
  // The two rows of an "other" verdict share a revision, and count once.
  const otherRevisions = new Set(cells.filter((cell) => cell.other).map((cell) => cell.revision));
  const kinds = cells.filter((cell) => cell.other || !otherRevisions.has(cell.revision)).map(getVerdictKind);
  const counts = ["right", "wrong", "unsure", "other"].map((kind) => [kinds.filter((k) => k === kind).length, kind]);
  queryOne("#verdict-counts").value = counts.filter(([n]) => n).map((pair) => pair.join(" ")).join(", ");
  queryOne("#save").disabled = !cells.length;
}

page.readCells = async (clip, labels) => labels.map((label) => readRow(getStorageKey(getClipIdentity(clip), label))?.cell ?? null);
page.writeCells = async (clip, pairs) => pairs.forEach(([label, cell]) => writeCell(getClipIdentity(clip), label, cell));
page.onVerdictStored = showStoredVerdicts;
page.hasUnsavedVerdicts = () => !isSaved;
page.onLastClip = (clip) => {
  const next = getAdjacentClip(clip, 1);
  const getTitle = (item) => item.closest(".clips").dataset.title;
  showNotice(`That was the last clip of ${getTitle(clip)}. ${next ? `→ goes on to ${getTitle(next)}.` : "S saves the verdicts."}`);
};
enqueueTask(async () => {
  fingerprints = new Map(await decodeJson(document.body.dataset.fingerprints));
  await showStoredVerdicts();
});
addEventListener("storage", () => enqueueTask(showStoredVerdicts));

// CSV, written and read as in labels/tables.py: an apostrophe escapes a formula.

const FORMULA = /^'*[=+\-@\t\r]/;

function formatCsvLine(cells) {
  const escaped = cells.map((cell) => (FORMULA.test(cell) ? `'${cell}` : `${cell}`));
  return `${escaped.map((cell) => (/[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell))}\n`;
}

function parseCsv(text) {
  const rows = [[]];
  for (const [, quoted, bare, end] of text.matchAll(/(?:"((?:[^"]|"")*)"|([^,\r\n]*))(,|\r?\n|$)/g)) {
    const cell = quoted?.replaceAll('""', '"') ?? bare;
    rows.at(-1).push(cell[0] === "'" && FORMULA.test(cell.slice(1)) ? cell.slice(1) : cell);
    if (end !== ",") rows.push([]);
  }
  return rows;
}

function downloadCsv(name, lines) {
  const link = document.createElement("a");
  // Without the byte-order mark, Excel misreads accents.
  link.href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  link.download = name;
  link.click();
}

const HEADINGS = ["filename", "onset", "offset", "label", "present"];

function saveVerdicts() {
  const formatSeconds = (seconds) => (Number(seconds.toFixed(3)) === seconds ? seconds.toFixed(3) : seconds);
  const compareRows = (a, b) => a.file.localeCompare(b.file, "en") || a.onset - b.onset || a.offset - b.offset || a.label.localeCompare(b.label, "en");
  const rows = listRows().sort(compareRows).map((row) => [row.file, formatSeconds(row.onset), formatSeconds(row.offset), row.label, row.cell.present]);
  downloadCsv("verdicts.csv", [HEADINGS, ...rows].map(formatCsvLine));
  isSaved = true;
}

// Returns the rows of a saved table, or throws if one of them could not be saved again unchanged.
function parseVerdictTable(text, fileName) {
  const [headings, ...lines] = parseCsv(text);
  if (`${headings}` !== `${HEADINGS}`) throw new Error(`${fileName} must begin with the line ${HEADINGS}.`);
  return lines.flatMap((cells, index) => {
    if (!cells.some(Boolean)) return [];
    const [file, onset, offset, label, present, ...extraCells] = cells;
    const hasTimes = [onset, offset].every((time) => time && Number(time) >= 0);
    if (!file || !hasTimes || !label || !["1", "0", "?", ""].includes(present) || extraCells.some(Boolean)) {
      throw new Error(`Nothing was loaded: row ${index + 2} of ${fileName} needs a file name, two times in seconds, a label, and 1, 0 or ?.`);
    }
    return [{ file, onset: Number(onset), offset: Number(offset), label, present }];
  });
}

// Imports every row, with or without a card. A verdict that is already stored is kept.
async function importVerdicts(file) {
  let [nImported, nConflicts] = [0, 0];
  for (const row of parseVerdictTable(await file.text(), file.name)) {
    const stored = readRow(getStorageKey(row, row.label))?.cell;
    if (!stored || (!stored.present && row.present)) {
      writeCell(row, row.label, { present: row.present });
      nImported += 1;
    } else if (row.present && stored.present !== row.present) nConflicts += 1;
  }
  await showStoredVerdicts();
  const conflicts = nConflicts ? ` Rows that differ from a verdict here, which is kept: ${nConflicts}.` : "";
  showNotice(`New rows from ${file.name}: ${nImported}.${conflicts}`);
}

queryOne("#save").onclick = () => enqueueTask(saveVerdicts);
queryOne("#load").onclick = () => queryOne("#verdict-file").click();
queryOne("#verdict-file").onchange = ({ target }) => enqueueTask(() => importVerdicts(target.files[0]).finally(() => { target.value = ""; }));

// The first click on a heading sorts names ascending and numbers descending. The next reverses it.

for (const heading of queryAll("th:has(.sort)")) {
  queryOne(".sort", heading).onclick = () => {
    const column = heading.cellIndex;
    const body = heading.closest("table").tBodies[0];
    const isAscending = heading.hasAttribute("aria-sort") ? heading.getAttribute("aria-sort") !== "ascending" : column === 0;
    const getText = (row) => row.cells[column].textContent;
    const getNumber = (row) => Number(row.cells[column].dataset.value ?? getText(row).replaceAll(",", ""));
    const compareRows = (a, b) => (column ? getNumber(a) - getNumber(b) : getText(a).localeCompare(getText(b), "en", { numeric: true }));
    const isBlank = (row) => column > 0 && Number.isNaN(getNumber(row));
    body.append(...[...body.rows].sort((a, b) => isBlank(a) - isBlank(b) || (isAscending ? compareRows(a, b) : compareRows(b, a)) || 0));
    for (const item of heading.parentElement.cells) item.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
  };
}
