// Activity by date and hour. output/activity.py describes the data.

const MAX_GAP_DAYS = 14; // so that one recorder with a reset clock does not compress the other dates
const MAX_INITIAL_CHARTS = 24;
const MAX_DATE_TICKS = 3;
const BAR_LENGTH = 64; // in canvas pixels

const DATE_FORMAT = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short", year: "numeric", timeZone: "UTC" });
const getDay = (hour) => Math.floor(hour / 24);
const getHourOfDay = (hour) => hour - 24 * getDay(hour);
const formatDate = (day) => DATE_FORMAT.format(864e5 * day);
const formatHour = (hour) => `${hour}:00`;
const formatNumber = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 2 : 0 });
const sumValues = (values) => values.reduce((a, b) => a + b, 0);

function formatDuration(seconds) {
  const [unitSeconds, unit] = seconds >= 3600 ? [3600, "h"] : seconds >= 60 ? [60, "min"] : [1, "s"];
  return `${formatNumber(seconds / unitSeconds)} ${unit}`;
}

const formatRate = ({ count, seconds }) => `${formatNumber(count)} in ${formatDuration(seconds)} recorded, or ${formatNumber(3600 * count / seconds)} an hour`;

// The day of each column, the same in every chart.
function getColumnDays(sites) {
  const recorded = new Set(sites.flatMap((site) => site.hours.map(getDay)));
  return [...recorded].sort((a, b) => a - b).flatMap((day, index, days) => {
    const length = Math.min((days[index + 1] ?? day + 1) - day, MAX_GAP_DAYS + 1);
    return Array.from({ length }, (_, offset) => day + offset);
  });
}

const getCounts = (site, column) => site.counts[column] ?? site.hours.map(() => 0);

// A class's maximum rate at any site. An hour that was barely recorded does not set it.
function getMaxRate(sites, column) {
  let maxRate = 0;
  for (const site of sites) {
    const minSeconds = sumValues(site.seconds) / site.seconds.length / 2;
    site.counts[column]?.forEach((count, index) => {
      maxRate = Math.max(maxRate, 3600 * count / Math.max(site.seconds[index], minSeconds));
    });
  }
  return maxRate;
}

// Returns a Map from getKey(hour) to { count, seconds }, in ascending order of the keys.
function sumByKey(site, counts, getKey) {
  const groups = Map.groupBy(site.hours.keys(), (index) => getKey(site.hours[index]));
  const sumAt = (values, indices) => sumValues(indices.map((index) => values[index]));
  const totals = [...groups].map(([key, indices]) => [key, { count: sumAt(counts, indices), seconds: sumAt(site.seconds, indices) }]);
  return new Map(totals.sort(([a], [b]) => a - b));
}

// Draws a bar for each count: downwards, or to the right if `isHorizontal`.
function drawBars(canvas, counts, isHorizontal) {
  const [width, height] = isHorizontal ? [BAR_LENGTH, counts.length] : [counts.length, BAR_LENGTH];
  const context = Object.assign(canvas, { width, height }).getContext("2d");
  const maxCount = counts.reduce((a, b) => Math.max(a, b), 1);
  context.fillStyle = "#8899aa";
  counts.forEach((count, index) => {
    const length = Math.ceil(BAR_LENGTH * count / maxCount);
    context.fillRect(...(isHorizontal ? [0, index, length, 1] : [index, 0, 1, length]));
  });
}

function createTotalsTable(heading, totals, formatKey) {
  const table = queryOne("#totals").content.firstElementChild.cloneNode(true);
  queryOne("th", table).textContent = heading;
  for (const [key, { count, seconds }] of totals) {
    const row = table.tBodies[0].insertRow();
    row.append(Object.assign(document.createElement("th"), { textContent: formatKey(key) }));
    for (const text of [formatNumber(count), formatDuration(seconds), formatNumber(3600 * count / seconds)]) row.insertCell().textContent = text;
  }
  return table;
}

function createDateTicks(days) {
  const step = Math.ceil(days.length / MAX_DATE_TICKS);
  // The last part of the axis has no room for a label.
  const columns = [...days.keys()].filter((column) => column % step === 0 && column <= 0.75 * days.length);
  return columns.map((column) => Object.assign(document.createElement("span"), {
    textContent: formatDate(days[column]),
    style: `left:${100 * column / days.length}%`,
  }));
}

// The pointer selects any cell. The arrow keys move among the recorded dates and hours of day.
function addCellCursor(figure, days, byCell, byDate, byHour) {
  const [area, cursor, output] = [".cells", ".cells i", "output"].map((selector) => queryOne(selector, figure));
  const totalText = output.value;
  const [recordedDays, recordedHours] = [[...byDate.keys()], [...byHour.keys()]];
  const firstCell = byCell.keys().next().value;
  let [day, hour] = [getDay(firstCell), getHourOfDay(firstCell)];

  function showCell() {
    const cell = byCell.get(24 * day + hour);
    output.value = `${formatDate(day)}, ${formatHour(hour)}: ${cell ? formatRate(cell) : "not recorded"}`;
    cursor.style = `left:${100 * days.indexOf(day) / days.length}%;width:${100 / days.length}%;top:${100 * hour / 24}%`;
    cursor.hidden = false;
  }

  area.onfocus = showCell;
  area.onblur = area.onmouseleave = () => { [output.value, cursor.hidden] = [totalText, true]; };
  area.onpointermove = area.onpointerdown = ({ offsetX, offsetY }) => {
    const getCellIndex = (offset, size, n) => Math.min(Math.max(Math.floor(n * offset / size), 0), n - 1);
    [day, hour] = [days[getCellIndex(offsetX, area.clientWidth, days.length)], getCellIndex(offsetY, area.clientHeight, 24)];
    showCell();
  };
  area.onkeydown = (event) => {
    if (event.key === "ArrowRight") day = recordedDays.find((other) => other > day) ?? day;
    else if (event.key === "ArrowLeft") day = recordedDays.findLast((other) => other < day) ?? day;
    else if (event.key === "ArrowDown") hour = recordedHours.find((other) => other > hour) ?? hour;
    else if (event.key === "ArrowUp") hour = recordedHours.findLast((other) => other < hour) ?? hour;
    else return;
    event.preventDefault();
    showCell();
  };
}

function createChart(site, label, counts, days, maxRate) {
  const figure = queryOne("#chart").content.firstElementChild.cloneNode(true);
  const [byCell, byDate, byHour] = [Number, getDay, getHourOfDay].map((getKey) => sumByKey(site, counts, getKey));
  const context = Object.assign(queryOne(".cells canvas", figure), { width: days.length, height: 24 }).getContext("2d");
  const columns = new Map(days.map((day, column) => [day, column]));
  for (const [hour, { count, seconds }] of byCell) {
    const intensity = Math.sqrt(Math.min(3600 * count / seconds / maxRate, 1));
    context.fillStyle = count ? `hsl(${50 - 50 * intensity} 90% ${72 - 42 * intensity}%)` : "#8899aa55";
    context.fillRect(columns.get(getDay(hour)), getHourOfDay(hour), 1, 1);
  }
  drawBars(queryOne(".date-totals", figure), days.map((day) => byDate.get(day)?.count ?? 0), false);
  drawBars(queryOne(".hour-totals", figure), Array.from({ length: 24 }, (_, hour) => byHour.get(hour)?.count ?? 0), true);
  queryOne("b", figure).textContent = label;
  queryOne("bdi", figure).textContent = site.name;
  queryOne(".max-rate", figure).textContent = `${formatNumber(maxRate)} per hour recorded`;
  queryOne(".dates", figure).append(...createDateTicks(days));
  queryOne("output", figure).value = `In all: ${formatRate({ count: sumValues(counts), seconds: sumValues(site.seconds) })}`;
  queryOne("details", figure).addEventListener("toggle", ({ target }) => {
    target.append(createTotalsTable("Hour", byHour, formatHour), createTotalsTable("Date", byDate, formatDate));
  }, { once: true });
  addCellCursor(figure, days, byCell, byDate, byHour);
  return figure;
}

// The same table as `detect --activity` writes.
function formatActivityCsv({ classes, sites }) {
  const lines = sites.flatMap((site) => classes.map((label, column) => getCounts(site, column).map((count, index) => {
    const [day, hours] = [getDay(site.hours[index]), site.seconds[index] / 3600];
    const figures = [hours, count / hours].map((value) => Number(value.toPrecision(7)));
    const date = new Date(864e5 * day).toISOString().slice(0, 10);
    return formatCsvLine([site.name, label, date, getHourOfDay(site.hours[index]), count, ...figures]);
  }).join("")));
  return [formatCsvLine(["site", "label", "date", "hour", "detections", "hours_recorded", "per_hour"]), ...lines];
}

async function showActivity(section) {
  const data = await decodeJson(section.dataset.activity);
  const { classes, sites } = data;
  const days = getColumnDays(sites);
  const maxRates = classes.map((_, column) => getMaxRate(sites, column));
  const select = queryOne("select", section);
  select.onchange = () => {
    const [kind, number] = select.value.split(" ");
    const isShown = (filter, index) => kind !== filter || index === Number(number);
    queryOne(".charts", section).replaceChildren(...classes.flatMap((label, column) => sites
      .filter((_, index) => isShown("class", column) && isShown("site", index))
      .map((site) => createChart(site, label, getCounts(site, column), days, maxRates[column]))));
  };
  if (classes.length * sites.length > MAX_INITIAL_CHARTS) select.options[0].remove();
  select.onchange();
  queryOne("#shortened").hidden = days.at(-1) - days[0] < days.length;
  queryOne("button", section).onclick = () => downloadCsv("activity.csv", formatActivityCsv(data));
}

queryAll("#activity").forEach(showActivity);
